"""What must hold of an export before it moves into place. Everything here reads the files back."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ftrun import console
from ftrun.base_model import init_adapter_folder, model_folder
from ftrun.data.schemas import IGNORED
from ftrun.errors import FtrunError
from ftrun.export.architecture import skeleton_of
from ftrun.export.loading import load_model
from ftrun.export.merge import read_adapter
from ftrun.export.shards import Changes, is_finite
from ftrun.export.stored import StoredModel
from ftrun.export.trained import Probe, TrainedModel

# How far two computations of one loss may differ: this share of it, or of 1 if it is smaller.
LOSS_TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 2e-2}


def check_weights(exported: StoredModel, base: StoredModel, changes: Changes, trained: TrainedModel) -> int:
    if not exported.quantization:
        check_shapes(exported)
        check_finite(exported)
    if trained.settings.save_mode == "merged" and must_have_learned(trained):
        check_changed(exported, base, changes)
    return len(exported.tensors)


def check_shapes(model: StoredModel) -> None:
    """The files hold each parameter that their own config calls for."""
    for name, shape in model.shapes.items():
        if (stored := model.stored_shape(name)) is None:
            raise FtrunError(f"the exported model lacks {name}.")
        if stored != shape:
            raise FtrunError(f"the exported {name} has shape {stored}, but its config calls for {shape}.")


def check_finite(model: StoredModel) -> None:
    names = [stored for group in model.groups for stored in group.patterns]
    with console.progress("checking", sum(model.tensors[name].bytes for name in names), unit="bytes") as advance:
        for name in names:
            if not is_finite(model.tensors.read(name)):
                raise FtrunError(f"the exported {name} holds NaN or infinity.")
            advance(model.tensors[name].bytes)


def check_adapter(folder: Path, trained: TrainedModel) -> int:
    """PEFT builds the adapter that the config describes, without weights; the file must hold just that."""
    from peft import PeftConfig, get_peft_model, get_peft_model_state_dict

    _, weights = read_adapter(folder)
    skeleton = skeleton_of(model_folder(trained.settings), trained.settings)
    if trained.vocab_rows:
        skeleton.resize_token_embeddings(trained.vocab_rows, mean_resizing=False)
    config = PeftConfig.from_pretrained(folder)
    config.init_lora_weights, config.base_model_name_or_path = True, None
    outline = get_peft_model(skeleton, config, low_cpu_mem_usage=True)
    for name, expected in get_peft_model_state_dict(outline, save_embedding_layers=False).items():
        if name not in weights:
            raise FtrunError(f"the exported adapter lacks {name}.")
        if weights[name].shape != expected.shape:
            raise FtrunError(
                f"the adapter's {name} has shape {tuple(weights[name].shape)}, not {tuple(expected.shape)}."
            )
    if broken := [name for name, tensor in weights.items() if not is_finite(tensor)]:
        raise FtrunError(f"the adapter's {broken[0]} holds NaN or infinity, so nothing was exported.")
    if must_have_learned(trained) and not _adapter_has_moved(weights, trained):
        raise FtrunError("training changed nothing: the adapter is as it started.")
    return len(weights)


def _adapter_has_moved(weights: Mapping[str, torch.Tensor], trained: TrainedModel) -> bool:
    if folder := init_adapter_folder(trained.settings):
        _, start = read_adapter(folder)
        return any(name not in start or not start[name].to(now.dtype).equal(now) for name, now in weights.items())
    # One factor of a new adapter starts at zero.
    return any(tensor.any() for name, tensor in weights.items() if name.endswith(("lora_B.weight", "embedding_A")))


def must_have_learned(trained: TrainedModel) -> bool:
    if rates := [line["learning_rate"] for line in trained.history if line["step"] <= trained.step]:
        return any(rates)
    return trained.step > 1 and trained.settings.peak_learning_rate > 0  # a warm-up's first rate is zero


def check_changed(exported: StoredModel, base: StoredModel, changes: Changes) -> None:
    for name in changes.names:
        if base.quantization or base.stored_as(name) is None:
            return
        before, after = base.read(name), exported.read(name)
        if not (before.equal(after[: len(before)]) if before.ndim else before.equal(after)):
            return
    raise FtrunError(f"training changed nothing: as {exported.dtype}, every weight equals the base's.")


def check_loss(
    trained: TrainedModel, folder: Path, adapter: Path | None, changes: Changes | None, stored: torch.dtype
) -> dict[str, Any]:
    """Load the export as a user would, and compare its loss with the trained model's."""
    probe, settings = trained.probe, trained.settings
    if probe is None or not trained.room_to_reload:
        reason = "there is no probe batch" if probe is None else "there is no room to load it again"
        console.say(f"The export's loss is not compared with the trained model's: {reason}.")
        return {"trained_loss": probe and probe.loss, "exported_loss": None, "verdict": "skipped"}
    on_gpu = torch.cuda.is_available()
    dtype = stored if on_gpu else torch.float32  # most CPUs emulate 16-bit arithmetic, very slowly
    model = load_model(folder, adapter, settings, device="auto" if on_gpu else "cpu", dtype=dtype)
    loss = probe_loss(model, probe)
    result = {"trained_loss": probe.loss, "exported_loss": loss}
    both = f"{probe.loss:.4f} as trained and {loss:.4f} as exported"
    share = LOSS_TOLERANCE.get(probe.precision if dtype == torch.float32 else "bf16", LOSS_TOLERANCE["bf16"])
    tolerance = share * max(1.0, abs(probe.loss))
    if abs(loss - probe.loss) <= tolerance:
        return result | {"verdict": "equal"}
    if math.isfinite(loss) and settings.quantized:
        console.say(f"The probe loss is {both}: training saw the base in 4 bits, and the export is not quantised.")
        return result | {"verdict": "quantized"}
    if probe.loss_as_stored is not None:
        only_rounding = abs(loss - probe.loss_as_stored) <= tolerance
    else:
        undone = _loss_before_rounding(model, changes, probe) if changes and stored.itemsize < 4 else math.nan
        only_rounding = abs(undone - probe.loss) <= tolerance
    if only_rounding:
        kind = str(stored).removeprefix("torch.")
        advice = " The adapter in adapter/ keeps all of it." if settings.uses_adapter else ""
        console.warn(f"the probe loss is {both}: rounding to the base's {kind} lost some of the update.{advice}")
        return result | {"verdict": "rounded"}
    raise FtrunError(f"the export is not the model that was trained: the probe loss is {both}.")


@torch.no_grad()
def probe_loss(model: Any, probe: Probe) -> float:
    total, count = 0.0, 0
    for ids, labels in zip(probe.input_ids, probe.labels, strict=True):
        logits = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits[0, :-1]
        targets = torch.tensor(labels[1:], device=logits.device)
        total += torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum").item()
        count += int((targets != IGNORED).sum())
    return total / max(count, 1)


@torch.no_grad()
def _loss_before_rounding(model: Any, changes: Changes, probe: Probe) -> float:
    """Small updates vanish in 16 bits. Undo just that rounding; NaN if the weights differ by more."""
    for name, parameter in model.named_parameters():
        if name in changes.names and not parameter.is_meta:
            exact = changes.value(name, torch.float32).to(parameter.device)
            if not torch.allclose(parameter.float(), exact, rtol=2**-7, atol=1e-7):
                return math.nan
            parameter.copy_(exact)
    return probe_loss(model, probe)
