"""FSDP2 as an `Engine`."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy

from ftrun.checkpoints.shards import WEIGHTS, Shard
from ftrun.engines.engine import Engine, local
from ftrun.engines.older_fsdp import fully_shard
from ftrun.model.layers import language_model
from ftrun.model.opening import DTYPES
from ftrun.planning.plan import Plan
from ftrun.ranks.mesh import Mesh
from ftrun.settings import Settings


class FsdpEngine(Engine):
    sharded = True

    def __init__(self, model: Any, settings: Settings, plan: Plan, mesh: Mesh) -> None:
        super().__init__(model, settings, plan, mesh)
        self.device_mesh = mesh.device_mesh()
        self.blocks: list[FSDPModule] = []
        self.run_on_text = {model, *language_model(model).modules()}

    def shard(self, block: nn.Module) -> None:
        reshard = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true") != "false" and not self.plan.keep_gathered
        sharded = fully_shard(
            block,
            mesh=self.device_mesh,
            reshard_after_forward=reshard and block is not self.model,
            # A layer's inputs keep their type, as they do on the other engines.
            mp_policy=MixedPrecisionPolicy(DTYPES[self.plan.precision], torch.float32, cast_forward_inputs=False),
        )
        self.blocks.append(sharded)

    @contextmanager
    def micro_batch(self, *, last: bool) -> Iterator[None]:
        # Putting off the reduction keeps whole gradients, so it is done only where the plan found room.
        for block in self.blocks:
            # FSDP fails on a reduction that is put off for a block that never ran, such as a vision tower's.
            reduce = last or not self.plan.keep_gathered or block not in self.run_on_text
            block.set_requires_gradient_sync(reduce, recurse=False)
            block.set_reshard_after_backward(reduce, recurse=False)
        yield

    def release(self) -> None:
        for block in self.blocks:
            block.reshard()

    def shard_of(self, name: str, kind: str) -> Shard:
        parameter, (rows, *rest) = self.parameters[name], self.shapes[name]
        first_row = min(self.mesh.shard_rank * math.ceil(rows / self.mesh.shards), rows)
        values = local(parameter if kind == WEIGHTS else self.state[parameter][kind])
        return Shard(first_row * math.prod(rest), values.view(-1))

    def whole(self, parameter: Any, dtype: torch.dtype) -> torch.Tensor:
        return parameter.detach().to(dtype).full_tensor()
