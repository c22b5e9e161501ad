"""The ranks behind `support.batched`, and the faults that a test can plant in them."""

import json
import mmap
import os
import sys
import threading
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from transformers import Cache, CLIPVisionModel
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaModel

from support.kernel_faults import FAULTS
from support.late_copies import late_copies
from support.naive import fuse_qkv
from support.sampling_faults import SAMPLING_FAULTS
from support.save_faults import SAVE_FAULTS
from trainwright.backend.core.modeling.weights.deferred import Deferred
from trainwright.backend.core.monitor import loading_memory
from trainwright.backend.core.monitor.observation import BACKWARD_MARK, operators_run
from trainwright.backend.core.strategies.base import Strategy
from trainwright.backend.core.tasks.base import MicroBatch, Step
from trainwright.backend.core.tasks.causal import CausalTask
from trainwright.backend.core.train import activations, blocks, rank, schedule
from trainwright.backend.core.train.loop import Loop
from trainwright.backend.data.tokenize.encoding import EncodedRow
from trainwright.backend.store.events import Observation
from trainwright.backend.store.run_folder import RunFolder


def _nan_in(calls):
    """Only the last rank's loss, in these of its training passes."""
    real, seen = CausalTask.loss, []

    def loss(self, batch, weight):
        value = real(self, batch, weight)
        if not torch.is_grad_enabled() or not weight:
            return value
        seen.append(1)
        return value * torch.nan if len(seen) in calls and self.group.rank == self.group.size - 1 else value

    return patch.object(CausalTask, "loss", loss)


def _tower_given(change):
    """LLaVA's tower, with its pixels changed."""
    real = CLIPVisionModel.forward
    return patch.object(CLIPVisionModel, "forward", lambda self, pixels, **others: real(self, change(pixels), **others))


def _detached_tower():
    return patch.object(CLIPVisionModel, "forward", torch.no_grad()(CLIPVisionModel.forward))


def _own_steps():
    """A task that reads no row. Step n counts from n, in micro-batches of 5 tokens and of 9."""

    def step(task, number):
        rows = [EncodedRow(np.arange(length, dtype=np.int32) + number, np.arange(length) > 0) for length in (5, 9)]
        return Step([MicroBatch(partial(task.batch_of, [row]), len(row.ids)) for row in rows], 12, 14, lambda: "")

    return patch.object(CausalTask, "step", step)


def _stale_optimizer():
    real = Strategy._optimizer

    def on_copies(self):
        optimizer = real(self)
        for group in optimizer.param_groups:
            group["params"] = [torch.nn.Parameter(parameter.detach().clone()) for parameter in group["params"]]
        return optimizer

    return patch.object(Strategy, "_optimizer", on_copies)


def _steady_gradient():
    real = Strategy.update

    def update(self, rate, _factor):
        for parameter in self.trainable.values():
            parameter.grad.fill_(1.0)
        real(self, rate, 1.0)

    return patch.object(Strategy, "update", update)


def _ballast():
    """While it loads, rank 1 holds 256 MiB more, until the watch has taken two further samples."""
    real_load, real_sample, sampled = rank.load_model, loading_memory._sample, threading.Semaphore(0)

    def sample(*arguments):
        real_sample(*arguments)
        sampled.release()

    def load(*arguments):
        with mmap.mmap(-1, 256 << 20, flags=mmap.MAP_PRIVATE) as held:
            np.frombuffer(held, np.uint8)[: len(held) * int(os.environ["RANK"])] = 1
            while sampled.acquire(blocking=False):
                pass
            assert sampled.acquire(timeout=300) and sampled.acquire(timeout=300)
        return real_load(*arguments)

    stack = ExitStack()
    stack.enter_context(patch.object(loading_memory, "_sample", sample))
    stack.enter_context(patch.object(rank, "load_model", load))
    return stack


def _experts_in_their_files():
    """No fault: the run fails if loading has read a stack of experts before the strategy could shard it."""
    real = rank.load_model

    def load(*arguments):
        model, network = real(*arguments)
        assert {isinstance(each, Deferred) for each in network.parameters() if each.ndim == 3} == {True}
        return model, network

    return patch.object(rank, "load_model", load)


def _views_of_one_tensor():
    real = rank.load_model

    def load(*arguments):
        model, network = real(*arguments)
        fuse_qkv(network)
        return model, network

    return patch.object(rank, "load_model", load)


@contextmanager
def _foreign_default_device():
    """As on a GPU, a tensor made without naming the rank's device lands elsewhere, and breaks what uses it."""

    def elsewhere(method):
        def wrapped(*arguments):
            with torch.device("meta"):
                return method(*arguments)

        return wrapped

    with ExitStack() as stack:
        for owner, name in ((rank, "observe"), (Loop, "step"), (Loop, "evaluate")):
            stack.enter_context(patch.object(owner, name, elsewhere(getattr(owner, name))))
        stack.enter_context(
            patch.object(torch.distributed, "all_gather_object", on_cpu(torch.distributed.all_gather_object))
        )
        yield


def on_cpu(function):
    """For torch's own code that makes host tensors on purpose."""

    def wrapped(*arguments):
        with torch.device("cpu"):
            return function(*arguments)

    return wrapped


def _warning_in_each_step():
    real = Strategy.update

    def update(self, rate, factor):
        warnings.warn(f"cuDNN SDPA backward got grad_output.strides() != output.strides() at {rate}", stacklevel=1)
        real(self, rate, factor)

    return patch.object(Strategy, "update", update)


@contextmanager
def _counting():
    """Writes down, for each step, the values that the host read from the device and the collectives."""
    real = Loop.step

    def step(loop):
        reads = []
        with ExitStack() as stack:
            for name in ("item", "tolist", "__bool__", "__float__", "__int__", "__index__", "numpy", "cpu"):

                def counted(tensor, *arguments, name=name, own=getattr(torch.Tensor, name)):  # noqa: B008
                    if threading.current_thread() is threading.main_thread():  # Another may be writing a checkpoint.
                        reads.append(name)
                    return own(tensor, *arguments)

                stack.enter_context(patch.object(torch.Tensor, name, counted))
            operators = stack.enter_context(operators_run())
            requests = real(loop)
        names = Counter(event.name() for event in operators)
        # These wait for a GPU from inside torch.
        reads += [name for name in ("aten::nonzero", "aten::masked_select", "aten::equal") if name in names]
        collectives = {name[6:].strip("_"): count for name, count in names.items() if name.startswith("c10d::")}
        counts = {"reads": reads, "collectives": collectives, "passes": names[BACKWARD_MARK]}
        (loop.run.path / f"counts-{loop.group.rank}.json").write_text(json.dumps(counts))
        return requests

    with patch.object(Loop, "step", step):
        yield


def _recording():
    """Writes down the sequences in the model's own arguments, and the targets, of each pass that has a weight."""
    real = Loop.forward_backward

    def forward_backward(loop, batch, weight, is_last):
        ids, layout = batch.inputs["input_ids"], batch.inputs.get("row_layout")
        if layout:
            sequences = (ids[0] if layout.spread is None else ids[0][layout.spread]).split(layout.lengths)
        else:
            sequences = [row[mask > 0] for row, mask in zip(ids, batch.inputs["attention_mask"], strict=True)]
        seen = {"sequences": [each.tolist() for each in sequences], "targets": batch.targets.tolist()}
        if weight:
            with (loop.run.path / f"received-{loop.run.state().attempt}-{loop.group.rank}.jsonl").open("a") as file:
                print(json.dumps(seen | {"step": loop.progress.step + 1}), file=file)
        return real(loop, batch, weight, is_last)

    return patch.object(Loop, "forward_backward", forward_backward)


def _attention_that_is_off(when):
    """As a layer does that finds its shared keys and values only in the cache, or that misreads the cache."""
    real = LlamaAttention.forward

    def forward(self, hidden_states, **keywords):
        output, weights = real(self, hidden_states, **keywords)
        cache = next((each for each in keywords.values() if isinstance(each, Cache)), None)
        return output * (not when(cache, hidden_states.shape[1])), weights

    return patch.object(LlamaAttention, "forward", forward)


def _mixing_final_norm():
    """Too faint for any comparison of values to show."""
    real = LlamaModel.__init__

    def build(self, config):
        real(self, config)
        self.norm.register_forward_hook(lambda _, __, states: states + 1e-9 * states.cumsum(1))

    return patch.object(LlamaModel, "__init__", build)


@contextmanager
def _mixing_mlp():
    """Without the comparison with cached generation, which would stop the run first."""
    real = LlamaMLP.forward
    mixing = patch.object(LlamaMLP, "forward", lambda self, states: real(self, states + 0.1 * states.cumsum(1)))
    with mixing, patch.object(rank, "observe_cached_generation", lambda *_: Observation(asked=None, ran="")):
        yield


def _room_for_few_logits():
    """Our kernel takes no more than a chunk, and does not call this function."""
    real = torch.nn.functional.cross_entropy

    def cross_entropy(logits, *arguments, **keywords):
        if len(logits) > 40:
            raise torch.OutOfMemoryError(f"the logits of {len(logits)} positions")
        return real(logits, *arguments, **keywords)

    return patch.object(torch.nn.functional, "cross_entropy", cross_entropy)


SABOTAGE = FAULTS | SAVE_FAULTS | SAMPLING_FAULTS
SABOTAGE |= {
    "few logits": _room_for_few_logits,
    "mixing MLP": _mixing_mlp,
    "mixing final norm": _mixing_final_norm,
    "no tiles": lambda: patch.object(activations, "in_tiles", lambda function, _, states, *__: function(states)),
    "late copies": late_copies,
    "needs its cache": lambda: _attention_that_is_off(lambda cache, _: cache is None),
    "misreads its cache": lambda: _attention_that_is_off(lambda cache, tokens: cache is not None and tokens == 1),
    "counting": _counting,
    "recording": _recording,
    "own steps": _own_steps,
    "views": _views_of_one_tensor,
    "foreign default device": _foreign_default_device,
    "warning": _warning_in_each_step,
    # Traced and differentiated as ever, but without the minutes that generating C++ takes.
    "no code generation": lambda: patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")),
    "no compile": lambda: patch.object(rank, "compile_block", lambda _: None),
    None: nullcontext,
    "slow saves": lambda: patch.object(schedule, "pause_budget", lambda _: 0 if os.environ["RANK"] == "1" else 1e9),
    "ballast": _ballast,
    "experts in their files": _experts_in_their_files,
    "one NaN": lambda: _nan_in({2}),
    "always NaN": lambda: _nan_in(range(2, 100)),
    "stale optimizer": _stale_optimizer,
    "steady gradient": _steady_gradient,
    "no autocast": lambda: patch.object(torch, "autocast", lambda *_, **__: nullcontext()),
    "kernel ignored": lambda: patch.object(rank, "only_kernel", lambda _: nullcontext()),
    "no recomputation": lambda: patch.object(
        blocks,
        "checkpoint",
        lambda forward, *args, use_reentrant, preserve_rng_state, **kwargs: forward(*args, **kwargs),
    ),
    "misnamed score": lambda: patch.object(CausalTask, "scores", lambda *_: {"los": 1.0}),
    "blind tower": lambda: _tower_given(torch.zeros_like),
    "images mixed up": lambda: _tower_given(lambda pixels: pixels.flip(0) if len(pixels) > 2 else pixels),
    "detached tower": _detached_tower,
}


def _share_the_first_gpu():
    """NCCL refuses two ranks on one GPU of one host, so each passes for a host, and they talk over the loopback."""
    host = f"rank-{os.environ['RANK']}"
    os.environ.update(LOCAL_RANK="0", NCCL_HOSTID=host, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


if __name__ == "__main__":
    if "TRAINWRIGHT_TEST_SHARED_GPU" in os.environ:
        _share_the_first_gpu()
    for folder, sabotage in json.loads(sys.argv[1]):
        with SABOTAGE[sabotage]():
            rank.attempt(RunFolder(Path(folder)))
    torch.distributed.destroy_process_group()
