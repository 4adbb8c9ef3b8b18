"""Checks the `trainer:` block, whose keys are those of TRL's SFTConfig."""

import dataclasses
from fnmatch import fnmatch
from typing import Any

from pydantic import TypeAdapter, ValidationError
from trl import SFTConfig

from ftrun import console
from ftrun.errors import UserError
from ftrun.settings.sources import nearest

# Keys that ftrun decides, by what to use instead.
OWNED = {
    "--output-dir": "output_dir",
    "BATCH_SIZE and GRAD_ACCUM": "per_device_* gradient_accumulation_steps auto_find_batch_size",
    "EPOCHS or --max-steps": "num_train_epochs max_steps",
    "LEARNING_RATE, WARMUP_RATIO and --scheduler": "learning_rate lr_scheduler_* warmup_steps",
    "--optimizer, WEIGHT_DECAY and --max-grad-norm": "optim optim_* weight_decay max_grad_norm",
    "--precision": "bf16* fp16*",
    "GRADIENT_CHECKPOINTING": "activation_checkpointing* gradient_checkpointing* use_cache",
    "--seed and --shuffle": "seed data_seed shuffle_dataset train_sampling_strategy dataloader_drop_last",
    "--profile": "fsdp* deepspeed use_cpu local_rank parallelism_config accelerator_config ddp_backend ddp_static*",
    "--collective-timeout": "ddp_timeout",
    "the checkpoint settings": "save_* resume_from_checkpoint enable_jit_checkpoint ignore_data_skip restore_callback*",
    "the evaluation settings": "eval_* do_* *best_model* greater_is_better *_metrics prediction_loss_only",
    "--hub-repo": "hub_* push_to_hub",
    "--trackers and --run-name": "report_to run_name",
    "the data settings": "dataset_* *packing* pad* max_length truncation_mode *_only_loss eos_token chat_template_path",
    "the model settings": "model_init_kwargs trust_remote_code router_aux_loss_coef",
    "nothing: the loss and the records of each step are fixed": (
        "loss_type label_* average_tokens_across_devices logging_strategy logging_nan_inf_filter disable_tqdm "
        "include_num_input_tokens_seen use_liger_kernel liger_kernel_config"
    ),
}


WITHOUT_EFFECT = ("dataloader_*", "remove_unused_columns", "length_column_name")


def check_trainer_block(block: dict[str, Any]) -> dict[str, Any]:
    """The block with its values typed. YAML reads 1e-8 as text, and SFTConfig checks no types."""
    fields: dict[str, Any] = {field.name: field for field in dataclasses.fields(SFTConfig) if field.init}
    checked = {}
    for key, value in block.items():
        if key not in fields:
            raise UserError(f"trainer: {key} is not an argument of SFTConfig.{nearest(key, fields)}")
        for instead, patterns in OWNED.items():
            if any(fnmatch(key, pattern) for pattern in patterns.split()):
                raise UserError(f"trainer: {key} is set by ftrun. In its place use {instead}.")
        if any(fnmatch(key, pattern) for pattern in WITHOUT_EFFECT):
            console.warn(f"trainer: {key} has no effect, as ftrun makes the batches itself.")
        try:
            checked[key] = TypeAdapter(fields[key].type).validate_python(value)
        except ValidationError as problems:
            raise UserError(f"trainer: {key}: {value!r} is not valid. {problems.errors()[0]['msg']}.") from None
    for key in ("adam_beta1", "adam_beta2"):
        if not 0 <= checked.get(key, 0) < 1:
            raise UserError(f"trainer: {key} must be at least 0 and less than 1.")
    return checked
