"""manifest.json: what a whole output consists of. It is written last, so an output without one is not whole."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ftrun import console
from ftrun.errors import UserError
from ftrun.storage.files import sha256_of
from ftrun.storage.stores import Readable
from ftrun.version import __version__

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# Stands in for the manifest while files are replaced: it says whose they are.
JOURNAL = ".ftrun-incomplete.json"
RUN_RECORDS = ("run/run.json", "run/metrics.jsonl", "run/evaluations.jsonl", "run/report.html")

Manifest = dict[str, Any]


def describe(folder: Path, names: list[str], known: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """The manifest's entries for these files. `known` holds the digests that need not be computed again."""
    return {
        name: {"size": (folder / name).stat().st_size, "sha256": known.get(name) or sha256_of(folder / name)}
        for name in names
    }


def new_manifest(run_id: str, step: int | None, files: Mapping[str, dict[str, Any]]) -> Manifest:
    return {
        "format_version": FORMAT_VERSION,
        "ftrun_version": __version__,
        "run_id": run_id,
        "step": step,
        "files": dict(sorted(files.items())),
    }


def encode(manifest: Manifest) -> bytes:
    return (json.dumps(manifest, indent=2) + "\n").encode()


def read_object(store: Readable, name: str) -> dict[str, Any]:
    """A JSON object; empty when the file is absent or holds anything else."""
    try:
        value = json.loads(store.read(name) or b"{}")
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def manifest_in(store: Readable, name: str = MANIFEST) -> Manifest | None:
    """None when there is none, or when the file is damaged or another program's."""
    found = read_object(store, name)
    if "run_id" not in found or not isinstance(found.get("format_version"), int):
        return None
    if found["format_version"] > FORMAT_VERSION:
        raise UserError(f"{store.location}/{name} was written by a newer ftrun. Upgrade ftrun to use it.")
    files = found.get("files")
    return found if isinstance(files, dict) and all(map(_is_entry, files, files.values())) else None


def _is_entry(name: str, entry: Any) -> bool:
    # Listed files get read, copied and deleted, so none may lie outside the output.
    inside = not {"", ".", ".."} & set(name.split("/"))
    return inside and isinstance(entry, dict) and isinstance(entry.get("size"), int) and "sha256" in entry


def still_vouched_for(store: Readable, manifest: Manifest) -> Manifest:
    """The manifest without the run's records, if a run has begun to write those again."""
    if read_object(store, "run/run.json").get("state", "finished") == "finished":
        return manifest
    files = {name: entry for name, entry in manifest["files"].items() if name not in RUN_RECORDS}
    if files != manifest["files"]:
        console.say(
            f"{store.location}: training has gone on since step {manifest['step']} was exported. "
            "The model is that step's; the records in run/ are newer, and are left out."
        )
    return manifest | {"files": files}


def why_no_manifest(store: Readable) -> str:
    sizes = store.sizes()
    if JOURNAL in sizes:
        return f"{MANIFEST} is missing: an export or upload was cut short. Run the same command again."
    if MANIFEST in sizes:
        return f"{MANIFEST} is damaged, or is not ftrun's."
    return f"{MANIFEST} is missing: " + ("this is not a finished output." if sizes else "there are no files here.")


def differences(store: Readable, manifest: Manifest) -> list[str]:
    sizes, problems = store.sizes(), []
    with console.progress("verifying", total_bytes(manifest), unit="bytes") as advance:
        for name, entry in manifest["files"].items():
            if name not in sizes:
                problems.append(f"{name} is missing.")
            elif sizes[name] != entry["size"]:
                problems.append(f"{name} has changed: it has {sizes[name]:,} bytes, not {entry['size']:,}.")
            elif store.sha256(name) != entry["sha256"]:
                problems.append(f"{name} has changed: its SHA-256 differs.")
            advance(entry["size"])
    return problems


def total_bytes(manifest: Manifest) -> int:
    return sum(entry["size"] for entry in manifest["files"].values())
