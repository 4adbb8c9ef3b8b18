"""Examples as the tensors of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from ftrun.data.schemas import IGNORED

Tokens = tuple[np.ndarray, np.ndarray]  # input_ids, and labels not yet shifted
# What a rank with nothing to do runs, so that its collectives pair up with the others'.
FILLER: Tokens = (np.zeros(2, dtype=np.int64), np.zeros(2, dtype=np.int64))

# Sharing costs attention a copy of its inputs and output, so it must spare this part of the tokens.
WORTH_SHARING = 0.05


@dataclass
class MicroBatch:
    """Flat, with one row and positions that restart; or padded, with a row an example and a mask."""

    input_ids: torch.Tensor
    position_ids: torch.Tensor | None
    attention_mask: torch.Tensor | None
    boundaries: torch.Tensor  # where each example starts in a flat row, and where the last ends
    scored: torch.Tensor  # indices, counted through all rows, of the tokens whose next token is a target
    targets: torch.Tensor
    lengths: list[int]
    # With shared prefixes the row holds each prefix once, and attention sees the examples expanded to full length.
    expand_index: torch.Tensor | None = None  # each expanded token's index in the row
    unique_index: torch.Tensor | None = None  # each row token's index among the expanded ones


def collate(
    examples: Sequence[Tokens], device: torch.device, *, padded: bool, share_prefixes: bool = False
) -> MicroBatch:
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
    targets, rows, sharing = next_tokens[scored], len(lengths) if padded else 1, {}
    if share_prefixes and not padded:
        unique_index, expand_index = np.unique(first_copies(examples, starts), return_inverse=True)
        if len(unique_index) <= (1 - WORTH_SHARING) * len(expand_index):
            input_ids, positions, scored = input_ids[unique_index], positions[unique_index], expand_index[scored]
            sharing = {"expand_index": on_device(expand_index), "unique_index": on_device(unique_index)}
    return MicroBatch(
        input_ids=on_device(input_ids.reshape(rows, -1)),
        position_ids=None if padded else on_device(positions.reshape(rows, -1)),
        attention_mask=on_device(real.reshape(rows, -1)) if padded else None,
        boundaries=on_device(starts.astype(np.int32)),
        scored=on_device(scored),
        targets=on_device(targets),
        lengths=lengths,
        **sharing,
    )


def first_copies(examples: Sequence[Tokens], starts: np.ndarray) -> np.ndarray:
    """Maps each token to its first copy among examples that share a prefix."""
    copies = np.arange(starts[-1])
    # Sorted, an example shares more with the one before it than with any earlier one.
    order = sorted(range(len(examples)), key=lambda index: examples[index][0].astype(np.int64).tobytes())
    for before, index in pairwise(order):
        theirs, own = examples[before][0], examples[index][0]
        shared = int(np.append(theirs[: len(own)] == own[: len(theirs)], False).argmin())
        copies[starts[index] : starts[index] + shared] = copies[starts[before] : starts[before] + shared]
    return copies
