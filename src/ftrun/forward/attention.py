"""Attention over a flat micro-batch, each example alone, so that no mask over the whole row is built."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import embedding, scaled_dot_product_attention
from transformers import AttentionInterface

FLAT = "ftrun_flat"
LARGEST_FLASH_HEAD = 256
# torch 2.11 hands grouped heads to the kernel unasked, and has no argument for it.
VARLEN_TAKES_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters


def flat_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    example_boundaries: torch.Tensor,
    longest_example: int,
    use_varlen: bool,
    note_window: Callable[[int | None], None],
    expand_index: torch.Tensor | None = None,
    unique_index: torch.Tensor | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (1, heads, tokens, size) and gives (1, tokens, heads, size), as transformers expects."""
    if not torch.compiler.is_compiling():
        note_window(sliding_window)
    # Tokens first: the examples' gradients then join with no copy to change the layout.
    query, key, value = (
        gather_rows(expand_index, part.to(value.dtype).squeeze(0).transpose(0, 1)) for part in (query, key, value)
    )
    size = query.shape[-1]
    if use_varlen and not (dropout or softcap) and size == value.shape[-1] and size <= LARGEST_FLASH_HEAD:
        output = varlen(query, key, value, example_boundaries, longest_example, scaling, sliding_window)
    elif torch.compiler.is_compiling() and not dropout:
        output = opaque_by_example(query, key, value, example_boundaries, scaling, sliding_window, softcap)
    else:
        output = by_example(query, key, value, example_boundaries, scaling, sliding_window, softcap, dropout)
    return gather_rows(unique_index, output)[None], None


def gather_rows(index: torch.Tensor | None, tokens: torch.Tensor) -> torch.Tensor:
    if index is None:
        return tokens
    # On CUDA `index_select` would add up a shared token's gradients one at a time, in no fixed order.
    return embedding(index, tokens.flatten(1)).unflatten(1, tokens.shape[1:])


def varlen(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    boundaries: torch.Tensor,
    longest: int,
    scale: float | None,
    window: int | None,
) -> torch.Tensor:
    grouped: dict[str, Any] = {"enable_gqa": query.shape[1] != key.shape[1]} if VARLEN_TAKES_GQA else {}
    output = varlen_attn(
        query,
        key,
        value,
        cu_seq_q=boundaries,
        cu_seq_k=boundaries,
        max_q=longest,
        max_k=longest,
        scale=scale,
        window_size=(window - 1 if window else -1, 0),
        **grouped,
    )
    assert isinstance(output, torch.Tensor)
    return output


def split_by_example(boundaries: torch.Tensor, *parts: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Each example's piece of every part. The empty examples that fill a bucket are left out."""
    lengths = [length for length in boundaries.diff().tolist() if length]
    return zip(*(part.split(lengths) for part in parts), strict=True)


def by_example(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    boundaries: torch.Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    dropout: float = 0.0,
) -> torch.Tensor:
    pieces = split_by_example(boundaries, query, key, value)
    outputs = [one_example(q, k, v, scale, dropout, window, softcap) for q, k, v in pieces]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0].contiguous()


def by_example_backward(
    grad: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    boundaries: torch.Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> list[torch.Tensor]:
    """Runs the forward pass again, an example at a time."""
    attend = partial(one_example, scale=scale, window=window, softcap=softcap)
    pieces = split_by_example(boundaries, grad, query, key, value)
    gradients = [torch.func.vjp(attend, *inputs)[1](own_grad) for own_grad, *inputs in pieces]
    return [torch.cat(parts).contiguous() for parts in zip(*gradients, strict=True)]


def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:7]


# The compiler would unroll the loop over examples, and so compile again for each micro-batch. These it only calls.
opaque_by_example = torch.library.custom_op("ftrun::by_example", by_example, mutates_args=())
opaque_backward = torch.library.custom_op("ftrun::by_example_backward", by_example_backward, mutates_args=())
opaque_by_example.register_fake(lambda query, _, value, *__: query.new_empty(*query.shape[:2], value.shape[2]))
opaque_backward.register_fake(lambda _, *inputs: [part.new_empty(part.shape) for part in inputs[:3]])
opaque_by_example.register_autograd(
    lambda ctx, grad: (*opaque_backward(grad, *ctx.saved_tensors, *ctx.options), None, None, None, None),
    setup_context=save_inputs,
)


def one_example(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float | None,
    dropout: float = 0.0,
    window: int | None = None,
    softcap: float | None = None,
) -> torch.Tensor:
    """Takes and gives (tokens, heads, size)."""
    query, key, value = (part[None].transpose(1, 2) for part in (query, key, value))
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
        return (torch.nn.functional.dropout(weights, dropout) @ value).squeeze(0).transpose(0, 1)
    output = scaled_dot_product_attention(
        query, key, value, allowed, dropout, allowed is None, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    return output.squeeze(0).transpose(0, 1)


AttentionInterface.register(FLAT, flat_attention)
