"""Every process holds the whole model."""

from contextlib import AbstractContextManager, nullcontext

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainwright.backend.core.strategies.base import Host, Strategy


class Replicated(Strategy):
    def wrap(self, host: Host, blocks: list[nn.Module]) -> nn.Module:
        self.replicas = self.group.size
        self.place(host)
        if self.group.size == 1:
            return host
        # A model may have parts that a task never reaches, such as a vision tower or an idle expert.
        return DistributedDataParallel(
            host, broadcast_buffers=False, find_unused_parameters=True, gradient_as_bucket_view=True
        )

    def accumulating(self, last: bool) -> AbstractContextManager[None]:
        if isinstance(self.host, DistributedDataParallel) and not last:
            return self.host.no_sync()
        return nullcontext()

    def recover(self) -> None:
        pass
