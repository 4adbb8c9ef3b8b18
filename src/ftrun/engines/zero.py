"""DeepSpeed's ZeRO-3 as an `Engine`. Imported only when it runs, as DeepSpeed is an extra."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param
from peft.tuners.lora import LoraLayer
from torch import nn

from ftrun.checkpoints.shards import WEIGHTS, Shard
from ftrun.engines.replicated import Engine
from ftrun.model.adapters import trainable_parameters
from ftrun.model.opening import DTYPES
from ftrun.planning.launcher_profile import deepspeed_config
from ftrun.planning.plan import Plan
from ftrun.ranks.group import Group
from ftrun.settings import Settings


class ZeroEngine(Engine):
    sharded = True

    def __init__(self, model: Any, settings: Settings, plan: Plan, group: Group) -> None:
        super().__init__(model, settings, plan, group)
        self.copies, self.copy = 1, 0
        self.trainable_dtype = DTYPES[plan.precision]
        # DeepSpeed makes its fp32 weights from the 16-bit ones, so what that cast would round is put back.
        self.exact = {
            name: parameter.data
            for name, parameter in trainable_parameters(model).items()
            if self.trainable_dtype not in (torch.float32, parameter.dtype)
        }
        # The CPU bridge: DeepSpeed would compile an all-reduce that only its inference uses. That takes a minute
        # and a compiler, and a kill meanwhile leaves a lock on which every later start waits for ever.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed("nccl" if plan.device == "cuda" else "gloo", auto_mpi_discovery=False)
        zero = deepspeed_config(plan, os.environ)["zero_optimization"]
        self.partitioning = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_optimization": {key: value for key, value in zero.items() if value != "auto"},
        }

    def shard(self, block: nn.Module) -> None:
        deepspeed.zero.Init(module=block, config_dict_or_path=self.partitioning, dtype=self.trainable_dtype)
        if block is self.model:
            self.declare_borrowed_weights()

    def declare_borrowed_weights(self) -> None:
        """ZeRO gathers a weight when its own module is called, and these modules read their children's.

        Its leaf modules would do that too, but lose the gradients of a layer whose input needs none.
        """
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        borrowers = {layer: [*layer.parameters()] for layer in self.model.modules() if isinstance(layer, LoraLayer)}
        if self.settings.uses_adapter and any(embedding.children()):
            trained_rows = [parameter for parameter in embedding.parameters() if parameter.requires_grad]
            borrowers |= {embedding: [*embedding.parameters()], head: [*head.parameters(), *trained_rows]}
        for module, parameters in borrowers.items():
            for parameter in parameters:
                deepspeed.zero.register_external_parameter(module, parameter)

    def attach(self, trainer: Any) -> None:
        self.zero = trainer.model_wrapped.optimizer
        super().attach(trainer)
        if self.exact:
            for name, weight in self.exact.items():
                start, values = self.shard_of(name, WEIGHTS)
                values.copy_(weight.reshape(-1)[start : start + len(values)])
            self.exact = {}

    def inner_optimizer(self, optimizer: Any) -> Any:
        return self.zero.optimizer

    def optimized_tensors(self) -> list[Any]:
        return self.zero.fp32_partitioned_groups_flat

    def gradient_dtypes(self) -> set[torch.dtype]:
        return {self.zero.grad_partitions_flat_buffer.dtype, self.zero.communication_data_type}

    @contextmanager
    def micro_batch(self, *, last: bool) -> Iterator[None]:
        yield

    def backward(self, loss: torch.Tensor, *, step_follows: bool) -> None:
        # Under DeepSpeed, Accelerate takes the optimizer step inside this call.
        self.accelerator.sync_gradients = step_follows
        self.accelerator.backward(loss)

    def drop_gradients(self) -> None:
        self.zero.zero_grad()

    def skipped_step(self) -> bool:
        return bool(self.zero.overflow)

    def shard_of(self, name: str, kind: str) -> Shard:
        parameter = self.parameters[name]
        index, offset, count = self.zero.grad_position[self.zero.get_param_id(parameter)]
        flat = self.zero.fp32_partitioned_groups_flat[index]
        total = math.prod(self.shapes[name])
        start = min(self.group.rank * count, total)
        values = (flat if kind == WEIGHTS else self.state[flat][kind]).detach()
        return Shard(start, values[offset : offset + min(count, total - start)])  # less the padding

    def loaded(self) -> None:
        self.wrapped.empty_partition_cache()
        for name, parameter in self.parameters.items():
            values = self.shard_of(name, WEIGHTS).values
            parameter.ds_tensor.data[: len(values)].copy_(values)  # type: ignore[attr-defined]

    def scalars(self) -> dict[str, Any]:
        return super().scalars() | {"loss_scale": self.zero.loss_scale if self.plan.precision == "fp16" else None}

    def restore_scalars(self, scalars: dict[str, Any]) -> None:
        super().restore_scalars(scalars)
        if self.plan.precision == "fp16" and scalars["loss_scale"]:
            self.zero.loss_scale = scalars["loss_scale"]

    def whole(self, parameter: Any, dtype: torch.dtype) -> torch.Tensor:
        return safe_get_full_fp32_param(parameter).to(dtype)
