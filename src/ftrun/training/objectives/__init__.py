"""What is minimised. An objective knows nothing of engines, ranks or micro-batching."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch

from ftrun.data import Examples
from ftrun.forward.batches import MicroBatch, Tokens
from ftrun.training.objectives.sft import Sft


class Objective(Protocol):
    def sequences(self, source: Examples, index: int) -> Sequence[Tokens]:
        """An example's sequences, which always share a micro-batch."""

    def summed_loss(self, token_losses: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        """From each target token's negative log-probability, differentiable and in the order of the sequences."""

    def divisor(self, source: Examples, examples: np.ndarray) -> int:
        """What the loss of a step with these examples, summed over all ranks, is divided by."""


OBJECTIVES: dict[str, Objective] = {"sft": Sft()}
