"""A LoRA layer as one autograd node: it adds in place, and saves only its input, a mask and the narrow middle."""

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
DRAWS = 2**16


def keep_mask(like: torch.Tensor, dropout: float) -> tuple[torch.Tensor, float]:
    """Which elements dropout keeps, a byte each, and their expected share."""
    if like.device.type != "cpu":
        return torch.empty_like(like, dtype=torch.uint8).bernoulli_(1 - dropout), 1 - dropout
    # torch draws CPU masks an element at a time. Seeded from torch, so a recomputed layer gets the same mask.
    raw = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(like.numel() // 4 + 1)
    threshold = min(round(dropout * DRAWS), DRAWS - 1)
    kept = raw.view(np.uint16)[: like.numel()] >= threshold
    return torch.from_numpy(kept.view(np.uint8)).view(like.shape), 1 - threshold / DRAWS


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
        flat, keep = inputs.reshape(-1, inputs.shape[-1]), None
        if dropout:
            keep, share = keep_mask(flat, dropout)
            scale /= share
        middle = (flat if keep is None else flat * keep) @ down.to(flat.dtype).T
        matrix = unpack(weight)
        # Made in its final shape: autograd forbids changing, in place, a view that a Function returns.
        output = flat.new_empty(*inputs.shape[:-1], len(matrix))
        rows = torch.mm(flat, matrix.T, out=output.view(len(flat), -1))
        rows.addmm_(middle, up.to(flat.dtype).T, alpha=scale)
        if bias is not None:
            rows += bias
        ctx.save_for_backward(inputs, down, up, weight, keep, middle)
        ctx.unpack, ctx.scale = unpack, scale
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, down, up, weight, keep, middle = ctx.saved_tensors
        flat, grad = inputs.reshape(-1, inputs.shape[-1]), grad_outputs[0].reshape(len(middle), -1)
        grad_middle = (grad @ up.to(grad.dtype)).mul_(ctx.scale)
        grad_up = (grad.T @ middle).mul_(ctx.scale)
        mask = None if keep is None else keep.to(grad.dtype)
        grad_down = grad_middle.T @ (flat if mask is None else flat * mask)
        grad_inputs = None
        if ctx.needs_input_grad[0]:
            grad_inputs = grad @ ctx.unpack(weight)
            if mask is None:
                grad_inputs.addmm_(grad_middle, down.to(grad.dtype))
            else:
                grad_inputs.addcmul_(grad_middle @ down.to(grad.dtype), mask)
            grad_inputs = grad_inputs.view(inputs.shape)
        return grad_inputs, grad_down, grad_up, None, None, None, None, None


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
