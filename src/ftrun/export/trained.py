"""What training hands to the export."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ftrun.data.trained_format import TrainedFormat
from ftrun.settings import Settings


@dataclass(frozen=True)
class Probe:
    """A few examples, and the trained model's mean loss on their target tokens. Labels are not shifted."""

    input_ids: list[list[int]]
    labels: list[list[int]]
    loss: float
    precision: str
    # For weights that were cast to 16 bits before they were gathered: the loss that training itself then gave.
    loss_as_stored: float | None = None


@dataclass(frozen=True, kw_only=True)
class TrainedModel:
    settings: Settings
    # On the CPU, and possibly read on access. By `named_parameters()`, or as in adapter_model.safetensors.
    weights: Mapping[str, torch.Tensor]
    adapter_config: dict[str, Any] | None = None
    vocab_rows: int | None = None  # Rows of the embedding, if training grew it.
    tokenizer: Any
    format: TrainedFormat
    probe: Probe | None = None
    room_to_reload: bool = True
    run_id: str
    step: int
    history: list[dict[str, Any]] = field(default_factory=list)
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
