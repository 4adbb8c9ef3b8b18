"""Puts a LoRA adapter on the model: a new one, or one to start from."""

import json
import re
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model, load_peft_weights
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from ftrun import console
from ftrun.errors import UserError
from ftrun.model.classes import tower_parameters
from ftrun.model.experts import group_adapted_experts
from ftrun.model.files import init_adapter_folder
from ftrun.model.layers import (
    EXPERTS_AND_ROUTERS,
    MLP_TARGETS,
    expert_options,
    fused_experts,
    language_model,
    linear_layers,
    targets_for,
    within_layer,
)
from ftrun.model.renaming import Renaming, all_outside
from ftrun.settings import Settings
from ftrun.settings.sources import nearest

WHAT_IS_ADAPTED = ("target_modules", "exclude_modules", "target_parameters", "rank_pattern", "alpha_pattern")


def add_adapter(
    model: Any, settings: Settings, trained_tokens: list[int], resumed: dict[str, Any] | None = None
) -> Any:
    """`resumed` is the adapter's config in the checkpoint that the run goes on from."""
    start = init_adapter_folder(settings)
    config, stored = stored_adapter(start, settings) if start else (new_config(model, settings, resumed), {})
    config.task_type, config.inference_mode = "CAUSAL_LM", False
    # PEFT neither builds nor loads an adapter on experts whose config has dropout, so the other layers get it later.
    config.lora_dropout = 0.0 if config.target_parameters else settings.lora_dropout
    if settings.train_token_rows is False and config.trainable_token_indices:
        console.warn("train_token_rows ignored: --init-adapter brings its own token rows.")
    if trained_tokens and not config.trainable_token_indices and not config.modules_to_save:
        config.trainable_token_indices = token_indices(model, trained_tokens)
    elif left_out := set(trained_tokens) - tokens_of(config) if not config.modules_to_save else None:
        raise UserError(f"--init-adapter trains some tokens' embeddings, but not the new {sorted(left_out)}.")
    # The same first adapter on every rank and layout.
    torch.manual_seed(settings.seed)
    try:
        adapted = get_peft_model(model, config)
        group_adapted_experts(adapted)
    except ValueError as problem:
        raise UserError(f"the adapter does not fit {settings.model_dir}: {problem}") from None
    if isinstance(model.get_output_embeddings(), BaseTunerLayer):
        raise UserError("ftrun cannot train LoRA on the output head. Leave it out of the targets, or use METHOD=full.")
    if settings.lora_dropout != config.lora_dropout:
        for layer in adapted.modules():
            if isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper):
                layer.lora_dropout["default"] = nn.Dropout(settings.lora_dropout)
    if start:
        load_adapter(adapted, stored, start)
    return adapted


def new_config(model: Any, settings: Settings, resumed: dict[str, Any] | None) -> LoraConfig:
    if (targets := targets_for(type(model).__name__, settings)) is None:
        console.warn(f"no pattern in lora_targets matches {type(model).__name__}, so all linear layers are adapted.")
    options = expert_options(model, settings)
    if not targets:
        options["target_modules"] = default_targets(model)
    else:
        options["target_modules"] = named_targets(model, targets)
        if tower_parameters(model):  # a tower may have layers of the same names
            decoder = language_model(model)
            inside = next(name for name, module in model.named_modules() if module is decoder)
            options["exclude_modules"] = all_outside(inside)
    options |= {key: value for key, value in (resumed or {}).items() if key in WHAT_IS_ADAPTED}
    say_if_experts_are_left_out(model, settings, options)
    alpha = settings.lora_alpha
    return LoraConfig(
        r=settings.lora_rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        **deepcopy(options),
    )


def say_if_experts_are_left_out(model: Any, settings: Settings, options: dict[str, Any]) -> None:
    if settings.expert_rank == 0 or options.get("target_parameters"):
        return
    if fused_experts(model):
        console.say("The experts are not adapted, as --lora-targets leaves them out. --expert-rank N adds them.")
    elif not settings.lora_targets and any(name.endswith(".experts") for name, _ in model.named_modules()):
        console.say(f"The experts are not adapted: {type(model).__name__} does not hold them in the usual stacks.")


def named_targets(model: Any, targets: tuple[str, ...]) -> list[str]:
    names, linear = [name for name, _ in model.named_modules()], linear_layers(model)
    spelt: set[str] = set()
    for target in targets:
        matching = [name for name in names if f".{name}".endswith(f".{target}")]
        if target in MLP_TARGETS and fused_experts(model):
            # PEFT would carry a bare gate_proj over to the experts, at a rank of its own.
            spelt |= {within_layer(name) for name in matching if name in linear}
        elif matching:
            spelt.add(target)
        else:
            known = sorted({name.rpartition(".")[2] for name in linear})
            raise UserError(
                f"--lora-targets: {type(model).__name__} has no module {target}.{nearest(target, known)}\n"
                f"Its linear layers are {', '.join(known)}."
            )
    return sorted(spelt)


def default_targets(model: Any) -> list[str]:
    """The shortest names that reach just the wanted layers, since short ones suit servers best."""
    names = [name for name, _ in model.named_modules()]
    chosen = {name for name in linear_layers(model) if not EXPERTS_AND_ROUTERS.search(name)}
    last_parts = {name.rpartition(".")[2] for name in chosen}
    longer = set(map(within_layer, chosen))
    # PEFT would carry a bare gate_proj over to the fused experts.
    has_experts = any(name.endswith(".experts") for name in names)
    for targets in [longer] if has_experts else [last_parts, longer]:
        suffixes = tuple(f".{target}" for target in targets)
        if chosen == {name for name in names if f".{name}".endswith(suffixes)}:
            return sorted(targets)
    return sorted(chosen)


def token_indices(model: Any, tokens: list[int]) -> list[int] | dict[str, list[int]]:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if embedding.weight is head.weight:
        return tokens
    return {name: tokens for name, module in model.named_modules() if module in (embedding, head)}


def tokens_of(config: LoraConfig) -> set[int]:
    indices = config.trainable_token_indices or []
    return set.intersection(*map(set, indices.values())) if isinstance(indices, dict) else set(indices)


def stored_adapter(folder: Path, settings: Settings) -> tuple[LoraConfig, dict[str, torch.Tensor]]:
    """By the names of the class that trains, whichever class it was saved for."""
    config = PeftConfig.from_pretrained(str(folder))
    if not isinstance(config, LoraConfig):
        raise UserError(f"--init-adapter: {folder} is a {config.peft_type.value} adapter, and ftrun trains LoRA.")
    if str(config.init_lora_weights).lower().startswith(("pissa", "olora", "loftq", "corda")):
        raise UserError(f"--init-adapter: {folder} changes its base ({config.init_lora_weights}). Convert it to LoRA.")
    config.init_lora_weights, config.auto_mapping = True, None
    stored, renaming = load_peft_weights(str(folder), device="cpu"), Renaming.to_wrapper(settings)
    if not renaming or renaming.applies_to(stored):
        return config, stored
    back = renaming.reversed()
    if outside := [key for key in stored if not back.owner(key)]:
        raise UserError(
            f"--init-adapter: {folder} holds {outside[0]}, which is not in the language model of {settings.model_dir}."
            "\nftrun trains only that. Merge the adapter with `ftrun merge`, and train on the result."
        )
    return LoraConfig.from_peft_type(**back.config(config.to_dict())), back.tensors(stored)


@torch.no_grad()
def load_adapter(adapted: Any, stored: dict[str, torch.Tensor], folder: Path) -> None:
    parameters = trainable_parameters(adapted)
    needed = {name for name in parameters if "trainable_tokens" not in name}
    wrong = [name for name in stored if name not in parameters or stored[name].shape != parameters[name].shape]
    if misfits := sorted({*wrong, *needed - stored.keys()}):
        raise UserError(f"--init-adapter: {folder} was made for another model: {misfits[0]} does not match.")
    for name, tensor in stored.items():
        parameters[name].data = tensor.to(torch.float32, copy=True)


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """By the names that checkpoints and PEFT's adapter files use, which leave out the adapter's own name."""
    adapter_name = re.compile(r"(?<=lora_magnitude_vector)\.default\.weight|(\.modules_to_save)?\.default(?=\.|$)")
    return {adapter_name.sub("", name): p for name, p in model.named_parameters() if p.requires_grad}


def config_as_json(adapted: Any) -> dict[str, Any]:
    return json.loads(json.dumps(adapted.peft_config["default"].to_dict(), default=sorted))
