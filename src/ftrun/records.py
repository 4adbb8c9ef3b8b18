"""The run's own account of itself, in the output's run/ folder: run.json and a line for each step."""

import json
import platform
import time
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from ftrun.errors import UserError
from ftrun.storage import locations
from ftrun.storage.files import write_atomically, write_json
from ftrun.version import __version__

FORMAT_VERSION = 1
METRICS, EVALUATIONS = "metrics.jsonl", "evaluations.jsonl"
LIBRARIES = ("torch", "transformers", "trl", "accelerate", "peft", "bitsandbytes", "deepspeed")


def versions() -> dict[str, str]:
    found = {"ftrun": __version__, "python": platform.python_version()}
    for name in LIBRARIES:
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            continue
    return found


def now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def read_record(output: str | Path) -> dict[str, Any] | None:
    """None where there is no run.json of ftrun's."""
    try:
        record = json.loads(locations.read(f"{output}/run/run.json") or b"null")
    except ValueError:
        return None
    if not isinstance(record, dict) or not {"format_version", "run_id"} <= record.keys():
        return None
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{output}/run/run.json has format {record['format_version']}, which needs a newer ftrun.")
    return record


def write_record(output: Path, record: dict[str, Any]) -> None:
    write_json(output / "run" / "run.json", {"format_version": FORMAT_VERSION} | record)


def update_record(output: Path, **changes: Any) -> None:
    write_record(output, (read_record(output) or {}) | changes)


def read_lines(output: str | Path, name: str) -> list[dict[str, Any]]:
    content = locations.read(f"{output}/run/{name}") or b""
    return [json.loads(line) for line in content.split(b"\n")[:-1]]  # a kill may have cut the last one short


def replace_lines(output: Path, name: str, lines: list[dict[str, Any]]) -> None:
    write_atomically(output / "run" / name, "".join(json.dumps(line) + "\n" for line in lines))


def append_line(output: Path, name: str, line: dict[str, Any]) -> None:
    with (output / "run" / name).open("a") as file:
        file.write(json.dumps(line) + "\n")


def summary_of(record: dict[str, Any], history: list[dict[str, Any]]) -> dict[str, Any]:
    """The figures for a model card, from a run's or a checkpoint's record."""
    examples, batch = record["identity"]["examples"], record["identity"]["global_batch_size"]
    return {key: record[key] for key in ("profile", "world_size", "precision")} | {
        "global_batch_size": batch,
        "examples": examples,
        "epochs": round(len(history) / -(-examples // batch), 3),
        "train_seconds": round(sum(line["step_seconds"] for line in history), 3),
    }
