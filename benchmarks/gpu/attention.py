"""Causal attention over examples that lie end to end, for the reference loop and for TRL."""

import inspect

import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

# torch 2.11 takes grouped heads unasked, and has no argument for it.
GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bounds: torch.Tensor, longest: int, scale: float | None
) -> torch.Tensor:
    """Takes (1, heads, tokens, size) and gives (1, tokens, heads, size), as transformers expects."""
    if query.is_cuda:
        query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
        causal = (-1, 0)
        output = varlen_attn(
            query, key, value, bounds, bounds, longest, longest, scale=scale, window_size=causal, **GROUPED
        )
        return output[None]
    # A CPU has no such kernel.
    places = torch.arange(query.shape[2])
    example = (places[:, None] >= bounds).sum(1)
    allowed = (example[:, None] == example) & (places[:, None] >= places)
    return scaled_dot_product_attention(query, key, value, allowed, scale=scale, enable_gqa=True).transpose(1, 2)
