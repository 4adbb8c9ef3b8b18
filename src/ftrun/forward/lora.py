"""A LoRA layer as one autograd node: it adds in place, and saves only its input, the dropout and the middle."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from peft.tuners.lora import Linear as LoraLinear
from torch import nn

ADAPTER = "default"


def draw_dropped(like: torch.Tensor, dropout: float) -> torch.Tensor:
    """The elements that dropout zeroes: a mask, or on a CPU, where masks are slow to draw, their places."""
    if like.device.type != "cpu":
        return torch.empty_like(like, dtype=torch.bool).bernoulli_(dropout)
    # Seeded from torch, so that a recomputed layer drops the same ones.
    chance, size = np.random.Generator(np.random.SFC64(int(torch.randint(2**62, ())))), like.numel()
    # A Poisson number of uniform draws hits each place independently, and at this rate with the chance `dropout`.
    return torch.from_numpy(chance.integers(size, size=chance.poisson(-size * math.log1p(-dropout))))


def drop_(values: torch.Tensor, dropped: torch.Tensor) -> torch.Tensor:
    if dropped.dtype == torch.bool:
        return values.masked_fill_(dropped, 0)
    values.view(-1).index_fill_(0, dropped, 0)
    return values


def without(dropped: torch.Tensor | None, values: torch.Tensor) -> torch.Tensor:
    if dropped is None:
        return values
    if dropped.dtype == torch.bool:
        return torch.where(dropped, 0, values)  # one pass, where a copy and a fill would take two
    return drop_(values.clone(memory_format=torch.contiguous_format), dropped)


class LoraFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        down: torch.Tensor,
        up: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        unpack: Callable[[torch.Tensor], torch.Tensor],
        scale: float,
        dropout: float,
    ) -> torch.Tensor:
        flat, scale = inputs.reshape(-1, inputs.shape[-1]), scale / (1 - dropout)
        dropped = draw_dropped(flat, dropout) if dropout else None
        middle = without(dropped, flat) @ down.to(flat.dtype).T
        matrix = unpack(weight)
        # Made in its final shape: autograd forbids changing, in place, a view that a Function returns.
        output = flat.new_empty(*inputs.shape[:-1], len(matrix))
        rows = torch.mm(flat, matrix.T, out=output.view(len(flat), -1))
        rows.addmm_(middle, up.to(flat.dtype).T, alpha=scale)
        if bias is not None:
            rows += bias
        ctx.save_for_backward(inputs, down, up, weight, dropped, middle)
        ctx.unpack, ctx.scale = unpack, scale
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, down, up, weight, dropped, middle = ctx.saved_tensors
        flat, grad = inputs.reshape(-1, inputs.shape[-1]), grad_outputs[0].reshape(len(middle), -1)
        grad_middle = (grad @ up.to(grad.dtype)).mul_(ctx.scale)
        grad_up = (grad.T @ middle).mul_(ctx.scale)
        grad_down = grad_middle.T @ without(dropped, flat)
        grad_inputs = None
        if ctx.needs_input_grad[0]:
            grad_inputs = grad_middle @ down.to(grad.dtype)
            if dropped is not None:
                drop_(grad_inputs, dropped)
            grad_inputs = grad_inputs.addmm_(grad, ctx.unpack(weight)).view(inputs.shape)
        return grad_inputs, grad_down, grad_up, None, None, None, None, None


@torch.compiler.disable
def fast_forward(layer: LoraLinear, dtype: torch.dtype, inputs: torch.Tensor) -> torch.Tensor:
    base = layer.base_layer
    quantized = isinstance(base, Linear4bit)
    return LoraFunction.apply(
        inputs.to(dtype),
        layer.lora_A[ADAPTER].weight,
        layer.lora_B[ADAPTER].weight,
        base.weight,
        base.bias,
        partial(dequantize_4bit, quant_state=base.quant_state) if quantized else lambda weight: weight,
        layer.scaling[ADAPTER],
        getattr(layer.lora_dropout[ADAPTER], "p", 0.0) if layer.training else 0.0,
    )


def plain_lora_layers(model: nn.Module, dtype: torch.dtype) -> list[LoraLinear]:
    """The layers that the fast path computes exactly: no DoRA or other variant, and nothing else trained."""

    def plain(layer: LoraLinear) -> bool:
        base = layer.base_layer
        usual_base = type(base) is nn.Linear or (isinstance(base, Linear4bit) and base.compute_dtype == dtype)
        trained = any(parameter.requires_grad for parameter in base.parameters())
        return usual_base and not (trained or layer.lora_variant or layer.lora_bias[ADAPTER])

    return [layer for layer in model.modules() if isinstance(layer, LoraLinear) and plain(layer)]


def switch_fast_lora(layers: list[LoraLinear], dtype: torch.dtype, *, on: bool) -> None:
    for layer in layers:
        if on:
            layer.forward = partial(fast_forward, layer, dtype)
        else:
            vars(layer).pop("forward", None)
