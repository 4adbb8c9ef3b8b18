"""Loads the export as a user would, and compares its losses with the trained model's, like with like.

Both sides compute in fp32. In 16 bits a small update is mostly rounded away, and a missing one would not show.
Where training saw the base quantised, the export is quantised alike for the comparison.
"""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypedDict

import torch
from torch.nn.utils import parametrize

from ftrun import console
from ftrun.errors import FtrunError
from ftrun.export.loading import load_base, with_adapter
from ftrun.export.merge import edited, merged, quantized_names
from ftrun.export.shards import Changes
from ftrun.export.stored import StoredModel
from ftrun.export.trained import ReferenceLosses, TrainedModel
from ftrun.model.layers import is_fused_experts, stacks_of
from ftrun.model.rounding import HALF, NOISE_MARGIN, distance, fp32_arithmetic, stock_losses

# What fp32's own rounding explains: this share of the loss, or of 1 if the loss is smaller.
FP32_TOLERANCE = 1e-3
# With the same weights in fp32 on both sides, only a layer that insists on 16 bits still rounds.
SAME_WEIGHTS_MARGIN = 1.5


class ProbeReport(TypedDict, total=False):
    trained_loss: float | None
    exported_loss: float | None
    tolerance: float
    difference: float  # between a token's losses on average, once rounding is allowed for
    verdict: Literal["equal", "rounded", "quantized", "skipped"]


def check_loss(
    trained: TrainedModel, base: StoredModel, folder: Path, adapter: Path | None, changes: Changes | None
) -> ProbeReport:
    """`folder` is the export. It holds `changes` to the base, if any, and `adapter` is the trained one, if any."""
    reference, settings = trained.reference, trained.settings
    if reference is None or not trained.room_to_reload:
        reason = "there is no probe batch" if reference is None else "there is no room to load it again"
        console.say(f"The export's loss is not compared with the trained model's: {reason}.")
        return {
            "trained_loss": float(reference.losses.mean()) if reference else None,
            "exported_loss": None,
            "verdict": "skipped",
        }

    def load(weights: Path, on_top: Path | None, dtype: torch.dtype) -> Any:
        device = "auto" if torch.cuda.is_available() else "cpu"
        model = load_base(weights, settings, served=True, for_adapter=on_top, device_map=device, dtype=dtype)
        on_experts = on_top and (trained.adapter_config or {}).get("target_parameters")
        if (quantized or on_top) and is_offloaded(model):  # PEFT would load nothing into offloaded layers
            del model
            model = load_base(weights, settings, served=True, for_adapter=on_top, device_map="cpu", dtype=dtype)
        if on_top:
            model = with_adapter(model, on_top, trained.vocab_rows or base.vocab_rows)
        if on_experts:  # PEFT adds the update to the stack in the stack's type, which would round it away
            for stack, caller in stacks_and_callers(model).items():
                replace_during_calls(caller, stack, torch.Tensor.float)
        return model

    def apart_on_the_base(model: Any) -> float:
        """For a model with its adapter unmerged."""
        if quantized:
            as_trained = edited(base, {}, base.vocab_rows, trained.settings_as_run())
            undo_rounding(model.get_base_model(), edited(base, {}, base.vocab_rows), as_trained)
        return distance(exported_losses(model, reference), reference.losses)

    quantized = settings.quantized or settings.fp8
    is_merged = settings.uses_adapter and settings.save_mode == "merged"
    # A merge loads in its stored type: casting it to training's would round the update, which training did not.
    dtype = base.dtype if is_merged and reference.weights_dtype in HALF else reference.weights_dtype
    # PEFT loads modules that were trained whole in the base's type, and sharding rounds those and DoRA's magnitudes.
    rounds_adapter = any(map((trained.adapter_config or {}).get, ("modules_to_save", "use_dora")))
    alike = dtype == reference.weights_dtype and reference.arithmetic == torch.float32 and not rounds_adapter
    trained_loss = float(reference.losses.mean())
    tolerance = FP32_TOLERANCE * max(1.0, trained_loss) + reference.noise * (
        SAME_WEIGHTS_MARGIN if alike else NOISE_MARGIN
    )

    model = load(folder if changes else base.folder, None if is_merged else adapter, dtype)
    losses = exported_losses(model, reference)
    exported_loss, apart = float(losses.mean()), distance(losses, reference.losses)
    result: ProbeReport = {"trained_loss": trained_loss, "exported_loss": exported_loss, "tolerance": tolerance}
    both = f"{trained_loss:.4f} as trained and {exported_loss:.4f} as exported"
    equal = apart <= tolerance
    if not equal and f"{trained_loss:.4f}" == f"{exported_loss:.4f}":
        both += f", though a token's differs by {apart:.2g} on average"

    # Storing weights in 16 bits loses part of a small update, which can look like a fault or make up for one.
    if reference.losses_as_stored is not None:
        apart = distance(losses, reference.losses_as_stored)
    elif is_merged and adapter and changes and (quantized or base.dtype in HALF) and math.isfinite(apart):
        if can_undo_rounding(model, changes, reference):
            as_trained = changes
            if quantized:
                as_run = trained.settings_as_run(merge_base="dequantized")
                as_trained = merged(base, adapter, as_run, trained.vocab_rows)
            undo_rounding(model, changes, as_trained)
            apart = distance(exported_losses(model, reference), reference.losses)
        elif not equal:
            del model
            console.say("The merge's rounding cannot be undone here, so the adapter is checked on the base instead.")
            apart = apart_on_the_base(load(base.folder, adapter, reference.weights_dtype))
    elif quantized and math.isfinite(apart):
        apart = apart_on_the_base(model)
    if not apart <= tolerance:
        how = f"A token's loss differs by {apart:.2g}, and rounding explains {tolerance:.2g}"
        raise FtrunError(
            f"the export is not the model that was trained: the probe loss is {both}.\n"
            f"{how if math.isfinite(apart) else 'Its weights are not the ones that were meant to be written'}."
        )
    result["difference"] = apart
    if equal:
        return result | {"verdict": "equal"}
    as_stored = settings.quantized and all(map(base.reader_in_4_bits, quantized_names(base, settings)))
    if quantized and settings.merge_base == "original" and not as_stored:
        bits = 8 if settings.fp8 else 4
        console.say(f"The probe loss is {both}: training saw the base in {bits} bits, and the export is not quantised.")
        return result | {"verdict": "quantized"}
    kind = str(base.dtype).removeprefix("torch.")
    advice = " The adapter in adapter/ keeps all of it." if settings.uses_adapter else ""
    console.warn(f"the probe loss is {both}: rounding to the base's {kind} lost some of the update.{advice}")
    return result | {"verdict": "rounded"}


def exported_losses(model: Any, reference: ReferenceLosses) -> torch.Tensor:
    in_fp32 = reference.arithmetic == torch.float32
    with fp32_arithmetic(model) if in_fp32 else torch.autocast(model.device.type, reference.arithmetic):
        return stock_losses(model, reference.input_ids.to(model.device), reference.labels)


def is_offloaded(model: Any) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


def can_undo_rounding(model: Any, changes: Changes, reference: ReferenceLosses) -> bool:
    """PEFT's own merge has rounded already, and weights that were offloaded cannot be parametrized."""
    return changes.method == "streamed" and reference.arithmetic == torch.float32 and not is_offloaded(model)


def undo_rounding(model: Any, written: Changes, as_trained: Changes) -> None:
    """Each weight that training saw otherwise is made in fp32 while it is in use, which takes no more memory."""
    names = {p: re.sub(r"\.(base_layer|original_module)\b", "", name) for name, p in model.named_parameters()}
    callers = stacks_and_callers(model)
    for module in list(model.modules()):
        for own_name, parameter in list(module.named_parameters(recurse=False)):
            if names[parameter] in as_trained.names:
                unrounded = Unrounded(written, as_trained, names[parameter])
                if parameter in callers:  # a parametrization would run for each expert, and PEFT has its own
                    replace_during_calls(callers[parameter], parameter, unrounded)
                else:
                    parametrize.register_parametrization(module, own_name, unrounded, unsafe=True)


def stacks_and_callers(model: Any) -> dict[torch.Tensor, torch.nn.Module]:
    """Each stack of experts, and the module that a layer calls for it: the experts, or their outermost adapter."""
    callers: dict[torch.Tensor, torch.nn.Module] = {}
    for module in model.modules():
        experts = module.get_base_layer() if hasattr(module, "base_layer") else module
        for stack in stacks_of(experts).values() if is_fused_experts(experts) else ():
            callers.setdefault(stack, module)
    return callers


def replace_during_calls(
    module: torch.nn.Module, weight: torch.Tensor, make: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    stored = weight.data
    module.register_forward_pre_hook(lambda *_: setattr(weight, "data", make(stored)))
    module.register_forward_hook(lambda *_: setattr(weight, "data", stored))


class Unrounded(torch.nn.Module):
    def __init__(self, written: Changes, as_trained: Changes, name: str) -> None:
        super().__init__()
        self.written, self.as_trained, self.name = written, as_trained, name

    def forward(self, stored: torch.Tensor) -> torch.Tensor:
        """NaN if the stored weight differs by more than rounding from the one that was to be written."""
        exact = self.written.value(self.name, torch.float32)
        if not torch.allclose(stored.cpu().float(), exact, rtol=2**-7, atol=1e-7):
            return stored.float() * math.nan
        if self.as_trained is self.written:
            return exact.to(stored.device)
        return self.as_trained.value(self.name, torch.float32).to(stored.device)
