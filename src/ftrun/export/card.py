"""What the output says about itself: the model card, train_results.json and trainer_state.json."""

import math
import re
from pathlib import Path
from typing import Any

import yaml

from ftrun.export.trained import TrainedModel
from ftrun.settings import Settings
from ftrun.settings.checks import could_be_hub_id
from ftrun.storage.files import write_atomically, write_json
from ftrun.version import __version__

METHODS = {"qlora": "QLoRA", "lora": "LoRA", "full": "full fine-tuning"}
SHOWN_SETTINGS = ("task", "max_seq_len", "scheduler", "warmup_ratio", "optimizer", "weight_decay", "seed")
LOADERS = {
    "merged": "model = AutoModelForCausalLM.from_pretrained(path)",
    "adapter": "from peft import AutoPeftModelForCausalLM\n"
    "model = AutoPeftModelForCausalLM.from_pretrained(path)\n"
    "model.base_model.model.generation_config = GenerationConfig.from_pretrained(path)",
    "adapter_and_base": "from peft import PeftModel\n"
    'model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(path), path, subfolder="adapter")',
}
CHAT_INPUTS = """messages = [{"role": "user", "content": "Hello"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")"""
TEXT_INPUTS = 'inputs = tokenizer("Hello", return_tensors="pt")'
CARD = """---
{header}---

# Fine-tuned {base}

{story} Made with ftrun {version}.
{tables}
## Use

```python
from transformers import AutoModelForCausalLM, AutoTokenizer{imports}

path = "."  # this folder, or its Hub id
tokenizer = AutoTokenizer.from_pretrained(path)
{loader}
{inputs}
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=64)[0]))
```

`ftrun chat .` talks to the model, and `ftrun verify .` checks that this copy is whole.
"""


def base_hub_id(settings: Settings) -> str | None:
    return settings.base_model_id or (settings.model_dir if could_be_hub_id(settings.model_dir) else None)


def write_records(folder: Path, base: Path, trained: TrainedModel, probe: dict[str, Any]) -> None:
    settings, summary = trained.settings, trained.summary
    history = [line for line in trained.history if line["step"] <= trained.step]
    evaluations = [line for line in trained.evaluations if line["step"] <= trained.step]
    targets = sum(line.get("target_tokens", 1) for line in history)
    results = {
        "save_mode": settings.save_mode,
        "steps": trained.step,
        "epoch": summary.get("epochs"),
        "train_samples": summary.get("examples"),
        "train_runtime": summary.get("train_seconds"),
        "train_tokens": sum(line.get("tokens", 0) for line in history) or None,
        "train_loss": sum(line["loss"] * line.get("target_tokens", 1) for line in history) / targets
        if targets
        else None,
        "last_loss": history[-1]["loss"] if history else None,
        "initial_eval_loss": next((line["loss"] for line in evaluations if line["step"] == 0), None),
        "eval_loss": next((line["loss"] for line in evaluations if line["step"] == trained.step), None),
        "eval_perplexity": next((line["perplexity"] for line in evaluations if line["step"] == trained.step), None),
        "probe_loss_trained": probe["trained_loss"],
        "probe_loss_exported": probe["exported_loss"],
    }
    write_json(folder / "train_results.json", _finite(results))
    logged = [{"step": line["step"], "eval_loss": line["loss"]} for line in evaluations]
    state = {
        "global_step": trained.step,
        "max_steps": max([trained.step, *(line["step"] for line in trained.history)]),
        "epoch": summary.get("epochs"),
        "num_input_tokens_seen": results["train_tokens"] or 0,
        "log_history": [_finite(line) for line in sorted(history + logged, key=lambda line: line["step"])],
    }
    write_json(folder / "trainer_state.json", state)

    adapter = trained.adapter_config or {}
    shown = (
        {name: getattr(settings, name) for name in SHOWN_SETTINGS}
        | {"learning_rate": settings.peak_learning_rate}
        | {"lora_rank": adapter.get("r"), "lora_alpha": adapter.get("lora_alpha")}
        | {
            "lora_dropout": adapter.get("lora_dropout"),
            "merge_base": settings.merge_base if settings.quantized else None,
        }
        | {name: summary.get(name) for name in ("global_batch_size", "precision", "profile", "world_size")}
    )
    method = METHODS[settings.effective_method]
    data = ", ".join(_code(source if could_be_hub_id(source) else Path(source).name) for source in settings.dataset_dir)
    write_card(
        folder,
        base,
        settings,
        story=f"Trained with {method} on {data}.",
        datasets=[source for source in settings.dataset_dir if could_be_hub_id(source)],
        tables={"Settings": shown, "Results": results},
    )


def write_card(
    folder: Path, base: Path, settings: Settings, *, story: str, datasets: list[str], tables: dict[str, dict[str, Any]]
) -> None:
    hub_id, is_adapter = base_hub_id(settings), settings.save_mode == "adapter"
    header = _licence_of(base) | {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "base_model": hub_id,
        "base_model_relation": hub_id and ("finetune" if settings.save_mode == "merged" else "adapter"),
        "datasets": datasets,
        "tags": ["ftrun", "sft"],
    }
    config = folder / "tokenizer_config.json"
    chats = (folder / "chat_template.jinja").is_file() or (
        config.is_file() and b'"chat_template"' in config.read_bytes()
    )
    card = CARD.format(
        header=yaml.safe_dump({key: value for key, value in header.items() if value}, sort_keys=False),
        base=_code(hub_id or Path(settings.model_dir).absolute().name),
        story=story,
        version=__version__,
        tables="".join(_table(title, rows) for title, rows in tables.items()),
        imports=", GenerationConfig" if is_adapter else "",
        loader=LOADERS[settings.save_mode],
        inputs=CHAT_INPUTS if chats and settings.task != "completion" else TEXT_INPUTS,
    )
    write_atomically(folder / "README.md", card)


def _licence_of(base: Path) -> dict[str, Any]:
    """A fine-tuned model comes under its base's terms."""
    readme = base / "README.md"
    header = re.match(r"---\n(.*?)\n---", readme.read_text(errors="replace"), re.DOTALL) if readme.is_file() else None
    try:
        found = yaml.safe_load(header[1]) if header else {}
    except yaml.YAMLError:
        return {}
    keys = ("license", "license_name", "license_link")
    return {key: found[key] for key in keys if key in found} if isinstance(found, dict) else {}


def _table(title: str, rows: dict[str, Any]) -> str:
    cells = {name: f"{value:.5g}" if isinstance(value, float) else value for name, value in rows.items()}
    lines = "".join(f"| {name} | {_code(str(value))} |\n" for name, value in cells.items() if value is not None)
    return f"\n## {title}\n\n| name | value |\n|---|---|\n{lines}"


def _code(text: str) -> str:
    """Text that Markdown shows as it is."""
    if re.fullmatch(r"[\w./+@ -]+", text):
        return f"`{text}`"
    return "<code>" + "".join(letter if letter.isalnum() else f"&#{ord(letter)};" for letter in text) + "</code>"


def _finite(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in values.items()}
