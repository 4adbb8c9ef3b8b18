"""Attention over a flat micro-batch, each example alone, so that no mask over the whole row is built."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

FLAT = "ftrun_flat"


def flat_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    example_lengths: list[int],
    example_boundaries: torch.Tensor,
    use_varlen: bool,
    note_window: Callable[[int | None], None],
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (1, heads, tokens, size) and gives (1, tokens, heads, size), as transformers expects."""
    note_window(sliding_window)
    query, key = query.to(value.dtype), key.to(value.dtype)
    if use_varlen and not (dropout or softcap) and query.shape[-1] == value.shape[-1]:
        return varlen(query, key, value, example_boundaries, max(example_lengths), scaling, sliding_window), None
    # Split with tokens first: the pieces' gradients then join with no copy to change the layout.
    pieces = (tensor.transpose(1, 2).split(example_lengths, dim=1) for tensor in (query, key, value))
    outputs = [
        one_example(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scaling, dropout, sliding_window, softcap)
        for q, k, v in zip(*pieces, strict=True)
    ]
    return (torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous()), None


def varlen(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    boundaries: torch.Tensor,
    longest: int,
    scale: float | None,
    window: int | None,
) -> torch.Tensor:
    output = varlen_attn(
        query[0].transpose(0, 1),
        key[0].transpose(0, 1),
        value[0].transpose(0, 1),
        cu_seq_q=boundaries,
        cu_seq_k=boundaries,
        max_q=longest,
        max_k=longest,
        scale=scale,
        window_size=(window - 1 if window else -1, 0),
        enable_gqa=query.shape[1] != key.shape[1],
    )
    assert isinstance(output, torch.Tensor)
    return output[None]


def one_example(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float | None,
    dropout: float = 0.0,
    window: int | None = None,
    softcap: float | None = None,
) -> torch.Tensor:
    length, groups = query.shape[2], query.shape[1] // key.shape[1]
    allowed = None
    if softcap or (window and length > window):
        allowed = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - (window or length))
    if groups > 1 and (softcap or query.is_cuda):
        # CUDA's memory-efficient kernel, the one left where varlen is not used, takes no grouped heads.
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    if softcap:
        assert allowed is not None
        scores = torch.tanh(query @ key.mT * ((scale or query.shape[-1] ** -0.5) / softcap)) * softcap
        weights = scores.masked_fill(~allowed, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype)
        return (torch.nn.functional.dropout(weights, dropout) @ value).transpose(1, 2)
    return scaled_dot_product_attention(
        query, key, value, allowed, dropout, allowed is None, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    ).transpose(1, 2)


AttentionInterface.register(FLAT, flat_attention)
