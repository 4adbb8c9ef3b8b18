"""Gives a model one more way to be called, `model(micro_batch=...)`, by whichever fast paths are on.

It goes through the model's own `forward`, so that DDP, FSDP and DeepSpeed see an ordinary call.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from torch import nn

from ftrun.forward.attention import gather_rows
from ftrun.forward.batches import FILLER, MicroBatch, Tokens, collate
from ftrun.forward.loss import ChunkedLoss, LogitRule
from ftrun.model.rounding import fp32_arithmetic


def must_end_run(problem: Exception) -> bool:
    """A model that objects to a call does so on every rank. These strike one, so the ranks could not go on in step."""
    of_device = isinstance(problem, torch.OutOfMemoryError | torch.AcceleratorError | torch.distributed.DistError)
    return of_device or "CUDA error" in str(problem)


class FastPath(ABC):
    """A quicker way to the same losses. It is used only where the probe finds that it agrees with the stock one."""

    name: ClassVar[str]  # as in run.json
    instead: ClassVar[str]  # what runs without it, to tell the user
    needs: ClassVar[str | None] = None  # the name of a path that it builds on

    def is_relevant(self, scorer: "Scorer") -> bool:
        """False where its absence is not worth a word."""
        return True

    def why_not(self, scorer: "Scorer") -> str | None:
        """Asked before the path is tried, and again with it switched on, once it has run."""
        return None

    @abstractmethod
    def switch(self, scorer: "Scorer", *, on: bool) -> None: ...


class Scorer:
    def __init__(
        self,
        model: Any,
        device: torch.device,
        dtype: torch.dtype,
        *,
        longest_example: int,
        budget: int,
        router_loss: bool = False,
    ) -> None:
        """`model` is the transformers model, inside any adapter. `budget` is a micro-batch's, in tokens."""
        self.model, self.device, self.dtype, self.router_loss = model, device, dtype, router_loss
        self.longest_example, self.budget = longest_example, budget
        # With no fast path, the model's stock forward scores padded micro-batches.
        self.paths: Sequence[FastPath] = ()
        self.flat = self.varlen = self.chunked = self.share_prefixes = False
        self.windows_seen: set[int | None] = set()
        self.config = model.config.get_text_config()
        self.stock_attention = self.config._attn_implementation
        self.rule = LogitRule.of(self.config)
        self.head = model.get_output_embeddings()
        self.stock_forward, self.stock_head = model.forward, self.head.forward
        model.forward, self.head.forward = self.forward, self.head_forward

    def use(self, paths: Sequence[FastPath]) -> None:
        for path in reversed(self.paths):
            path.switch(self, on=False)
        for path in paths:
            path.switch(self, on=True)
        self.paths = paths

    @contextmanager
    def using(self, paths: Sequence[FastPath]) -> Iterator[None]:
        before = self.paths
        self.use(paths)
        try:
            yield
        finally:
            self.use(before)

    def collate(self, sequences: Sequence[Tokens], *, may_share: bool = True) -> MicroBatch:
        share = may_share and self.share_prefixes
        return collate(sequences or [FILLER], self.device, padded=not self.flat, share_prefixes=share)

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
        # Without the cache each weight's 16-bit copy is freed after use, and never outlives a gather.
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            return self.stock_forward(*args, **kwargs) if micro_batch is None else self.score(micro_batch)

    def score(self, batch: MicroBatch) -> dict[str, torch.Tensor]:
        """Each target token's loss, and the router's loss if asked for."""
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if self.flat:
            inputs |= {"position_ids": batch.position_ids, "example_lengths": batch.lengths}
            inputs |= {"example_boundaries": batch.boundaries, "use_varlen": self.varlen}
            inputs |= {"expand_index": batch.expand_index, "unique_index": batch.unique_index}
            inputs["note_window"] = self.windows_seen.add  # not the set itself, which FSDP would copy
        else:
            inputs["attention_mask"] = batch.attention_mask
        if self.chunked:
            hidden = gather_rows(batch.scored, self.model.base_model(**inputs)[0].flatten(0, 1))
            return {"token_losses": self.head(hidden, batch.targets)}
        output = self.stock_forward(**inputs, **({"output_router_logits": True} if self.router_loss else {}))
        logits = gather_rows(batch.scored, output.logits.flatten(0, 1)).float()
        scores = {"token_losses": nn.functional.cross_entropy(logits, batch.targets, reduction="none")}
        return scores | ({"router_loss": output.aux_loss} if self.router_loss else {})

    def head_forward(self, hidden: torch.Tensor, targets: torch.Tensor | None = None) -> Any:
        """Called as the head, since that is when ZeRO-3 gathers the head's weight."""
        if targets is None:
            return self.stock_head(hidden)
        bias = getattr(self.head, "bias", None)
        return ChunkedLoss.apply(
            hidden, self.head.weight, bias, targets, self.rule, self.dtype, torch.is_grad_enabled()
        )
