"""Triton's interpreter, which runs a kernel's own code on the CPU, with what it lacks for Liger's kernels.

It has no bf16 arithmetic, so bf16 tensors are widened on the way in and rounded on the way out.
"""

import dataclasses
import functools
import os
from contextlib import nullcontext

import numpy as np
import torch


def install(on_device=None):
    """With `on_device`, a context for each launch, tensors must be on the GPU as they must for a compiled kernel."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    libdevice.rsqrt, libdevice.tanh = (lambda x: tl.rsqrt(x)), (lambda x: 2 / (1 + tl.exp(-2 * x)) - 1)
    launch, convert = interpreter.GridExecutor.__call__, interpreter._implicit_cvt
    patch_language, patched = interpreter._patch_lang, set()

    def with_floats(value):
        if isinstance(value, float):
            return tl.tensor(interpreter.TensorHandle(np.array([value], dtype=np.float32), tl.float32), tl.float32)
        return convert(value)

    def patch_once(function):
        """Once a launch. It would be done for each call of `tl.sum`, and take nearly all of the time."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)
        return None

    def launch_on_copies(executor, *arguments, **keywords):
        copies = {}

        def on_host(value):
            if not isinstance(value, torch.Tensor):
                return tl.float32 if value is tl.bfloat16 else value
            if on_device and not value.is_cuda:
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            storage = value.untyped_storage()
            if storage.data_ptr() not in copies:
                whole = value.data.as_strided((storage.nbytes() // value.itemsize,), (1,), 0)
                wide = torch.float32 if value.dtype == torch.bfloat16 else value.dtype
                copies[storage.data_ptr()] = whole, whole.to("cpu", wide, copy=True)
            return copies[storage.data_ptr()][1].as_strided(value.shape, value.stride(), value.storage_offset())

        patched.clear()
        with (on_device or nullcontext)(), np.errstate(all="ignore"):
            launch(executor, *map(on_host, arguments), **{name: on_host(each) for name, each in keywords.items()})
            for whole, copy in copies.values():
                whole.copy_(copy)

    interpreter.GridExecutor.__call__, interpreter._implicit_cvt = launch_on_copies, with_floats
    interpreter._patch_lang = patch_once
    # Only for speed. The checks for overflow are computed, and then ignored outside Triton's debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    dtype_of = interpreter._get_np_dtype
    of_scalar = functools.cache(dtype_of)
    interpreter._get_np_dtype = lambda kind: np.dtype(np.uint64) if kind.scalar.is_ptr() else of_scalar(kind.scalar)
