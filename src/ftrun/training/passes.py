"""Forward and backward over a step's micro-batches, and the forward-only passes that share them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from ftrun.engines.replicated import Engine
from ftrun.forward.batches import FILLER, MicroBatch, Tokens, collate
from ftrun.forward.scorer import Scorer
from ftrun.planning.schedule import deal, heaviest_micro_batch
from ftrun.ranks.rank import Rank

if TYPE_CHECKING:
    from ftrun.data import Examples


@dataclass(frozen=True)
class Share:
    """This rank's part of some examples. The counts are over all ranks."""

    examples: list[list[int]]
    micro_batches: list[MicroBatch]
    tokens: int
    target_tokens: int


@dataclass
class Passes:
    engine: Engine
    scorer: Scorer
    rank: Rank

    def collate(self, examples: Sequence[Tokens], *, may_share: bool = True) -> MicroBatch:
        paths, device = self.scorer.paths, self.engine.group.device
        share = may_share and paths.shared_prefixes
        return collate(examples or [FILLER], device, padded=not paths.flat, share_prefixes=share)

    def share(self, source: "Examples", chosen: np.ndarray) -> Share:
        group, budget = self.engine.group, self.engine.plan.micro_batch_tokens
        padded = not self.scorer.paths.flat
        dealt = deal(chosen, source.lengths, rank=group.rank, ranks=group.size, budget=budget, padded=padded)
        batches = [self.collate([source[index] for index in indices]) for indices in dealt]
        return Share(dealt, batches, int(source.lengths[chosen].sum()), int(source.target_counts[chosen].sum()))

    def learn(self, share: Share, *, step_follows: bool = True) -> torch.Tensor:
        """Each micro-batch's part of the loss, times the number of ranks, as every engine averages over them."""
        engine, losses = self.engine, []
        engine.wrapped.train()
        for index, (examples, batch) in enumerate(zip(share.examples, share.micro_batches, strict=True)):
            last = index == len(share.examples) - 1
            with engine.micro_batch(last=last):
                scores = engine.wrapped(micro_batch=batch)
                weight = engine.group.size / share.target_tokens if examples else 0.0
                objective = loss = scores["loss"] * weight
                if "router_loss" in scores:
                    objective = loss + scores["router_loss"] * engine.settings.router_loss * weight * len(batch.targets)
                engine.backward(objective, step_follows=last and step_follows)
            losses.append(loss.detach())
            self.rank.beat()
        return torch.stack(losses)

    def try_heaviest(self, source: "Examples") -> dict[str, list[str]]:
        """Run out of memory now if the run ever would. Returns the types seen, and leaves no gradient."""
        engine, padded = self.engine, not self.scorer.paths.flat
        budget, examples = engine.plan.micro_batch_tokens, engine.plan.global_batch_size
        heaviest = heaviest_micro_batch(source.lengths, budget, examples, padded=padded)
        # Filler first, so that the heavy one meets gradients that are already there, as it may in a step.
        batches = [self.collate([]), self.collate([source[index] for index in heaviest], may_share=False)]
        self.learn(Share([[], []], batches, 1, 1), step_follows=False)
        dtypes = engine.dtypes()
        engine.drop_gradients()
        return dtypes

    @torch.no_grad()
    def token_losses(self, examples: Sequence[Tokens]) -> torch.Tensor:
        """Every rank must call this, with the same examples."""
        self.engine.wrapped.eval()
        losses = self.engine.wrapped(micro_batch=self.collate(examples))["token_losses"]
        self.engine.release()
        return losses.float()

    @torch.no_grad()
    def mean_loss(self, source: "Examples") -> float:
        """Weighted by token, with each example counted once."""
        engine = self.engine
        engine.wrapped.eval()
        total = torch.zeros((), dtype=torch.float64, device=engine.group.device)
        for start in range(0, len(source), size := 64 * engine.group.size):
            share = self.share(source, np.arange(start, min(start + size, len(source))))
            for examples, batch in zip(share.examples, share.micro_batches, strict=True):
                loss = engine.wrapped(micro_batch=batch)["loss"]
                total += loss if examples else 0
                self.rank.beat()
        engine.release()
        return engine.group.sum(float(total))[0] / int(source.target_counts.sum())
