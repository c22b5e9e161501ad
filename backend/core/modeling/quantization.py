"""Frozen weights in 4 or 8 bits, and an optimizer's state in 8, through bitsandbytes."""

import functools
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import AutoHfQuantizer

_KINDS = {"Params4bit": "4bit", "Int8Params": "8bit"}


def loading_options(quantize: str, dtype: torch.dtype, device: torch.device, whole: Sequence[str]) -> dict[str, Any]:
    """For `from_pretrained`. Each layer is quantised as it is read, on the device; those in `whole` are not.

    If it is empty, transformers leaves out the output head.
    """
    if quantize == "none":
        return {"dtype": "auto"}
    config = BitsAndBytesConfig(
        load_in_4bit=quantize == "4bit",
        load_in_8bit=quantize == "8bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        # Its outliers are picked anew in each micro-batch, whose size would then change the result.
        llm_int8_threshold=0.0,
        llm_int8_skip_modules=list(whole) or None,
    )
    return {"dtype": dtype, "quantization_config": config, "device_map": {"": device}}


def roundings(
    skeleton: Any, quantize: str, dtype: torch.dtype, whole: Sequence[str]
) -> dict[str, Callable[[Tensor], Tensor]]:
    """For each layer that loading would quantise, what that does to its weight. The skeleton's layers are replaced."""
    import bitsandbytes as bnb

    config = loading_options(quantize, dtype, torch.device("meta"), whole)["quantization_config"]
    AutoHfQuantizer.from_config(config, pre_quantized=False).preprocess_model(skeleton, device_map=None)
    patch_bitsandbytes_on_cpu(skeleton)

    def rounded(is_transposed: bool, weight: Tensor) -> Tensor:
        matrix = (weight.T if is_transposed else weight).to(dtype, copy=True).contiguous()
        if quantize == "4bit":
            packed = bnb.functional.quantize_4bit(matrix, blocksize=64, compress_statistics=True, quant_type="nf4")
            matrix = bnb.functional.dequantize_4bit(*packed)
        else:
            matrix = bnb.functional.int8_vectorwise_dequant(*bnb.functional.int8_vectorwise_quant(matrix.half())[:2])
        return matrix.T if is_transposed else matrix

    return {
        name: functools.partial(rounded, issubclass(layer.source_cls, Conv1D))
        for name, layer in skeleton.named_modules()
        if type(getattr(layer, "weight", None)).__name__ in _KINDS
    }


@contextmanager
def quantizing(waits_on_cpu: bool) -> Iterator[None]:
    """Surrounds loading. A model that is to be sharded may not fit one GPU, and so leaves it a weight at a time."""

    def to_cpu(_module: nn.Module, _name: str, parameter: Tensor | None) -> None:
        if waits_on_cpu and parameter is not None and not parameter.is_meta:
            move(parameter, torch.device("cpu"))

    with DrawingOnCpu(), register_module_parameter_registration_hook(to_cpu):  # type: ignore[no-untyped-call]
        yield


def move(parameter: Tensor, device: torch.device) -> None:
    """With its scales, if it is packed in 4 bits."""
    parameter.data = parameter.data.to(device)
    if state := getattr(parameter, "quant_state", None):
        state.to(device)


@contextmanager
def shardable(module: nn.Module, dtype: torch.dtype) -> Iterator[set[nn.Parameter]]:
    """Surrounds FSDP's wrapping of a module. Yields the packed weights that it must leave whole.

    FSDP casts what it gathers to the run's type, so the packed bytes are given that type first. This is what
    `bnb_4bit_quant_storage` does, but works on weights that were published packed too.
    """
    layers: list[Any] = [each for each in module.modules() if getattr(each, "quant_state", None)]
    layers = [layer for layer in layers if type(layer.weight).__name__ in _KINDS]  # Not sharded yet.
    odd = {layer.weight for layer in layers if layer.weight.nbytes % dtype.itemsize}
    for layer in layers:
        if layer.weight not in odd:
            layer.weight = nn.Parameter(layer.weight.data.flatten().view(dtype).view(-1, 1), requires_grad=False)
            layer.quant_storage = dtype
    yield odd
    for layer in layers:  # In a pass, bitsandbytes gives the gathered weight its scales again, from the layer.
        layer.weight.quant_state = layer.quant_state


class DrawingOnCpu(TorchDispatchMode):
    """New weights, such as a classifier's head, take their random values from the CPU's generator, in fp32.

    A quantised model is built on its device and in its precision. Either would change what a seed gives the head, and
    with it every later draw, LoRA's included.
    """

    def __torch_dispatch__(self, operator: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        is_draw = operator in (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)
        if not is_draw or arguments[0].is_meta:
            return operator(*arguments, **keywords or {})
        drawn = torch.empty_like(arguments[0], dtype=torch.float32, device="cpu")
        return arguments[0].copy_(operator(drawn, *arguments[1:], **keywords or {}))


@contextmanager
def without_idle_bitsandbytes() -> Iterator[None]:
    """peft would import it, and with it torch's compiler, only to find that no layer is quantised."""
    from peft.import_utils import is_bnb_4bit_available, is_bnb_available

    if "bitsandbytes" in sys.modules:
        yield
        return
    sys.modules["bitsandbytes"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["bitsandbytes"]
        is_bnb_available.cache_clear()
        is_bnb_4bit_available.cache_clear()


def patch_bitsandbytes_on_cpu(network: nn.Module) -> None:
    """Avoid two faults that bitsandbytes has on CPUs with AVX-512, and one that it has with DoRA on any CPU."""
    for module in network.modules():
        if hasattr(module, "init_8bit_state"):
            vars(module)["init_8bit_state"] = functools.partial(_take_8bit_scales, module)
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # An evaluation would repack the weights, for good, into a form that has another type and no backward pass.
            vars(module)["support_avx512bf16_for_cpu"] = False
            dequantize_across_rows()


def _take_8bit_scales(layer: Any) -> None:
    """In each pass peft's DoRA makes the weight anew, with no scales, and the layer would then drop its own."""
    if layer.weight.SCB is not None:
        type(layer).init_8bit_state(layer)


@functools.cache
def dequantize_across_rows() -> torch.library.Library:
    """Its kernel takes each row to begin a block, and so uses other blocks' scales where a row ends inside one."""
    own = torch.library.get_kernel("bitsandbytes::dequantize_4bit", "CPU")

    def dequantize(
        keys: Any, packed: Tensor, scales: Tensor, block: int, kind: str, shape: Sequence[int], dtype: torch.dtype
    ) -> Any:
        rows = [1, math.prod(shape)] if shape[-1] % block else shape
        return own.call_boxed(keys, packed, scales, block, kind, rows, dtype).view(shape)

    library = torch.library.Library("bitsandbytes", "IMPL")  # The kernel is ours for as long as the cache keeps this.
    with warnings.catch_warnings(action="ignore"):
        library.impl("dequantize_4bit", dequantize, "CPU", with_keyset=True, allow_override=True)
    return library


def adamw_8bit(groups: list[dict[str, Any]], betas: tuple[float, float]) -> torch.optim.Optimizer:
    from bitsandbytes.optim import adamw, optimizer

    # It waits for the GPU after each parameter, which only paged state needs. Its kernels go to the default stream,
    # as all of our work does, so they are in order without that.
    vars(optimizer)["sync_gpu"] = lambda _: None
    return adamw.AdamW8bit(groups, betas=betas)


def is_quantized(parameter: Tensor) -> bool:
    return _kind(parameter) is not None


def _kind(parameter: Tensor) -> str | None:
    if getattr(parameter, "quant_state", None):
        return "4bit"
    return None if parameter.is_floating_point() else _KINDS.get(type(parameter).__name__)


def observe_quantization(parameters: Iterable[Tensor]) -> tuple[str, str]:
    packed = [parameter for parameter in parameters if is_quantized(parameter)]
    ran = "+".join(sorted({str(_kind(parameter)) for parameter in packed})) or "none"
    whole = sum(each.numel() * each.element_size() for each in packed)
    here = sum((each.to_local() if isinstance(each, DTensor) else each).nbytes for each in packed)
    return ran, f"{len(packed):,} matrices are held in {whole:,} bytes" + f", {here:,} on rank 0" * (here < whole)
