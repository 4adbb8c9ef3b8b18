"""The fast paths: where each cannot apply, and how it is switched on."""

import inspect
from typing import Any

import torch

from ftrun.forward import attention, lora
from ftrun.forward.scorer import FastPath, Scorer


class Flat(FastPath):
    name, instead = "flat", "Micro-batches are padded"

    def why_not(self, scorer: Scorer) -> str | None:
        if not scorer.flat:
            return why_not_flat(scorer.model, scorer.longest_example, scorer.budget)
        return hidden_window(scorer) if scorer.windows_seen else "this model has its own attention code"

    def switch(self, scorer: Scorer, *, on: bool) -> None:
        # Not `set_attn_implementation`, which does nothing once FSDP has given the model a class of its own.
        scorer.config._attn_implementation = attention.FLAT if on else scorer.stock_attention
        scorer.flat = on


class VarlenAttention(FastPath):
    name, instead, needs = "varlen_attention", "Attention runs an example at a time", "flat"

    def is_relevant(self, scorer: Scorer) -> bool:
        return scorer.device.type == "cuda"

    def why_not(self, scorer: Scorer) -> str | None:
        return None if scorer.varlen else why_not_varlen(scorer)

    def switch(self, scorer: Scorer, *, on: bool) -> None:
        scorer.varlen = on


class LossInChunks(FastPath):
    name, instead = "chunked_loss", "The loss uses the model's own logits"

    def why_not(self, scorer: Scorer) -> str | None:
        return "the router's loss needs them" if scorer.router_loss else None

    def switch(self, scorer: Scorer, *, on: bool) -> None:
        scorer.chunked = on


class FastLora(FastPath):
    name, instead = "fast_lora", "PEFT's own LoRA layers run"

    def is_relevant(self, scorer: Scorer) -> bool:
        return bool(lora.plain_lora_layers(scorer.model, scorer.dtype))

    def switch(self, scorer: Scorer, *, on: bool) -> None:
        lora.switch_fast_lora(lora.plain_lora_layers(scorer.model, scorer.dtype), scorer.dtype, on=on)


class SharedPrefixes(FastPath):
    name, instead, needs = "shared_prefixes", "A prefix that examples share is computed for each", "flat"

    def why_not(self, scorer: Scorer) -> str | None:
        if scorer.noise and scorer.noise.neftune_alpha:
            return "NEFTune's noise depends on the whole example's length"
        return "the router's loss counts every token" if scorer.router_loss else None

    def switch(self, scorer: Scorer, *, on: bool) -> None:
        scorer.share_prefixes = on


# A path comes after the one that it needs.
FAST_PATHS = (Flat(), VarlenAttention(), LossInChunks(), FastLora(), SharedPrefixes())


def why_not_flat(model: Any, longest: int, budget: int) -> str | None:
    config = model.config.get_text_config()
    # Llama 4 goes by a token's place in the row, not by its position id, and only far beyond the probe's length.
    if getattr(config, "attn_temperature_tuning", False) and budget >= config.floor_scale:
        return f"this model scales attention in rows of {config.floor_scale:,} tokens or more"
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if longest <= (getattr(config, "attention_chunk_size", None) or 0):
        kinds.discard("chunked_attention")
    if kinds or getattr(model, "_is_stateful", False):
        return f"this model has {', '.join(sorted(kinds)) or 'recurrent'} layers"
    if not model.is_backend_compatible() or "position_ids" not in inspect.signature(type(model).forward).parameters:
        return "this model has its own attention code"
    return None


def hidden_window(scorer: Scorer) -> str | None:
    """A window that a model applies only through its mask would not show on the probe's short examples."""
    config = scorer.config
    window = getattr(config, "sliding_window", None)
    used = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and used and window < scorer.longest_example and not any(scorer.windows_seen):
        return "this model applies its sliding window through the mask"
    return None


def why_not_varlen(scorer: Scorer) -> str | None:
    """Checks the kernel alone, forward and backward, so that its failure leaves no sharded model half run."""
    if scorer.dtype == torch.float32:
        return "flash attention needs a 16-bit type"
    config, device = scorer.config, scorer.device
    config = config.per_layer_config[0] if config.is_heterogeneous else config
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    boundaries = torch.tensor([0, 40, 47, 128], dtype=torch.int32, device=device)
    inputs = [
        torch.randn(1, count, 128, size, device=device, dtype=scorer.dtype, requires_grad=True)
        for count in (heads, key_heads, key_heads)
    ]

    def run(use_varlen: bool, window: int | None) -> torch.Tensor:
        output, _ = attention.flat_attention(
            scorer.model,
            inputs[0],
            inputs[1],
            inputs[2],
            None,
            example_boundaries=boundaries,
            longest_example=81,
            use_varlen=use_varlen,
            note_window=lambda _: None,
            sliding_window=window,
        )
        gradients = torch.autograd.grad(output, inputs, output.detach())
        return torch.cat([tensor.detach().float().flatten() for tensor in (output, *gradients)])

    for window in (None, 8):
        expected = run(False, window)
        try:
            error = float((run(True, window) - expected).norm() / expected.norm())
        except (RuntimeError, ValueError) as problem:
            return f"flash attention does not run here ({str(problem).splitlines()[0]})"
        if not error < 0.03:
            return f"flash attention differed by {error:.1%}"
    return None
