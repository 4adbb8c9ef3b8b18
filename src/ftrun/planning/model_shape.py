"""What the estimate needs to know of a model, read from a copy on the meta device, which has no weights."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ftrun import base_model
from ftrun.errors import UserError
from ftrun.files import read_json
from ftrun.settings import Settings

NOT_ADAPTED = re.compile(r"(^|\.)(experts|router|gate|shared_expert_gate)(\.|$)")


class Linear(NamedTuple):
    inputs: int
    outputs: int
    adapted: bool
    shares_input: bool  # with the projection before it, as k and v do with q


@dataclass(frozen=True, kw_only=True)
class Block:
    """A decoder layer, or everything outside the layers. Widths are numbers kept for a token."""

    params: int
    linears: tuple[Linear, ...]
    norm_width: int = 0
    inner_width: int = 0  # what attention and the MLP keep for the backward pass, whatever is trained

    @property
    def linear_params(self) -> int:
        return sum(linear.inputs * linear.outputs for linear in self.linears)


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    layers: tuple[Block, ...]
    root: Block
    hidden: int
    vocabulary: int
    largest_tensor: int
    stored_bytes: int  # of a weight in the model's files
    lora_rank: int

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (*self.layers, self.root)

    @property
    def params(self) -> int:
        return sum(block.params for block in self.blocks)

    def adapter_params(self, block: Block) -> int:
        return self.lora_rank * sum(linear.inputs + linear.outputs for linear in block.linears if linear.adapted)


def read_shape(settings: Settings) -> ModelShape:
    import torch
    from transformers import AutoModelForCausalLM

    config = base_model.load_config(settings)
    stored = config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                copy.deepcopy(config), trust_remote_code=settings.trust_remote_code
            )
    except (ValueError, ImportError) as problem:
        raise UserError(f"MODEL_DIR: cannot build {settings.model_dir} from its config: {problem}") from None
    rank, targets = adapter_of(settings, type(model).__name__)
    lists = [(name, part) for name, part in model.named_modules() if isinstance(part, torch.nn.ModuleList)]
    prefix, layers = max(lists, key=lambda item: count_params(item[1]), default=("", []))
    head = model.get_output_embeddings()
    inside = {part for layer in layers for part in layer.modules()}
    outside = [(name, part) for name, part in model.named_modules() if part not in inside and part is not head]
    blocks = tuple(read_layer(layer, f"{prefix}.{index}", targets) for index, layer in enumerate(layers))
    vocabulary, hidden = (model.get_input_embeddings() if head is None else head).weight.shape
    return ModelShape(
        layers=blocks,
        root=Block(
            params=count_params(model) - sum(block.params for block in blocks),
            linears=tuple(linears_in(outside, targets)),
        ),
        hidden=hidden,
        vocabulary=vocabulary,
        largest_tensor=max(weight.numel() for weight in model.parameters()),
        stored_bytes=stored.itemsize,
        lora_rank=rank,
    )


def adapter_of(settings: Settings, model_class: str) -> tuple[int, str]:
    """The adapter's rank, and a pattern for the modules that it adapts; empty for the default ones."""
    rank, targets = settings.lora_rank, settings.lora_targets
    if settings.init_adapter:
        path = base_model.fetch(settings.init_adapter, settings.cache_folder, weights=False) / "adapter_config.json"
        if not path.is_file():
            raise UserError(f"--init-adapter: {settings.init_adapter} has no adapter_config.json.")
        config = read_json(path)
        rank, targets = config.get("r", rank), config.get("target_modules") or ()
        if isinstance(targets, str):
            return rank, "" if targets == "all-linear" else targets
    if isinstance(targets, dict):
        targets = next((names for key, names in targets.items() if re.search(key, model_class, re.IGNORECASE)), ())
    return rank, "|".join(rf"(.*\.)?{re.escape(name)}" for name in targets if name != "all-linear")


def read_layer(layer: Any, prefix: str, targets: str) -> Block:
    parts = list(layer.named_modules(prefix=prefix))
    linears = tuple(linears_in(parts, targets))
    norms = [part for _, part in parts if "Norm" in type(part).__name__]
    return Block(
        params=count_params(layer),
        linears=linears,
        norm_width=sum(weight.numel() for norm in norms for weight in norm.parameters()),
        inner_width=int(1.3 * sum(linear.outputs for linear in linears)),
    )


def linears_in(parts: list[tuple[str, Any]], targets: str) -> Iterator[Linear]:
    import torch

    before = None
    for name, part in parts:
        if isinstance(part, torch.nn.Linear) or type(part).__name__ == "Conv1D":
            outputs, inputs = part.weight.shape if isinstance(part, torch.nn.Linear) else part.weight.shape[::-1]
            adapted = bool(re.fullmatch(targets, name)) if targets else not NOT_ADAPTED.search(name)
            source = (name.rpartition(".")[0], inputs)
            yield Linear(inputs, outputs, adapted, source == before)
            before = source


def count_params(module: Any) -> int:
    return sum(weight.numel() for weight in module.parameters())
