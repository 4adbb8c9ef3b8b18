"""Gives a model one more way to be called, `model(micro_batch=...)`, by whichever fast paths are on.

It goes through the model's own `forward`, so that DDP, FSDP and DeepSpeed see an ordinary call.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ftrun.forward.attention import FLAT, at
from ftrun.forward.batches import MicroBatch
from ftrun.forward.lora import plain_lora_layers, switch_fast_lora
from ftrun.forward.loss import ChunkedLoss, LogitRule
from ftrun.model.rounding import fp32_arithmetic

# How a model objects to being called in a way that its code does not expect.
MODEL_ERRORS = (TypeError, AttributeError, ValueError, IndexError, RuntimeError, AssertionError)


def must_end_run(problem: Exception) -> bool:
    """These strike one rank alone, so the ranks could not go on in step."""
    return isinstance(problem, torch.OutOfMemoryError | torch.distributed.DistError)


@dataclass(frozen=True)
class Paths:
    """Which fast paths run. With none, the model's stock forward scores padded micro-batches."""

    flat: bool = False
    varlen_attention: bool = False
    chunked_loss: bool = False
    fast_lora: bool = False
    shared_prefixes: bool = False


class Scorer:
    def __init__(self, model: Any, dtype: torch.dtype, *, router_loss: bool = False) -> None:
        """`model` is the transformers model, inside any adapter."""
        self.model, self.dtype, self.router_loss = model, dtype, router_loss
        self.paths = Paths()
        self.windows_seen: set[int | None] = set()
        self.lora_layers = plain_lora_layers(model, dtype)
        self.config = model.config.get_text_config()
        self.stock_attention = self.config._attn_implementation
        self.rule = LogitRule.of(self.config)
        self.head = model.get_output_embeddings()
        self.stock_forward, self.stock_head = model.forward, self.head.forward
        model.forward, self.head.forward = self.forward, self.head_forward

    def use(self, paths: Paths) -> None:
        # Not `set_attn_implementation`, which does nothing once FSDP has given the model a class of its own.
        self.config._attn_implementation = FLAT if paths.flat else self.stock_attention
        switch_fast_lora(self.lora_layers, self.dtype, on=paths.fast_lora)
        self.paths = paths

    @contextmanager
    def using(self, paths: Paths) -> Iterator[None]:
        before = self.paths
        self.use(paths)
        try:
            yield
        finally:
            self.use(before)

    @contextmanager
    def computing_in(self, dtype: torch.dtype) -> Iterator[None]:
        """For the stock paths: fp32 whatever the weights' type, or training's own."""
        before, self.dtype = self.dtype, dtype
        try:
            with fp32_arithmetic(self.model) if dtype == torch.float32 else nullcontext():
                yield
        finally:
            self.dtype = before

    def forward(self, *args: Any, micro_batch: MicroBatch | None = None, **kwargs: Any) -> Any:
        device = self.model.device if micro_batch is None else micro_batch.input_ids.device
        # Without the cache each weight's 16-bit copy is freed after use, and never outlives a gather.
        with torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            return self.stock_forward(*args, **kwargs) if micro_batch is None else self.score(micro_batch)

    def score(self, batch: MicroBatch) -> dict[str, torch.Tensor]:
        """The summed loss of the targets, each target's own loss, and the router's loss if asked for."""
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if self.paths.flat:
            inputs |= {"position_ids": batch.position_ids, "example_lengths": batch.lengths}
            inputs |= {"example_boundaries": batch.boundaries, "use_varlen": self.paths.varlen_attention}
            inputs |= {"spread": batch.spread, "distinct": batch.distinct}
            inputs["note_window"] = self.windows_seen.add  # not the set itself, which FSDP would copy
        else:
            inputs["attention_mask"] = batch.attention_mask
        if self.paths.chunked_loss:
            hidden = at(batch.scored, self.model.base_model(**inputs)[0].flatten(0, 1))
            loss, token_losses = self.head(hidden, batch.targets)
            return {"loss": loss, "token_losses": token_losses}
        output = self.stock_forward(**inputs, **({"output_router_logits": True} if self.router_loss else {}))
        logits = at(batch.scored, output.logits.flatten(0, 1)).float()
        token_losses = nn.functional.cross_entropy(logits, batch.targets, reduction="none")
        scores = {"loss": token_losses.sum(), "token_losses": token_losses.detach()}
        return scores | ({"router_loss": output.aux_loss} if self.router_loss else {})

    def head_forward(self, hidden: torch.Tensor, targets: torch.Tensor | None = None) -> Any:
        """Called as the head, since that is when ZeRO-3 gathers the head's weight."""
        if targets is None:
            return self.stock_head(hidden)
        bias = getattr(self.head, "bias", None)
        return ChunkedLoss.apply(
            hidden, self.head.weight, bias, targets, self.rule, self.dtype, torch.is_grad_enabled()
        )
