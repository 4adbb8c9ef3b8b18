"""Examples as the tensors of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

IGNORED = -100
Tokens = tuple[np.ndarray, np.ndarray]  # input_ids, and labels not yet shifted
# What a rank with nothing to do runs, so that its collectives pair up with the others'.
FILLER: Tokens = (np.zeros(2, dtype=np.int64), np.zeros(2, dtype=np.int64))


@dataclass
class MicroBatch:
    """Flat, with one row and positions that restart; or padded, with a row an example and a mask."""

    input_ids: torch.Tensor
    position_ids: torch.Tensor | None
    attention_mask: torch.Tensor | None
    boundaries: torch.Tensor  # where each example starts in a flat row, and where the last ends
    scored: torch.Tensor  # the places, counted through all rows, whose next token is a target
    targets: torch.Tensor
    lengths: list[int]


def collate(examples: Sequence[Tokens], device: torch.device, *, padded: bool) -> MicroBatch:
    def on_device(array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

    lengths = [len(input_ids) for input_ids, _ in examples]
    widths = [max(lengths)] * len(lengths) if padded else lengths
    starts = np.cumsum([0, *widths])
    input_ids, positions, real = np.zeros((3, starts[-1]), dtype=np.int64)
    next_tokens = np.full(starts[-1], IGNORED, dtype=np.int64)
    for (tokens, labels), start, length in zip(examples, starts, lengths, strict=False):
        input_ids[start : start + length] = tokens
        positions[start : start + length] = np.arange(length)
        real[start : start + length] = 1
        next_tokens[start : start + length - 1] = labels[1:]
    scored = np.flatnonzero(next_tokens != IGNORED)
    rows = len(lengths) if padded else 1
    return MicroBatch(
        input_ids=on_device(input_ids.reshape(rows, -1)),
        position_ids=None if padded else on_device(positions.reshape(rows, -1)),
        attention_mask=on_device(real.reshape(rows, -1)) if padded else None,
        boundaries=on_device(starts.astype(np.int32)),
        scored=on_device(scored),
        targets=on_device(next_tokens[scored]),
        lengths=lengths,
    )
