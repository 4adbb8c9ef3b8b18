"""The config and generation config: the base's own files, edited only where training changed something.

Saving them through transformers would rewrite them in its newest form, which older servers misread.
"""

import re
import shutil
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import GenerationConfig

from ftrun import console
from ftrun.errors import UserError
from ftrun.storage.files import read_object, write_json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

GENERATION = "generation_config.json"
DTYPE_KEYS = ("dtype", "torch_dtype")
TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
# llama.cpp reads no stop token from the generation config. It knows the tokenizer's EOS, and tokens of these names.
LLAMA_CPP_STOPS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>"),
    *("<|endoftext|>", "<|end_of_text|>", "<EOT>", "_<EOT>", "<end_of_utterance>"),
)


def as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or [])


def write_config(
    base: Path,
    folder: Path,
    config: dict[str, Any],
    *,
    token_ids: Mapping[str, int],
    vocab_rows: int | None,
    untied: bool,
    dequantized_to: str | None,
) -> None:
    """`config` is the base's, with any RoPE scaling."""
    original, config = read_object(base / "config.json"), deepcopy(config)
    text = config.get("text_config") or config
    for section in (config, text):
        if section.get("use_cache") is False:
            section["use_cache"] = True
        if dequantized_to:
            section.pop("quantization_config", None)
            # Version 4 of transformers reads only the older key.
            section |= {key: dequantized_to for key in DTYPE_KEYS if section is config or key in section}
        if untied:
            section["tie_word_embeddings"] = False
        if vocab_rows and (section is text or "vocab_size" in section):
            section["vocab_size"] = vocab_rows
        for key, token in token_ids.items():
            if (section is text or key in section) and token not in as_list(section.get(key)):
                section[key] = token
    _write_if_changed(base / "config.json", original, config, folder)


def write_generation_config(
    base: Path, folder: Path, stop_ids: Sequence[int], token_ids: Mapping[str, int], *, quiet: bool = False
) -> None:
    source = base / GENERATION
    original = read_object(source) if source.is_file() else None
    config = read_object(base / "config.json") if (base / "config.json").is_file() else {}
    sections = (config.get("text_config") or {}, config)
    inherited = {key: section[key] for section in sections for key in TOKEN_KEYS if section.get(key) is not None}
    generation = dict(inherited if original is None else original)
    known = as_list(generation.get("eos_token_id"))
    if not set(stop_ids) <= set(known):
        generation["eos_token_id"] = list(dict.fromkeys([*stop_ids, *known]))
    generation |= {key: token for key, token in token_ids.items() if key != "eos_token_id"}
    if generation.get("use_cache") is False:
        del generation["use_cache"]
    if ignored := _ignored_keys(generation, source):
        generation = {key: value for key, value in generation.items() if key not in ignored}
        if not quiet:
            console.warn(
                f"{source} sets {', '.join(ignored)} in a way that transformers ignores and refuses to save. "
                "The export leaves that out."
            )
    if generation != original:
        generation.pop("_from_model_config", None)  # with it, config.json's stop token may win
    _write_if_changed(source, original, generation, folder)


def warn_of_unknown_stops(tokenizer: "PreTrainedTokenizerBase", stop_ids: Sequence[int]) -> None:
    """The tokenizer's EOS is left as it is, since templates and plain text use it."""
    for token in stop_ids:
        if token != tokenizer.eos_token_id and (name := tokenizer.convert_ids_to_tokens(token)) not in LLAMA_CPP_STOPS:
            console.warn(
                f"llama.cpp may not stop at {name}, which ends this model's replies: it ignores {GENERATION}.\n"
                f"Start it with --override-kv tokenizer.ggml.eot_token_id=int:{token}."
            )


def _ignored_keys(generation: dict[str, Any], source: Path) -> list[str]:
    try:
        GenerationConfig(**generation).validate(strict=True)
    except (ValueError, TypeError) as problem:
        if keys := re.findall(r"^- `(\w+)`", str(problem), re.MULTILINE):
            return keys
        raise UserError(f"{source} is not a valid generation config: {problem}\nMend it, or remove it.") from None
    return []


def _write_if_changed(source: Path, original: Any, value: Any, folder: Path) -> None:
    if value == original:
        shutil.copyfile(source, folder / source.name)
    else:
        write_json(folder / source.name, value)
