"""Loads an output of any save mode, or a plain model, with the libraries' own loaders."""

from pathlib import Path
from typing import Any

from ftrun.export.merge import read_adapter, rows_needed
from ftrun.export.metadata import GENERATION
from ftrun.export.stored import StoredModel
from ftrun.settings import Settings


def load_model(base: Path, adapter: Path | None, settings: Settings, *, device: str, dtype: Any) -> Any:
    from transformers import AutoModelForCausalLM, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(
        base, dtype=dtype, device_map=device, trust_remote_code=settings.trust_remote_code
    )
    if adapter is not None:
        from peft import PeftModel

        rows = rows_needed(StoredModel(base, settings, quick=True), *read_adapter(adapter))
        if rows != len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(rows)
        if (adapter / GENERATION).is_file():
            model.generation_config = GenerationConfig.from_pretrained(adapter)
        model = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    return model.eval()


def quiet_libraries() -> None:
    """Their progress bars would put control codes into logs."""
    from transformers.utils import logging

    logging.disable_progress_bar()
