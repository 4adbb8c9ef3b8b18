"""What differs between one process, DDP, FSDP2 and ZeRO-3. The rest of training sees only `Engine`.

On every engine a rank holds a contiguous range of each flattened parameter, which is what lets a
checkpoint move between them.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ftrun.checkpoints.shards import WEIGHTS, Shard
from ftrun.model.adapters import trainable_parameters
from ftrun.planning.plan import Plan
from ftrun.ranks.group import Group
from ftrun.settings import Settings

MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum_buffer",)}


class Engine:
    """One process or DDP: every rank holds everything."""

    trainable_dtype = torch.float32
    sharded = False

    def __init__(self, model: Any, settings: Settings, plan: Plan, group: Group) -> None:
        self.model, self.settings, self.plan, self.group = model, settings, plan, group
        self.shapes = {name: tuple(p.shape) for name, p in trainable_parameters(model).items()}
        self.moments = MOMENTS[settings.optimizer]
        # How many ranks hold the same ranges, and which of them this is. They split the writing.
        self.copies, self.copy = group.size, group.rank

    def shard(self, block: nn.Module) -> None:
        """Called for each decoder layer once it is on the device, and last for the whole model."""

    def attach(self, trainer: Any) -> None:
        """Take over what the Trainer prepared, and make the optimizer's state now, not in step 1."""
        self.wrapped, self.accelerator = trainer.model_wrapped, trainer.accelerator
        self.parameters = trainable_parameters(self.model)
        self.state = self.inner_optimizer(trainer.optimizer.optimizer).state
        for tensor in self.optimized_tensors():
            self.state[tensor] = {moment: torch.zeros_like(tensor.detach()) for moment in self.moments}
            self.state[tensor]["step"] = torch.zeros((), dtype=torch.float32, device=tensor.device)

    def inner_optimizer(self, optimizer: Any) -> Any:
        return optimizer

    def optimized_tensors(self) -> list[Any]:
        return list(self.parameters.values())

    def running(self) -> str:
        """The engine that the model really is in, whatever was asked for."""
        wrapped = getattr(self.wrapped, "_orig_mod", self.wrapped)
        if all(isinstance(p, DTensor) for p in self.model.parameters()):
            return "fsdp"
        if all(hasattr(p, "ds_tensor") for p in self.model.parameters()) and hasattr(wrapped, "zero_optimization"):
            return "deepspeed"
        return "ddp" if isinstance(wrapped, nn.parallel.DistributedDataParallel) else "none"

    def local_params(self) -> int:
        held = [getattr(p, "ds_tensor", local(p)) for p in self.model.parameters()]
        return sum(tensor.numel() * (2 if tensor.dtype == torch.uint8 else 1) for tensor in held)

    def dtypes(self) -> dict[str, list[str]]:
        """The types really held, for the record."""
        shards = self.shards()
        found = {
            "trainable": {shard.values.dtype for (kind, _), shard in shards.items() if kind == WEIGHTS},
            "optimizer": {shard.values.dtype for (kind, _), shard in shards.items() if kind != WEIGHTS},
            "frozen": {p.dtype for p in self.model.parameters() if not p.requires_grad},
            "gradients": self.gradient_dtypes(),
        }
        return {role: sorted(str(dtype).removeprefix("torch.") for dtype in dtypes) for role, dtypes in found.items()}

    def gradient_dtypes(self) -> set[torch.dtype]:
        return {p.grad.dtype for p in self.parameters.values() if p.grad is not None}

    @contextmanager
    def micro_batch(self, *, last: bool) -> Iterator[None]:
        """Gradients are reduced once a step."""
        with nullcontext() if last else self.accelerator.no_sync(self.wrapped):
            yield

    def backward(self, loss: torch.Tensor, *, step_follows: bool) -> None:
        self.accelerator.backward(loss)

    def drop_gradients(self) -> None:
        self.model.zero_grad()

    def skipped_step(self) -> bool:
        """Whether the engine itself passed over a step with a non-finite gradient."""
        return False

    def release(self) -> None:
        """Drop gathered weights, which a pass with no backward leaves behind and a load would outdate."""

    def shards(self) -> dict[tuple[str, str], Shard]:
        """Views of this rank's weights and moments, by kind and parameter name."""
        return {
            (kind, name): self.shard_of(name, kind) for name in self.parameters for kind in (WEIGHTS, *self.moments)
        }

    def shard_of(self, name: str, kind: str) -> Shard:
        parameter = self.parameters[name]
        return Shard(0, (parameter if kind == WEIGHTS else self.state[parameter][kind]).detach().view(-1))

    def loaded(self) -> None:
        """Called after the shards were written to."""
        self.release()

    def scalars(self) -> dict[str, Any]:
        scaler = self.accelerator.scaler
        steps = max(int(state["step"]) for state in self.state.values())
        return {"optimizer_steps": steps, "loss_scale": scaler and scaler.get_scale()}

    def restore_scalars(self, scalars: dict[str, Any]) -> None:
        for state in self.state.values():
            state["step"].fill_(scalars["optimizer_steps"])
        if (scaler := self.accelerator.scaler) and scalars["loss_scale"]:
            scaler.load_state_dict(scaler.state_dict() | {"scale": scalars["loss_scale"]})

    def gather(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """The full state dict of the trained weights, a tensor at a time and cast first, to spare memory."""
        gathered = {}
        for name, parameter in self.parameters.items():
            # Every rank must enter the gather; only rank zero keeps the tensors.
            whole = self.whole(parameter, dtype)
            if self.group.is_first:
                gathered[name] = whole.cpu()
        return gathered

    def whole(self, parameter: Any, dtype: torch.dtype) -> torch.Tensor:
        return parameter.detach().to(dtype)


def local(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
