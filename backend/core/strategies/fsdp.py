"""FSDP2: each process holds a share of every parameter, its gradient and its optimizer state."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from trainwright.backend.core.modeling.quantization import shardable
from trainwright.backend.core.strategies.base import Host, Strategy


class Sharded(Strategy):
    def wrap(self, host: Host, blocks: list[nn.Module]) -> nn.Module:
        shards, kind = self.spec.compute.shards, self.group.device.type
        self.replicas = self.group.size // shards
        if self.spec.compute.strategy == "hsdp":
            mesh = init_device_mesh(kind, (self.replicas, shards), mesh_dim_names=("replicate", "shard"))
        else:
            mesh = init_device_mesh(kind, (shards,))
        offload = CPUOffloadPolicy(pin_memory=kind == "cuda") if self.spec.config.compute.offload else OffloadPolicy()
        policy = MixedPrecisionPolicy(param_dtype=self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # A block at a time, so that no rank ever holds the whole model. Embeddings, tied or not, stay in the root.
        for module in (*blocks, host):
            self.place(module)
            with shardable(module, self.dtype) as whole:
                fully_shard(module, mesh=mesh, mp_policy=policy, offload_policy=offload, ignored_params=whole)
        return host

    def accumulating(self, last: bool) -> AbstractContextManager[None]:
        # Gradients are reduced in every micro-batch: holding them back would keep them unsharded.
        return nullcontext()

    def offloads(self) -> bool:
        return isinstance(fully_shard.state(self.host)._fsdp_param_group.offload_policy, CPUOffloadPolicy)  # type: ignore[attr-defined]

    def recover(self) -> None:
        for module in self.host.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
