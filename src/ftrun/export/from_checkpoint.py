"""A servable model from a checkpoint alone, in one process, with neither the data nor the run's hardware."""

import json
import tempfile
from pathlib import Path
from typing import Any

from ftrun import publishing, records
from ftrun.checkpoints.identity import fingerprint
from ftrun.checkpoints.resume import open_checkpoint
from ftrun.checkpoints.store import PROGRESS, Damaged
from ftrun.errors import UserError
from ftrun.model.files import load_config, load_tokenizer, model_folder
from ftrun.settings import Settings
from ftrun.settings.checks import require_source
from ftrun.settings.sources import load_settings

# These belong to the run's own machine and destination.
NOT_CARRIED_OVER = ("hub_repo", "work_dir", "cache_dir", "checkpoint_dir", "hub_kernels")


def export_checkpoint(location: str, changes: dict[str, Any]) -> int:
    """`changes` are settings that replace the run's. Returns the step."""
    checkpoint = open_checkpoint(location)
    record = checkpoint.record
    stored = {name: value for name, value in record["settings"].items() if name not in NOT_CARRIED_OVER}
    settings = load_settings(environ={}, **stored | changes)
    require_same_base(settings, record)
    publishing.check_destination(settings, ours=False)

    from ftrun.checkpoints.shards import ShardReader, StoredWeights
    from ftrun.data import TrainedFormat
    from ftrun.export import TrainedModel, export_model

    trained_format = TrainedFormat(**record["format"])
    settings.cache_folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=settings.cache_folder) as downloads:
        try:
            progress = json.loads(checkpoint.checked_file(PROGRESS, Path(downloads)).read_bytes())
            trained = TrainedModel(
                settings=settings,
                weights=StoredWeights(ShardReader(checkpoint, Path(downloads))),
                adapter_config=record["adapter_config"],
                vocab_rows=record["vocab_rows"],
                tokenizer=trained_tokenizer(settings, trained_format.chat_template),
                format=trained_format,
                probe=None,
                room_to_reload=False,
                run_id=record["run_id"],
                step=checkpoint.step,
                history=progress["history"],
                evaluations=progress["evaluations"],
                summary=records.summary_of(record, progress["history"]),
            )
            export_model(trained, settings.local_output)
        except Damaged as problem:
            raise UserError(f"{checkpoint.location} is damaged: {problem}. Export an earlier one.") from None
    publishing.deliver(settings)
    return checkpoint.step


def require_same_base(settings: Settings, record: dict[str, Any]) -> None:
    require_source("the run's base model (give it with --model-dir)", settings.model_dir)
    if fingerprint(model_folder(settings), "config.json") != record["identity"]["model"]:
        raise UserError(f"{settings.model_dir} is not the base that this run trained. Give that one with --model-dir.")


def trained_tokenizer(settings: Settings, chat_template: str | None) -> Any:
    from ftrun.data.chat.formatting import add_tokens

    tokenizer = load_tokenizer(settings)
    add_tokens(tokenizer, settings, getattr(load_config(settings).get_text_config(), "eos_token_id", None))
    tokenizer.chat_template = chat_template
    return tokenizer
