"""The loss and its gradient in one chunked pass over target positions: the full logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ftrun.planning.memory import LOGITS_IN_A_CHUNK


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its head's output."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitRule":
        # A model with a rule under any other name fails the probe, and keeps its own head.
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))


Kernel = Callable[[torch.Tensor, torch.Tensor, LogitRule], tuple[torch.Tensor, torch.Tensor]]


class ChunkedLoss(torch.autograd.Function):
    """Gives each target's loss. The gradient of their sum is made in the same pass, while the logits exist."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        rule: LogitRule,
        dtype: torch.dtype,
        training: bool,
        compiled: Kernel | None,
    ) -> torch.Tensor:
        wanted = [training and needed for needed in ctx.needs_input_grad[:3]]
        ctx.chunked_pass = partial(chunked_pass, targets, rule, dtype, wanted, compiled if any(wanted) else None)
        losses, ctx.gradients = ctx.chunked_pass(hidden, weight, bias)
        if any(wanted[1:]):
            ctx.save_for_backward(hidden, weight, bias)
        return losses

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients, token_weights = ctx.gradients, None, grad_outputs[0]
        if len(token_weights) and not token_weights.stride(0):  # the gradient of a sum: one weight for all
            gradients = [None if grad is None else grad.mul_(token_weights[0]) for grad in gradients]
        elif saved := ctx.saved_tensors:  # a trained head's gradient is already summed over the tokens
            _, gradients = ctx.chunked_pass(*saved, token_weights)
        else:
            gradients[0].mul_(token_weights[:, None])
        return *gradients, None, None, None, None, None


def rows_in_a_chunk(vocabulary: int, device: torch.device) -> int:
    return max(1, LOGITS_IN_A_CHUNK[device.type] // vocabulary)


def chunked_pass(
    targets: torch.Tensor,
    rule: LogitRule,
    dtype: torch.dtype,
    wanted: list[bool],
    compiled: Kernel | None,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    token_weights: torch.Tensor | None = None,
) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
    """The losses, and the `wanted` gradients of their weighted sum for `hidden`, `weight` and `bias`."""
    gradients = grad_hidden, grad_weight, grad_bias = [
        torch.zeros_like(tensor, dtype=torch.float32) if want and tensor is not None else None
        for tensor, want in zip((hidden, weight, bias), wanted, strict=True)
    ]
    hidden, weight = hidden.to(dtype), weight.to(dtype)
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    rows = rows_in_a_chunk(len(weight), hidden.device)
    for start in range(0, len(hidden), rows):
        chunk = slice(start, start + rows)
        logits = torch.nn.functional.linear(hidden[chunk], weight, None if bias is None else bias.to(dtype))
        if compiled and len(logits) > 1:  # a single row would be compiled for anew
            losses[chunk], grad = compiled(logits, targets[chunk].clone(), rule)
        else:
            losses[chunk], grad = loss_and_gradient(logits.float(), targets[chunk, None], rule, any(wanted))
        if token_weights is not None:
            grad *= token_weights[chunk, None]
        if grad_bias is not None:
            grad_bias += grad.sum(0, dtype=torch.float32)
        grad = grad.to(dtype)
        if grad_hidden is not None:
            grad_hidden[chunk] = grad @ weight
        if grad_weight is not None and dtype == torch.float32:
            grad_weight.addmm_(grad.T, hidden[chunk])
        elif grad_weight is not None:
            grad_weight += grad.T @ hidden[chunk]
        del logits, grad
    return losses, gradients


def loss_and_gradient(
    logits: torch.Tensor, targets: torch.Tensor, rule: LogitRule, with_gradient: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Works in place: `logits` becomes the gradient."""
    slope: torch.Tensor | float = rule.scale
    if rule.softcap:
        logits.mul_(rule.scale / rule.softcap).tanh_()
        slope = logits.square().neg_().add_(1).mul_(rule.scale)
        logits.mul_(rule.softcap)
    elif rule.scale != 1:
        logits.mul_(rule.scale)
    chosen = logits.sub_(logits.amax(-1, keepdim=True)).gather(-1, targets)
    total = logits.exp_().sum(-1, keepdim=True)
    if with_gradient:
        logits.scatter_add_(-1, targets, -total).div_(total)
        if rule != LogitRule():
            logits.mul_(slope)
    return (total.log() - chosen).squeeze(-1), logits


def fused_loss_and_gradient(
    logits: torch.Tensor, targets: torch.Tensor, rule: LogitRule
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same for the compiler, which reads and writes the logits in their own type and makes no fp32 copy."""
    scores, slope = logits.float() * rule.scale, torch.full((), rule.scale, device=logits.device)
    if rule.softcap:
        scores = torch.tanh(scores / rule.softcap)
        scores, slope = scores * rule.softcap, (1 - scores.square()) * rule.scale
    total = scores.logsumexp(-1, keepdim=True)
    hit = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    grad = ((scores - total).exp() - hit.float()) * slope
    return (total - scores.gather(1, targets[:, None])).squeeze(-1), grad.to(logits.dtype)
