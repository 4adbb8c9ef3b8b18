"""Which of a model's layers are adapted and quantised. The plan, training and the merge must all agree on that."""

import re
from typing import Any

from ftrun.settings import Settings

EXPERTS_AND_ROUTERS = re.compile(r"(^|\.)(experts|router)(\.|$)|\.(gate|shared_expert_gate)$")
# State-space mixers read these weights directly, so an adapter or a 4-bit layer there would be bypassed.
READ_DIRECTLY = re.compile(r"(mixer|mamba)\.(out_proj|dt_proj|x_proj)$")


def language_model(model: Any) -> Any:
    """The decoder without any vision tower. A few models call their head the decoder."""
    from torch import nn

    decoder = model.get_decoder()
    return decoder if any(isinstance(module, nn.ModuleList) for module in decoder.modules()) else model


def linear_layers(model: Any) -> dict[str, Any]:
    """The language model's linear layers by name, without the head. These are the ones that QLoRA quantises."""
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    inside = set(language_model(model).modules()) - {model.get_output_embeddings()}
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module in inside and not READ_DIRECTLY.search(name)
    }


def targets_for(class_name: str, settings: Settings) -> tuple[str, ...] | None:
    """The modules that LORA_TARGETS names: none for the default ones, and None if it is a map with no match."""
    targets: Any = settings.lora_targets
    if isinstance(targets, dict):
        targets = next((names for key, names in targets.items() if re.search(key, class_name, re.IGNORECASE)), None)
    return () if targets == ("all-linear",) else targets


def input_of(name: str, width: int) -> str:
    """The same for linear layers that read one input, as q, k and v do."""
    parent, _, own_name = name.rpartition(".")
    # An output projection may be as wide as the projections before it, but has another input.
    return name if re.match(r"o_|out|c_proj|dense$", own_name) else f"{parent}/{width}"
