"""FSDP2 as an `Engine`."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy

from ftrun.checkpoints.shards import WEIGHTS, Shard
from ftrun.engines.older_fsdp import fully_shard
from ftrun.engines.replicated import Engine, local
from ftrun.model.opening import DTYPES
from ftrun.planning.plan import Plan
from ftrun.ranks.group import Group
from ftrun.settings import Settings


class FsdpEngine(Engine):
    sharded = True

    def __init__(self, model: Any, settings: Settings, plan: Plan, group: Group) -> None:
        super().__init__(model, settings, plan, group)
        self.copies = plan.nodes if settings.hsdp else 1
        self.parts = group.size // self.copies
        self.copy, self.part = divmod(group.rank, self.parts)
        shape, names = (self.copies, self.parts), ("replicate", "shard")
        skip = 0 if self.copies > 1 else 1
        self.mesh = init_device_mesh(group.device.type, shape[skip:], mesh_dim_names=names[skip:])
        self.blocks: list[FSDPModule] = []

    def shard(self, block: nn.Module) -> None:
        # Accelerate would read the whole model in fp32 first; it leaves a model that is already sharded alone.
        reshard = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true") != "false" and not self.plan.keep_gathered
        sharded = fully_shard(
            block,
            mesh=self.mesh,
            reshard_after_forward=reshard and block is not self.model,
            # A layer's inputs keep their type, as they do on the other engines.
            mp_policy=MixedPrecisionPolicy(DTYPES[self.plan.precision], torch.float32, cast_forward_inputs=False),
        )
        self.blocks.append(sharded)

    @contextmanager
    def micro_batch(self, *, last: bool) -> Iterator[None]:
        # Putting off the reduction keeps whole gradients, so it is done only where the plan found room.
        for block in self.blocks:
            block.set_requires_gradient_sync(last or not self.plan.keep_gathered, recurse=False)
            block.set_reshard_after_backward(last or not self.plan.keep_gathered, recurse=False)
        yield

    def release(self) -> None:
        for block in self.blocks:
            block.reshard()

    def shard_of(self, name: str, kind: str) -> Shard:
        parameter, (rows, *rest) = self.parameters[name], self.shapes[name]
        first_row = min(self.part * math.ceil(rows / self.parts), rows)
        values = local(parameter if kind == WEIGHTS else self.state[parameter][kind])
        return Shard(first_row * math.prod(rest), values.view(-1))

    def whole(self, parameter: Any, dtype: torch.dtype) -> torch.Tensor:
        return parameter.detach().to(dtype).full_tensor()
