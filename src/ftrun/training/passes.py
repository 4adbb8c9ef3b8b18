"""Forward and backward over a step's micro-batches, and the passes that need no gradient."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch

from ftrun.data import Examples
from ftrun.engines.engine import Engine
from ftrun.forward.batches import MicroBatch, Tokens, unshared
from ftrun.forward.scorer import Scorer
from ftrun.planning.schedule import deal, heaviest_micro_batch
from ftrun.ranks.rank import Rank
from ftrun.training.objectives import Objective


@dataclass(frozen=True)
class LocalStep:
    """This rank's part of a step."""

    examples: list[list[int]]  # by micro-batch; one with none is filler, and has no weight
    micro_batches: list[MicroBatch]
    divisor: int  # of the whole step's summed loss


@dataclass
class Passes:
    engine: Engine
    scorer: Scorer
    objective: Objective
    rank: Rank
    offloading: AbstractContextManager[object] = field(default_factory=nullcontext)  # of saved activations

    @property
    def in_training_mode(self) -> bool:
        return self.engine.wrapped.training and self.scorer.model.training

    def sequences(self, source: Examples, examples: list[int]) -> list[Tokens]:
        return [sequence for index in examples for sequence in self.objective.sequences(source, index)]

    def deal(self, source: Examples, examples: np.ndarray, rank: int) -> list[list[int]]:
        ranks, budget, padded = self.engine.mesh.data_parallel.size, self.scorer.budget, not self.scorer.flat
        return deal(examples, source.lengths, rank=rank, ranks=ranks, budget=budget, padded=padded)

    def local_step(self, source: Examples, examples: np.ndarray, step: int = 0) -> LocalStep:
        dealt = self.deal(source, examples, self.engine.mesh.data_parallel.rank)
        batches = [self.scorer.collate(self.sequences(source, own), step) for own in dealt]
        return LocalStep(dealt, batches, self.objective.divisor(source, examples))

    def forward_backward(self, local_step: LocalStep, *, step_follows: bool = True) -> torch.Tensor:
        """Accumulates gradients, and returns each micro-batch's part of the step's loss."""
        engine, ranks, losses = self.engine, self.engine.mesh.data_parallel.size, []
        if not self.in_training_mode:  # a walk through every module, which a small model's step would notice
            engine.wrapped.train()
        with self.offloading:
            for index, (examples, batch) in enumerate(zip(local_step.examples, local_step.micro_batches, strict=True)):
                last = index == len(local_step.examples) - 1
                # Every engine averages gradients over the ranks, where the step needs their sum.
                weight = ranks / local_step.divisor if examples else 0.0
                with engine.micro_batch(last=last):
                    scores = engine.wrapped(micro_batch=batch)
                    loss = self.objective.summed_loss(scores["token_losses"], batch)
                    balancing = scores.get("router_loss", 0) * engine.settings.router_loss * len(batch.targets)
                    engine.backward((loss + balancing) * weight, step_follows=last and step_follows)
                losses.append(loss.detach() * (weight / ranks))
                self.rank.beat()
        return torch.stack(losses)

    def try_heaviest(self, source: Examples) -> dict[str, list[str]]:
        """Run out of memory now if the run ever would. Returns the types seen, and leaves no gradient."""
        most, padded = self.engine.plan.global_batch_size, not self.scorer.flat
        heaviest = heaviest_micro_batch(source.lengths, self.scorer.budget, most, padded=padded)
        # Filler first, so that the heavy one meets gradients that are already there, as it may in a step.
        batches = [self.scorer.collate([]), self.scorer.collate(unshared(self.sequences(source, heaviest)))]
        self.forward_backward(LocalStep([[], []], batches, 1), step_follows=False)
        dtypes = self.engine.dtypes()
        self.engine.drop_gradients()
        return dtypes

    @torch.no_grad()
    def forward_only(self, local_step: LocalStep) -> float:
        """This rank's summed loss, not divided."""
        self.engine.wrapped.eval()
        total = torch.zeros((), dtype=torch.float64, device=self.scorer.device)
        for examples, batch in zip(local_step.examples, local_step.micro_batches, strict=True):
            loss = self.objective.summed_loss(self.engine.wrapped(micro_batch=batch)["token_losses"], batch)
            total += loss if examples else 0
            self.rank.beat()
        self.engine.release()
        return float(total)

    @torch.no_grad()
    def token_losses(self, sequences: Sequence[Tokens]) -> torch.Tensor:
        """Every rank must call this, with the same sequences."""
        self.engine.wrapped.eval()
        losses = self.engine.wrapped(micro_batch=self.scorer.collate(sequences))["token_losses"]
        self.engine.release()
        return losses.float()
