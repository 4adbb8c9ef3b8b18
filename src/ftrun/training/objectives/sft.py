"""Supervised fine-tuning: the mean loss of a step's target tokens."""

import numpy as np
import torch

from ftrun.data import Examples
from ftrun.forward.batches import MicroBatch, Tokens


class Sft:
    def sequences(self, source: Examples, index: int) -> list[Tokens]:
        return [source[index]]

    def summed_loss(self, token_losses: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        return token_losses.sum()

    def divisor(self, source: Examples, examples: np.ndarray) -> int:
        return int(source.target_counts[examples].sum())
