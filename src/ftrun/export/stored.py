"""A model's files, read a tensor at a time, and how their stored names relate to the model's parameters."""

import zipfile
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from ftrun.base_model import load_part
from ftrun.errors import UserError
from ftrun.files import read_json
from ftrun.settings import Settings
from ftrun.tensor_file import DTYPE_NAMES, TensorSpec

DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class TensorFiles(dict[str, TensorSpec]):
    """The tensors of NAME.safetensors or its shards, or of PyTorch's older .bin files."""

    def __init__(self, folder: Path, names: tuple[str, str] = ("model.safetensors", "pytorch_model.bin")) -> None:
        self._readers: dict[str, Callable[[], torch.Tensor]] = {}
        candidates = [folder / f"{name}{index}" for name in names for index in ("", ".index.json")]
        if (found := next((path for path in candidates if path.is_file()), None)) is None:
            raise UserError(f"{folder} has no {names[0]} or {names[1]}.")
        shards = sorted(set(read_json(found)["weight_map"].values())) if found.suffix == ".json" else [found.name]
        for path in (folder / shard for shard in shards):
            try:
                self._add(path)
            except (SafetensorError, FileNotFoundError, RuntimeError) as problem:
                raise UserError(f"{path} is missing or damaged ({problem}). Fetch it again.") from None

    def _add(self, path: Path) -> None:
        if path.suffix == ".bin":
            for name, tensor in _open_pickle(path).items():
                self[name] = TensorSpec(tuple(tensor.shape), tensor.dtype)
                self._readers[name] = partial(_read_pickled, path, name) if zipfile.is_zipfile(path) else tensor.clone
            return
        # Not mapped: the pages of a mapped file would count as this process's memory.
        file = safe_open(path, "pt", backend="pread")
        for name in file.offset_keys():
            view = file.get_slice(name)
            if view.get_dtype() not in DTYPES:
                raise UserError(f"{path} holds {view.get_dtype()} weights. Use a 16-bit or 32-bit copy of the model.")
            self[name] = TensorSpec(tuple(view.get_shape()), DTYPES[view.get_dtype()])
            self._readers[name] = partial(file.get_tensor, name)

    def read(self, name: str) -> torch.Tensor:
        """A copy, which the caller may change."""
        return self._readers[name]()


def _open_pickle(path: Path) -> dict[str, torch.Tensor]:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def _read_pickled(path: Path, name: str) -> torch.Tensor:
    return _open_pickle(path)[name].clone()


@dataclass(eq=False)
class Group:
    """Stored tensors that become parameters together: usually one each, but a layer's experts are fused."""

    parameters: list[str]
    converter: Any = None
    patterns: dict[str, str | None] = field(default_factory=dict)  # for each stored name, the converter's pattern


class StoredModel:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder, self.tensors = folder, TensorFiles(folder)
        config = load_part(AutoConfig, folder, settings, "config")
        self.quantization = getattr(config, "quantization_config", None)
        declared = config.dtype
        with torch.device("meta"):
            self.skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=settings.trust_remote_code)
        floats = [spec for spec in self.tensors.values() if spec.dtype.is_floating_point]
        self.dtype = declared if self.quantization and declared else max(floats, key=lambda spec: spec.bytes).dtype

        parameters = dict(self.skeleton.named_parameters(remove_duplicate=False))
        self.shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
        first_names = {id(parameter): name for name, parameter in self.skeleton.named_parameters()}
        self.tied = {name: first_names[id(p)] for name, p in parameters.items() if first_names[id(p)] != name}
        transforms = get_model_conversion_mapping(self.skeleton)
        self._renamings = [entry for entry in transforms if isinstance(entry, loading.WeightRenaming)]
        self.groups = self._find_groups([entry for entry in transforms if isinstance(entry, loading.WeightConverter)])
        self.source = {name: group for group in self.groups for name in group.parameters}

    def _find_groups(self, converters: list[Any]) -> list[Group]:
        """Match names as `from_pretrained` does."""
        state, prefix = self.skeleton.state_dict(), self.skeleton.base_model_prefix
        groups: dict[str, Group] = {}
        for stored in sorted(self.tensors, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(stored, self._renamings, converters, prefix, state)
            if name not in state and stored in state:
                name, pattern = stored, None
            if name in self.shapes:
                converter = next((entry for entry in converters if pattern in entry.source_patterns), None)
                groups.setdefault(name, Group([name], converter)).patterns[stored] = pattern
        for group in groups.values():
            if group.converter and not self.quantization:
                group.parameters = list(self._to_parameters(group, self._outline))
        return [groups[name] for name in self.shapes if name in groups]

    def _outline(self, stored: str) -> torch.Tensor:
        return torch.empty(self.tensors[stored].shape, dtype=self.tensors[stored].dtype, device="meta")

    def _to_parameters(self, group: Group, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        if group.converter is None:
            return {group.parameters[0]: read(next(iter(group.patterns)))}
        converter = deepcopy(group.converter)
        for stored, pattern in group.patterns.items():
            converter.add_tensor(group.parameters[0], stored, pattern, partial(read, stored))
        return self._convert(converter, group.parameters[0])

    def _convert(self, converter: Any, first_name: str) -> dict[str, torch.Tensor]:
        converted = converter.convert(first_name, model=self.skeleton, config=self.skeleton.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def to_stored(self, group: Group, value: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        """A group's stored tensors, made from its parameters' values."""
        if group.converter is None:
            return dict.fromkeys(group.patterns, value(group.parameters[0]))
        reverse, keys = group.converter.reverse_transform(), []
        for name in group.parameters:
            key, pattern = loading.apply_converters(name, [reverse])
            reverse.add_tensor(key, name, pattern, partial(value, name))
            keys.append(key)
        made, prefix = self._convert(reverse, keys[0]), self.skeleton.base_model_prefix
        renamed = {stored: loading.apply_renamings(stored, self._renamings) for stored in group.patterns}
        return {stored: made[name if name in made else f"{prefix}.{name}"] for stored, name in renamed.items()}

    def can_restore(self, group: Group) -> bool:
        """Whether `to_stored` gives this group's tensors back. Not every conversion can be undone."""
        try:
            made = self.to_stored(group, self._to_parameters(group, self._outline).__getitem__)
        except (KeyError, ValueError, NotImplementedError):
            return False
        return all(tensor.shape == self.tensors[stored].shape for stored, tensor in made.items())

    def stored_as(self, name: str) -> str | None:
        """The parameter whose files hold `name`'s value: itself, or one that it is tied to."""
        return next((other for other in (name, *self.tied_with(name)) if other in self.source), None)

    def tied_with(self, name: str) -> list[str]:
        first = self.tied.get(name, name)
        return [first, *(alias for alias in self.tied if self.tied[alias] == first)]

    def spec(self, name: str) -> TensorSpec | None:
        """What the files hold for a parameter, whatever the config says."""
        if (held := self.stored_as(name)) is None:
            return None
        tensor = self._to_parameters(self.source[held], self._outline)[held]
        return TensorSpec(tuple(tensor.shape), tensor.dtype)

    def read(self, name: str) -> torch.Tensor:
        if (held := self.stored_as(name)) is None:
            raise UserError(f"{self.folder} has no weights for {name}, which its config calls for.")
        return self._to_parameters(self.source[held], self.tensors.read)[held]

    def module_of(self, name: str) -> torch.nn.Module:
        return self.skeleton.get_submodule(name.rpartition(".")[0])

    def vocabulary_parameters(self) -> list[str]:
        """Those with a row for each token."""
        layers = (self.skeleton.get_input_embeddings(), self.skeleton.get_output_embeddings())
        return [name for name in self.shapes if any(self.module_of(name) is layer for layer in layers)]

    @property
    def vocab_rows(self) -> int:
        return self.skeleton.get_input_embeddings().weight.shape[0]
