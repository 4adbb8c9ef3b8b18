"""Decides from their names which of a dataset's files are for training, and which must be kept from it."""

import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import NamedTuple

import yaml

from ftrun.data.readers.reading import SUFFIXES, suffix_of
from ftrun.errors import UserError

# The Hub's own words for its three splits.
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
NOT_DATA = re.compile(
    r"(^|/)(\.|__)|(^|/)((readme|licen[cs]e|notice|changelog|citation|requirements)([-_.][^/]*)?\.txt|cache-\w+\.arrow"
    r"|(dataset_infos?|dataset_dict|state|config|manifest|croissant)\.json|metadata\.\w+)$",
    re.IGNORECASE,
)


class SplitFiles(NamedTuple):
    wanted: list[str]
    validation: list[str]
    left_out: list[str]


def split_of(name: str) -> str:
    """A folder named for a split decides; otherwise the last such word in the path. "" if there is none."""
    folders = [part for part in name.lower().split("/")[:-1] if part in SPLIT_WORDS]
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    found = [word for word in folders or words if word in SPLIT_WORDS]
    return SPLIT_WORDS[found[-1]] if found else ""


def choose(
    source: str,
    names: list[str],
    read_card: Callable[[], str],
    *,
    config: str | None = None,
    split: str | None = None,
    held_out: bool = False,
    by_pattern: bool = False,
) -> SplitFiles:
    """`names` are relative to `source`. With `held_out`, the wanted files are for evaluation."""
    data = sorted((n for n in names if suffix_of(n) in SUFFIXES and not NOT_DATA.search(n)), key=_natural)
    if not data:
        raise UserError(f"{source} holds no data files. ftrun reads {', '.join(SUFFIXES)}, also gzipped.")
    groups = _from_card(source, read_card(), config, data) if "README.md" in names else None
    declared = groups is not None
    if groups is None:
        if config:
            data = [name for name in data if config in name.split("/")[:-1]]
            if not data:
                raise UserError(f"--dataset-config: {source} has no configuration or folder named {config}.")
        groups = _from_names(data, is_snapshot="README.md" in names)
    validation = next((files for name, files in groups.items() if SPLIT_WORDS.get(name) == "validation"), [])
    if split:
        word = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
        by_name = [name for name in data if word.search(name) and split_of(name) in ("", split_of(split) or "train")]
        wanted = groups.get(split) or ([] if declared else by_name)
    elif held_out and validation:
        wanted = validation
    elif len(groups) == 1 and (held_out or by_pattern or split_of(*groups) in ("", "train")):
        (wanted,) = groups.values()
    elif held_out:
        wanted = []
    else:
        wanted = groups.get("train") or groups.get("", [])
    if not wanted:
        advice = "Give the held-out files themselves" if held_out else "Choose one with --dataset-split"
        found = ", ".join(name or "unnamed" for name in groups)
        raise UserError(
            f"{source} has no {split or ('validation' if held_out else 'train')} split, only: {found}.\n{advice}."
        )
    taken = set(wanted)
    validation = [name for name in validation if name not in taken]
    considered = [name for files in groups.values() for name in files] if declared else data
    used = taken.union(validation)
    return SplitFiles(wanted, validation, [name for name in considered if name not in used])


def _natural(name: str) -> list[str | tuple[int, str]]:
    return [(int(part), part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _from_names(data: list[str], *, is_snapshot: bool) -> dict[str, list[str]]:
    if is_snapshot:
        data = [name for name in data if name.startswith("data/")] or data
    # Text files beside tables are notes, and a table in a second format is a copy.
    data = [name for name in data if suffix_of(name) != ".txt"] or data
    by_stem: dict[PurePosixPath, str] = {}
    for name in data:
        by_stem.setdefault(PurePosixPath(name.removesuffix(".gz")).with_suffix(""), name)
    groups: dict[str, list[str]] = {}
    for name in by_stem.values():
        groups.setdefault(split_of(name), []).append(name)
    return groups


def _from_card(source: str, card: str, config: str | None, data: list[str]) -> dict[str, list[str]] | None:
    """The splits that the YAML at the top of a Hub dataset's README declares, if it declares any."""
    front = re.match(r"\s*---\s*\n(.*?)\n---", card, re.DOTALL)
    try:
        metadata = yaml.safe_load(front[1]) if front else None
        if not isinstance(metadata, dict) or not metadata.get("configs"):
            return None
        configs = {str(entry.get("config_name", "default")): entry for entry in metadata["configs"]}
        defaults = [name for name, entry in configs.items() if entry.get("default") or name == "default"]
        if len(configs) == 1:
            defaults = list(configs)
        name = config or next(iter(defaults), None)
        if name not in configs:
            problem = f"has no configuration named {name}" if name else "has several configurations"
            raise UserError(f"{source} {problem}.\nChoose one with --dataset-config: {', '.join(configs)}.")
        folder = f"{configs[name]['data_dir'].strip('/')}/" if configs[name].get("data_dir") else ""
        entries = configs[name].get("data_files") or "**"
        if isinstance(entries, dict):
            entries = [{"split": split, "path": path} for split, path in entries.items()]
        if isinstance(entries, str) or isinstance(entries[0], str):
            return _from_names(_matching(data, folder, entries), is_snapshot=False)
        return {str(entry["split"]): _matching(data, folder, entry["path"]) for entry in entries}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise UserError(f"{source}: the configs in README.md cannot be read.\nGive the data files instead.") from None


def _matching(data: list[str], folder: str, patterns: str | list[str]) -> list[str]:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return matching(data, *(folder + pattern.removeprefix("./") for pattern in patterns))


def matching(names: list[str], *patterns: str) -> list[str]:
    from fsspec.utils import glob_translate

    expression = re.compile("|".join(glob_translate(re.sub(r"(?<=[^/])\*\*|\*\*(?=[^/])", "*", p)) for p in patterns))
    return [name for name in names if expression.match(name)]
