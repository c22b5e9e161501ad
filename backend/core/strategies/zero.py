"""DeepSpeed ZeRO-2 and ZeRO-3.

The engine only shards. It runs in its fp32 mode, with no clipping or loss scale of its own, so that precision,
clipping and the refusal of a non-finite step are the loop's, as under every other strategy. Only this module uses
DeepSpeed's private names, and `test_library_internals.py` fails when one changes.
"""

import importlib
import logging
import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainwright.backend.core.device import Group
from trainwright.backend.core.strategies.base import Host, Strategy
from trainwright.backend.core.strategies.state import PickledState, StateShare
from trainwright.backend.store.records import RunSpec

_TAG = "zero"


class Zero(Strategy):
    def __init__(self, spec: RunSpec, group: Group, model: nn.Module, blocks: list[nn.Module]) -> None:
        os.environ["DS_ACCELERATOR"] = group.device.type
        import deepspeed

        logging.getLogger("DeepSpeed").setLevel(logging.WARNING)
        # On a CPU it would spend minutes compiling a shared-memory reduction, where gloo does as well.
        vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
        deepspeed.init_distributed(torch.distributed.get_backend())
        self._stage = 3 if spec.compute.strategy == "zero3" else 2
        self._settings = _settings(spec, self._stage)
        super().__init__(spec, group, model, blocks)

        self._factor: float | None = None
        self._pending = False
        self._plain_step = self.optimizer.step
        self._engine: Any = deepspeed.initialize(model=self.host, optimizer=self.optimizer, config=self._settings)[0]
        self.optimizer.step = self._step_partition  # type: ignore[method-assign, assignment]
        self.host = self._engine

    def wrap(self, host: Host, blocks: list[nn.Module]) -> nn.Module:
        import deepspeed

        if self._stage == 2:
            self.place(host)
            return host
        # A block at a time, so that no rank ever holds the whole model.
        for module in (*blocks, host):
            self.place(module)
            deepspeed.zero.Init(module=module, config_dict_or_path=self._settings, dtype=torch.float32)
        return host

    def accumulating(self, last: bool) -> AbstractContextManager[None]:
        self._engine.set_gradient_accumulation_boundary(last)
        return nullcontext()

    def recover(self) -> None:
        if self._stage == 3:  # Weights that were fetched ahead for a backward pass are still on their way.
            self._engine.empty_partition_cache()

    def backward(self, loss: Tensor) -> None:
        self._pending = True
        self._engine.backward(loss)

    def optimised(self) -> list[Tensor]:
        return self._engine.optimizer.fp32_partitioned_groups_flat if self._stage == 3 else super().optimised()

    def offloads(self) -> bool:
        return bool(getattr(self._engine.optimizer, "offload_optimizer" if self._stage == 3 else "cpu_offload"))

    def squared_norm_share(self) -> Tensor:
        zero = self._engine.optimizer
        norms = zero._get_norm_groups() if self._stage == 3 else [zero.scaled_global_norm()]
        whole = torch.stack([torch.as_tensor(norm, device=self.group.device).double() for norm in norms])
        # DeepSpeed reports a norm that is not finite as -1.
        return whole.masked_fill(whole < 0, torch.nan).square().sum() / self.group.size

    def update(self, rate: float, gradient_factor: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self._end_step(gradient_factor)

    def drop_gradients(self) -> None:
        # The engine clears its gradients only in a step, so it is given one that changes nothing.
        if self._pending:
            self._end_step(None)

    def _end_step(self, gradient_factor: float | None) -> None:
        self._factor, self._pending = gradient_factor, False
        self._engine.step()

    def _step_partition(self) -> None:
        """The engine calls this for each flat partition, as it would the optimizer's own step."""
        if self._factor is not None:
            for group in self.optimizer.param_groups:
                for partition in group["params"]:
                    if partition.grad is not None:
                        partition.grad.mul_(self._factor)
            self._plain_step()

    def whole(self, tensor: Tensor) -> Tensor:
        import deepspeed

        if not hasattr(tensor, "ds_tensor"):
            return tensor.detach()
        with deepspeed.zero.GatheredParameters([tensor]):
            return tensor.detach().clone()

    def plan_state(self, folder: Path) -> StateShare:
        files: dict[Path, Any] = {}

        def note(state_dict: dict[str, Any], path: str) -> None:
            if self._stage == 2 and "module" in state_dict:
                # Rank 0 would write all the weights again. A resume takes them from `model/` and from the partitions.
                weights = dict(self._engine.module.named_parameters(remove_duplicate=False))
                state_dict["module"] = {key: each for key, each in state_dict["module"].items() if key not in weights}
            files[Path(path)] = state_dict

        self._engine.checkpoint_engine.save = note
        try:
            self._engine.save_checkpoint(str(folder), _TAG, save_latest=False, exclude_frozen_parameters=True)
        finally:
            del self._engine.checkpoint_engine.save
        return PickledState(files)

    def load_state(self, folder: Path) -> None:
        self._engine.load_checkpoint(str(folder), _TAG, load_module_strict=False)


def zero_stage(parameter: Tensor) -> str | None:
    """By the mark that the engine leaves on it."""
    return "zero3" if hasattr(parameter, "ds_tensor") else "zero2" if hasattr(parameter, "_hp_mapping") else None


def _settings(spec: RunSpec, stage: int) -> dict[str, Any]:
    # Its default buckets take 2 GB each, however small the model.
    bucket = min(spec.recipe.trainable_parameters + 1024, 200_000_000)
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket // 8 * 8}
    if spec.config.compute.offload:
        memory = {"device": "cpu", "pin_memory": spec.compute.device == "cuda"}
        zero |= {"offload_optimizer": memory} | ({"offload_param": memory} if stage == 3 else {})
    if stage == 3:
        zero["memory_efficient_linear"] = False  # It would replace torch's linear for the whole process.
        # By default a billion values may stay gathered, which for a small model would be all of it.
        size = spec.estimate.parameters
        zero["stage3_param_persistence_threshold"] = min(100_000, size // 1000)
        zero["stage3_max_live_parameters"] = zero["stage3_max_reuse_distance"] = min(10**9, size // 8)
        zero["stage3_prefetch_bucket_size"] = min(50_000_000, size // 16)
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
    }
