"""Loads the export as a user would, and compares its losses with the trained model's, like with like.

Both sides compute in fp32. In 16 bits a small update is mostly rounded away, and a missing one would not show.
"""

import math
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import parametrize

from ftrun import console
from ftrun.errors import FtrunError
from ftrun.export.loading import load_base, with_adapter
from ftrun.export.shards import Changes
from ftrun.export.stored import StoredModel
from ftrun.export.trained import ReferenceLosses, TrainedModel
from ftrun.model.rounding import HALF, NOISE_MARGIN, distance, fp32_arithmetic, stock_losses

# What fp32's own rounding explains: this share of the loss, or of 1 if the loss is smaller.
FP32_TOLERANCE = 1e-3
# With the same weights in fp32 on both sides, only a layer that insists on 16 bits still rounds.
SAME_WEIGHTS_MARGIN = 1.5


def check_loss(
    trained: TrainedModel, base: StoredModel, folder: Path, adapter: Path | None, changes: Changes | None
) -> dict[str, Any]:
    """`folder` is the export. It holds `changes` to the base, if any, and `adapter` is the trained one, if any."""
    reference, settings = trained.reference, trained.settings
    if reference is None or not trained.room_to_reload:
        reason = "there is no probe batch" if reference is None else "there is no room to load it again"
        console.say(f"The export's loss is not compared with the trained model's: {reason}.")
        return {
            "trained_loss": reference and float(reference.losses.mean()),
            "exported_loss": None,
            "verdict": "skipped",
        }

    def load(weights: Path, on_top: Path | None, dtype: torch.dtype) -> Any:
        device = "auto" if torch.cuda.is_available() else "cpu"
        model = load_base(weights, settings, served=True, device_map=device, dtype=dtype)
        return with_adapter(model, on_top, trained.vocab_rows or base.vocab_rows) if on_top else model

    merged = settings.uses_adapter and settings.save_mode == "merged"
    # A merge loads in its stored type: casting it to training's would round the update, which training did not.
    dtype = base.dtype if merged and reference.weights_dtype in HALF else reference.weights_dtype
    alike = dtype == reference.weights_dtype and reference.arithmetic == torch.float32
    trained_loss = float(reference.losses.mean())
    tolerance = FP32_TOLERANCE * max(1.0, trained_loss) + reference.noise * (
        SAME_WEIGHTS_MARGIN if alike else NOISE_MARGIN
    )

    model = load(folder if changes else base.folder, None if merged else adapter, dtype)
    losses = exported_losses(model, reference)
    exported_loss, apart = float(losses.mean()), distance(losses, reference.losses)
    result = {"trained_loss": trained_loss, "exported_loss": exported_loss, "tolerance": tolerance}
    both = f"{trained_loss:.4f} as trained and {exported_loss:.4f} as exported"
    equal = apart <= tolerance
    if math.isfinite(apart) and settings.quantized:
        if not equal:
            console.say(f"The probe loss is {both}: training saw the base in 4 bits, and the export is not quantised.")
        return result | {"verdict": "equal" if equal else "quantized"}

    # Storing weights in 16 bits loses part of a small update, which can look like a fault or make up for one.
    if reference.losses_as_stored is not None:
        apart = distance(losses, reference.losses_as_stored)
    elif merged and changes and base.dtype in HALF and math.isfinite(apart):
        if can_undo_rounding(model, changes, reference):
            undo_rounding(model, changes)
            apart = distance(exported_losses(model, reference), reference.losses)
        elif not equal:
            del model
            console.say("The merge's rounding cannot be undone here, so the adapter is checked on the base instead.")
            apart = distance(
                exported_losses(load(base.folder, adapter, reference.weights_dtype), reference), reference.losses
            )
    if not apart <= tolerance:
        how = f"A token's loss differs by {apart:.2g}, and rounding explains {tolerance:.2g}"
        raise FtrunError(
            f"the export is not the model that was trained: the probe loss is {both}.\n"
            f"{how if math.isfinite(apart) else 'Its weights are not the ones that were meant to be written'}."
        )
    if equal:
        return result | {"verdict": "equal"}
    kind = str(base.dtype).removeprefix("torch.")
    advice = " The adapter in adapter/ keeps all of it." if settings.uses_adapter else ""
    console.warn(f"the probe loss is {both}: rounding to the base's {kind} lost some of the update.{advice}")
    return result | {"verdict": "rounded"}


def exported_losses(model: Any, reference: ReferenceLosses) -> torch.Tensor:
    in_fp32 = reference.arithmetic == torch.float32
    with fp32_arithmetic(model) if in_fp32 else torch.autocast(model.device.type, reference.arithmetic):
        return stock_losses(model, reference.input_ids.to(model.device), reference.labels)


def can_undo_rounding(model: Any, changes: Changes, reference: ReferenceLosses) -> bool:
    """PEFT's own merge has rounded already, and weights that were offloaded cannot be parametrized."""
    offloaded = any(parameter.is_meta for parameter in model.parameters())
    return changes.method == "streamed" and reference.arithmetic == torch.float32 and not offloaded


def undo_rounding(model: Any, changes: Changes) -> None:
    """Each merged weight is made again in fp32 while it is in use, so the model takes no more memory."""
    names = {parameter: name for name, parameter in model.named_parameters() if name in changes.names}
    for module in list(model.modules()):
        for own_name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in names:
                unrounded = Unrounded(changes, names[parameter])
                parametrize.register_parametrization(module, own_name, unrounded, unsafe=True)


class Unrounded(torch.nn.Module):
    def __init__(self, changes: Changes, name: str) -> None:
        super().__init__()
        self.changes, self.name = changes, name

    def forward(self, stored: torch.Tensor) -> torch.Tensor:
        """NaN if the stored weight differs from the exact one by more than rounding."""
        exact = self.changes.value(self.name, torch.float32).to(stored.device)
        return exact if torch.allclose(stored.float(), exact, rtol=2**-7, atol=1e-7) else exact * math.nan
