"""Tries each fast path against the stock one, on this model and device, and keeps those that agree."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from ftrun import console
from ftrun.forward import attention
from ftrun.forward.batches import Tokens
from ftrun.forward.scorer import MODEL_ERRORS, Paths, Scorer, must_end_run
from ftrun.model.rounding import NOISE_MARGIN, distance, rounding_noise
from ftrun.ranks.group import Group

# The mean difference in a token's loss that fp32's own rounding explains.
FP32_TOLERANCE = 2e-4
INSTEAD = {
    "flat": "Micro-batches are padded",
    "varlen_attention": "Attention runs an example at a time",
    "chunked_loss": "The loss uses the model's own logits",
    "shared_prefixes": "A prefix that examples share is computed for each",
    "fast_lora": "PEFT's own LoRA layers run",
}


def choose_paths(
    scorer: Scorer,
    token_losses: Callable[[Sequence[Tokens]], torch.Tensor],
    samples: Sequence[Tokens],
    longest: int,
    group: Group,
    budget: int = 0,
) -> Paths:
    """`token_losses` scores examples, with no gradient, by the scorer's current paths."""
    examples = probe_examples(samples)
    noise = rounding_noise(scorer.model, lambda: token_losses(examples), scorer.dtype)
    tolerance = FP32_TOLERANCE + NOISE_MARGIN * noise
    expected = token_losses(examples)

    def objection(paths: Paths) -> str | None:
        try:
            with scorer.using(paths):
                difference = distance(token_losses(examples), expected)
        except MODEL_ERRORS as problem:
            if must_end_run(problem):
                raise
            return f"the fast path failed on this model ({type(problem).__name__}: {problem})"
        found = None
        if not difference <= tolerance:
            found = f"the fast path's losses differed by {difference:.2g}, and rounding explains {tolerance:.2g}"
        if paths.flat and not found:
            found = hidden_window(scorer, longest) if scorer.windows_seen else "this model has its own attention code"
        return next(filter(None, group.gather(found)), None)

    wanted = {"flat": why_not_flat(scorer.model, longest, budget)}
    wanted["chunked_loss"] = "the router's loss needs them" if scorer.router_loss else None
    if scorer.lora_layers:
        wanted["fast_lora"] = None
    if not wanted["flat"]:
        wanted["shared_prefixes"] = "the router's loss counts every token" if scorer.router_loss else None
    if group.device.type == "cuda" and not wanted["flat"]:
        wanted["varlen_attention"] = next(filter(None, group.gather(why_not_varlen(scorer, group.device))), None)
    paths = Paths(**{name: reason is None for name, reason in wanted.items()})
    if objection(paths):
        candidates, paths = [name for name, on in asdict(paths).items() if on], Paths()
        for name in candidates:
            wanted[name] = objection(trial := replace(paths, **{name: True}))
            paths = paths if wanted[name] else trial
    for name, reason in wanted.items():
        if reason:
            console.say(f"{INSTEAD[name]}: {reason}.")
    return paths if paths.flat else replace(paths, varlen_attention=False, shared_prefixes=False)


def probe_examples(samples: Sequence[Tokens]) -> list[Tokens]:
    """From the samples' ends, as their beginnings may all be the same. The first and the last share a short prefix."""
    opening, text = samples[0][0][:1], np.resize(np.concatenate([input_ids[-16:] for input_ids, _ in samples]), 36)
    bodies = (text[:14], text[14:22], np.append(text[:4], text[22:]))
    return [(tokens := np.append(opening, body), tokens) for body in bodies]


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


def hidden_window(scorer: Scorer, longest: int) -> str | None:
    """A window that a model applies only through its mask would not show on the probe's short examples."""
    config = scorer.config
    window = getattr(config, "sliding_window", None)
    used = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and used and window < longest and not any(scorer.windows_seen):
        return "this model applies its sliding window through the mask"
    return None


def why_not_varlen(scorer: Scorer, device: torch.device) -> str | None:
    """Checks the kernel alone, forward and backward, so that its failure leaves no sharded model half run."""
    if scorer.dtype == torch.float32:
        return "flash attention needs a 16-bit type"
    config = scorer.config
    config = config.per_layer_config[0] if config.is_heterogeneous else config
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    lengths = [40, 7, 81]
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
            example_lengths=lengths,
            example_boundaries=boundaries,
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
