"""What the loop needs of a strategy, and what all of them share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from trainwright.backend.core.device import DTYPES, Group
from trainwright.backend.core.modeling.quantization import adamw_8bit, is_quantized, move
from trainwright.backend.core.modeling.weights.deferred import Deferred, read_into_memory
from trainwright.backend.core.strategies.state import DistributedState, StateShare, is_alone
from trainwright.backend.store.records import RunSpec


class Host(nn.Module):
    """The module that is wrapped. A loss computed inside its `forward` can reach any layer of a sharded model."""

    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        # Its cache would keep a 16-bit copy of every gathered weight until the pass ends.
        self._autocast = partial(
            torch.autocast, device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False
        )

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        with self._autocast():
            return compute()


def local_part(tensor: Tensor) -> Tensor:
    """What this rank holds of it. ZeRO-3 leaves a parameter empty, with its share and size beside it."""
    return tensor.to_local() if isinstance(tensor, DTensor) else getattr(tensor, "ds_tensor", tensor)


def whole_size(tensor: Tensor) -> int:
    packed = getattr(tensor, "quant_state", None)
    return int(packed.shape.numel()) if packed else getattr(tensor, "ds_numel", tensor.numel())


def held_size(tensor: Tensor) -> int:
    """How many of its values this rank holds, packed or not."""
    held = local_part(tensor).numel()
    return held * whole_size(tensor) // tensor.numel() if is_quantized(tensor) else held


class Strategy(ABC):
    replicas: int
    """How many ranks hold each gradient."""

    def __init__(self, spec: RunSpec, group: Group, model: nn.Module, blocks: list[nn.Module]) -> None:
        self.spec = spec
        self.group = group
        self.model = model
        self.dtype = DTYPES[spec.compute.precision]
        self.host = self.wrap(Host(model, group.device, self.dtype), blocks)
        # Only now, since wrapping may replace the parameters.
        self.trainable = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self.optimizer = self._optimizer()

    @abstractmethod
    def wrap(self, host: Host, blocks: list[nn.Module]) -> nn.Module: ...

    @abstractmethod
    def accumulating(self, last: bool) -> AbstractContextManager[None]:
        """Surrounds the forward and backward pass of one micro-batch."""

    @abstractmethod
    def recover(self) -> None:
        """Return to rest after a forward pass that no backward pass followed."""

    def place(self, module: nn.Module) -> None:
        """Move to the device: trainable parameters as fp32 masters, frozen ones in the run's precision."""
        for parameter in module.parameters():
            if isinstance(parameter, Deferred):
                read_into_memory(parameter)
            if local_part(parameter) is not parameter:  # Sharded already.
                continue
            if is_quantized(parameter):
                move(parameter, self.group.device)
            else:
                dtype = torch.float32 if parameter.requires_grad else self.dtype
                # A copy, so that no parameter stays a view of a file or of another parameter.
                parameter.data = parameter.data.to(self.group.device, dtype, copy=True)
        for buffer in module.buffers():
            if buffer._base is not None:  # Even with new data, a view would keep its whole file mapped.
                torch.utils.swap_tensors(buffer, buffer.clone())
            buffer.data = buffer.data.to(self.group.device)

    def _optimizer(self) -> torch.optim.Optimizer:
        train = self.spec.config.train
        groups = [
            {"params": members, "weight_decay": train.weight_decay if decayed else 0.0}
            for decayed in (True, False)
            if (
                members := [
                    value
                    for value in self.trainable.values()
                    if (len(getattr(value, "ds_shape", value.shape)) > 1) == decayed
                ]
            )
        ]
        if train.optimizer == "sgd":
            return torch.optim.SGD(groups)
        betas = (train.betas[0], train.betas[1])
        if train.optimizer == "adamw_8bit":
            return adamw_8bit(groups, betas)
        return torch.optim.AdamW(groups, betas=betas, fused=True)

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return cast(Tensor, self.host(compute))

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.host.eval()
        with torch.no_grad():
            yield
        self.recover()
        self.host.train()

    def optimised(self) -> list[Tensor]:
        """The tensors that this rank's optimizer updates."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def offloads(self) -> bool:
        """By the wrapper's own state, since on a CPU the place of a tensor cannot tell."""
        return False

    def _gradients(self) -> list[Tensor]:
        return [local_part(value.grad) for value in self.trainable.values() if value.grad is not None]

    def squared_norm_share(self) -> Tensor:
        """Summed over ranks, this is the square of the gradient's norm."""
        return nn.utils.get_total_norm(self._gradients()).double() ** 2 / self.replicas

    def update(self, rate: float, gradient_factor: float) -> None:
        if gradient_factor != 1:
            with torch.no_grad():
                torch._foreach_mul_(self._gradients(), gradient_factor)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()

    def drop_gradients(self) -> None:
        self.optimizer.zero_grad()

    def whole(self, tensor: Tensor) -> Tensor:
        """One of the model's tensors at full shape. Every rank must call this, in the same order."""
        tensor = tensor.detach().to(self.group.device)
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def plan_state(self, folder: Path) -> StateShare:
        """By parameter name, so that any number of processes can load it. Every rank must call this together."""
        state: dict[str, Any] = {
            f"{name}/{part}": value
            for name, parameter in self.trainable.items()
            for part, value in self.optimizer.state.get(parameter, {}).items()
        }
        return DistributedState(state, folder)

    def load_state(self, folder: Path) -> None:
        # A fresh optimizer has no state to load into, so it is laid out from what was saved.
        state: dict[str, Any] = {}
        for key, saved in dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.items():  # type: ignore[attr-defined]
            parameter = self.trainable[key.rpartition("/")[0]]
            if not isinstance(saved, dcp.TensorStorageMetadata):  # type: ignore[attr-defined]
                state[key] = None
            elif saved.size == parameter.shape:
                state[key] = torch.zeros_like(parameter, dtype=saved.properties.dtype)
            else:
                state[key] = torch.zeros(saved.size, dtype=saved.properties.dtype, device=parameter.device)
        dcp.load(state, checkpoint_id=folder, no_dist=is_alone())  # type: ignore[attr-defined]
        for key, value in state.items():
            name, _, part = key.rpartition("/")
            self.optimizer.state[self.trainable[name]][part] = value
