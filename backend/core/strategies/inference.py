"""One process that only runs a model: as it was loaded, with no optimizer and no process group."""

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn

from trainwright.backend.core.device import DTYPES, Group
from trainwright.backend.core.strategies.base import Host, Strategy
from trainwright.backend.store.records import RunSpec


class Alone(Group):
    def sum_in_place(self, tensor: Tensor) -> Tensor:
        return tensor


class Inference(Strategy):
    def __init__(self, spec: RunSpec, group: Alone, model: nn.Module) -> None:
        self.spec, self.group, self.model, self.dtype = spec, group, model, DTYPES[spec.compute.precision]
        self.host = self.wrap(Host(model, group.device, self.dtype), [])

    def wrap(self, host: Host, blocks: list[nn.Module]) -> nn.Module:
        return host

    def accumulating(self, last: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def recover(self) -> None:
        pass
