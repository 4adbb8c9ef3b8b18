"""Finds the base model's files, wherever they are, and reads its config and tokenizer."""

import hashlib
from collections.abc import Mapping
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any

from ftrun.errors import UserError
from ftrun.model import hub_files, rope, sentencepiece_file
from ftrun.model.classes import is_causal_lm, wraps_causal_lm
from ftrun.settings import Settings, is_s3
from ftrun.storage.files import read_json, read_object

WEIGHT_FILES = ("*.safetensors", "*.bin")
# Other runtimes' copies of the weights, and training leftovers, often outweigh the model itself.
UNUSED_FILES = (
    *("*.pt", "*.pth", "*.h5", "*.msgpack", "*.ot", "*.onnx*", "*.gguf", "*.tflite", "*.mlmodel"),
    *("consolidated*", "training_args.bin", "original/*", "onnx/*", "coreml/*", "runs/*", "run/*"),
    *("checkpoints/*", "checkpoint-*/*"),
)
NOT_GGUF = "ftrun cannot read GGUF files: use the model that they were converted from."


@cache
def fetch(location: str, cache_folder: Path, *, weights: bool = True, revision: str | None = None) -> Path:
    """A local folder for a folder, Hub id or s3:// URI that holds a model or an adapter."""
    if revision and (is_s3(location) or Path(location).exists()):
        raise UserError(f"--model-revision is for a model on the Hub, and {location} is not a Hub id. Drop it.")
    skipped = UNUSED_FILES if weights else UNUSED_FILES + WEIGHT_FILES
    if is_s3(location):
        from ftrun.storage.s3 import download_folder

        folder = cache_folder / "models" / hashlib.sha256(location.encode()).hexdigest()[:16]
        download_folder(location, folder, lambda name: not any(fnmatch(name, p) for p in skipped))
        return folder
    if Path(location).is_dir():
        return Path(location)
    if Path(location).exists():
        hint = f"\n{NOT_GGUF}" if location.lower().endswith(".gguf") else ""
        raise UserError(f"{location} is a file. Give the folder that holds the model.{hint}")
    return hub_files.download(location, revision, skipped, weights=weights)


def use_commits(commits: Mapping[str, str] | None = None, *, kept: Mapping[str, str] | None = None) -> None:
    """Forget what was fetched. `commits` are those that `ftrun train` resolved, and `kept` an earlier start's."""
    hub_files.resolved = hub_files.Resolved(dict(commits or {}), kept or {})
    fetch.cache_clear()


def hub_commits() -> dict[str, str]:
    return dict(hub_files.resolved.commits)


def drop_kept_commits() -> None:
    if hub_files.resolved.kept:
        use_commits()


def model_folder(settings: Settings, *, weights: bool = True) -> Path:
    folder = fetch(settings.model_dir, settings.cache_folder, weights=weights, revision=settings.model_revision)
    named = f"{settings.model_flag}: {settings.model_dir}"
    if not (folder / "config.json").is_file():
        hint = " It holds an adapter: pass it as --init-adapter, with its base as MODEL_DIR."
        is_adapter = (folder / "adapter_config.json").is_file()
        raise UserError(f"{named} has no config.json.{hint if is_adapter else f' {NOT_GGUF}'}")
    if weights and not any(any(folder.glob(pattern)) for pattern in WEIGHT_FILES):
        raise UserError(f"{named} has no weights (*.safetensors or *.bin). {NOT_GGUF}")
    return folder


def unmerged_adapter(folder: Path) -> Path | None:
    """A merged output keeps its adapter too, and must not get it a second time."""
    if (folder / "adapter_config.json").is_file():
        return folder
    if not (folder / "adapter/adapter_config.json").is_file():
        return None
    results = folder / "train_results.json"
    if not results.is_file():
        raise UserError(f"{results} is missing, so it is not known whether adapter/ is merged into this model.")
    return folder / "adapter" if read_object(results).get("save_mode") == "adapter_and_base" else None


def base_commit(settings: Settings) -> str | None:
    """Of a base on the Hub, for the outputs that name it: a branch may move on."""
    if settings.base_model_id not in (None, settings.model_dir):
        return None
    if settings.model_revision:
        model_folder(settings, weights=False)
    return hub_commits().get(hub_files.key_of(settings.model_dir, settings.model_revision))


def init_adapter_folder(settings: Settings, *, weights: bool = True) -> Path | None:
    if not settings.init_adapter:
        return None
    folder = fetch(settings.init_adapter, settings.cache_folder, weights=weights)
    if not (folder / "adapter_config.json").is_file():
        hint = f" Did you mean {folder / 'adapter'}?" if (folder / "adapter").is_dir() else ""
        raise UserError(f"--init-adapter: {settings.init_adapter} has no adapter_config.json.{hint}")
    return folder


def load_config(settings: Settings) -> Any:
    """As the run has it: with any RoPE scaling."""
    return rope.with_overrides(stored_config(settings), rope_overrides(settings))


def rope_overrides(settings: Settings) -> rope.Overrides:
    """A reference with the base's RoPE is scaled with it, so that a copy of the base scores as the base does."""
    run = settings.reference_of or settings
    if not run.scales_rope:
        return {}
    config = stored_config(settings)
    if run is not settings and rope.positions_of(config) != rope.positions_of(stored_config(run)):
        return {}
    return rope.overrides_for(config, run.rope_scaling or 1, run.rope_type)


def stored_config(settings: Settings) -> Any:
    from transformers import AutoConfig

    folder = model_folder(settings, weights=False)
    config = load_part(AutoConfig, folder, settings, "config")
    if not is_causal_lm(config) and not wraps_causal_lm(config):
        raise UserError(f"{settings.model_flag}: {settings.model_dir} is a {config.model_type}, not a causal LM.")
    return config


def load_tokenizer(settings: Settings) -> Any:
    """The base's tokenizer as it came, without added tokens or another template."""
    from transformers import AutoTokenizer

    folder = model_folder(settings, weights=False)
    tokenizer = load_part(AutoTokenizer, folder, settings, "tokenizer")
    # With no files to read, transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise UserError(f"{settings.model_flag}: {settings.model_dir} has no tokenizer files.")
    if sentencepiece_file.is_only_tokenizer(folder):
        tokenizer = sentencepiece_file.faithful(tokenizer, folder)
    tokenizer.chat_template = tokenizer.chat_template or processor_template(settings)
    return tokenizer


def processor_template(settings: Settings) -> str | None:
    """Some multimodal models keep their template where only their processor looks."""
    path = model_folder(settings, weights=False) / "chat_template.json"
    # Where there is a causal LM's class, runs have gone by the tokenizer alone, and must resume.
    return read_json(path).get("chat_template") if path.is_file() and not is_causal_lm(load_config(settings)) else None


def load_part(loader: Any, folder: Path, settings: Settings, part: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(folder, trust_remote_code=settings.trust_remote_code, **options)
    except (OSError, ValueError, KeyError) as problem:
        if "trust_remote_code" in str(problem):
            raise UserError(
                f"{settings.model_dir} comes with its own Python code, which ftrun does not run unasked.\n"
                "Read it, then pass --trust-remote-code."
            ) from None
        raise UserError(f"{settings.model_flag}: cannot load the {part} of {settings.model_dir}: {problem}") from None
