"""Settings and the plan as TRL's SFTConfig, with the user's `trainer:` block on top."""

import dataclasses
import os
from fnmatch import fnmatch
from typing import Any

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from pydantic import TypeAdapter, ValidationError
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import SFTConfig

from ftrun import console
from ftrun.errors import UserError
from ftrun.launching.profiles import deepspeed_config
from ftrun.planning.plan import Plan
from ftrun.settings import Settings
from ftrun.settings_sources import nearest
from ftrun.training import compiling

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


def forget_engine() -> None:
    """Or transformers would try to shard the next model that this process opens, which is the export's."""
    unset_hf_deepspeed_config()
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    AcceleratorState._reset_state(reset_partial_state=True)


def make_arguments(settings: Settings, plan: Plan, steps: int, *, unused_parameters: bool) -> SFTConfig:
    """Needs the process group, and must follow the model's loading, which ZeRO-3's config would take over."""
    for name in [name for name in os.environ if name.startswith(("ACCELERATE_", "FSDP_"))]:
        # The launcher's choices are in the plan by now, and torchrun must end up with the same.
        if not name.startswith(("ACCELERATE_DEEPSPEED_CONFIG", "ACCELERATE_DYNAMO", "ACCELERATE_CPU_AFF")):
            del os.environ[name]
    block = {key: value for key, value in check_trainer_block(settings.trainer).items() if key not in compiling.OPTIONS}
    options: dict[str, Any] = {
        "output_dir": str(settings.local_output / "run"),
        # One Trainer batch is a whole step, which `training_step` takes in micro-batches.
        "per_device_train_batch_size": 1,
        "max_steps": steps,
        "learning_rate": settings.peak_learning_rate,
        "lr_scheduler_type": "constant",
        "weight_decay": settings.weight_decay,
        "max_grad_norm": settings.max_grad_norm,
        "seed": settings.seed,
        "use_cpu": plan.device == "cpu",
        # Autocast is the scorer's. Accelerate is told only what needs a loss scale or DeepSpeed's own types.
        "bf16": plan.precision == "bf16" and plan.engine == "deepspeed",
        "fp16": plan.precision == "fp16",
        "activation_checkpointing": False,
        "router_aux_loss_coef": 0.0,
        "dataset_kwargs": {"skip_prepare_dataset": True},
        "save_strategy": "no",
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "report_to": [],  # trackers.py adds its own
        "ddp_find_unused_parameters": unused_parameters,
        "ddp_broadcast_buffers": False,
    }
    if plan.engine == "fsdp":
        options |= {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "FULL_STATE_DICT"}}
    if plan.engine == "deepspeed":
        options["deepspeed"] = deepspeed_config(plan, os.environ)
    os.environ.pop("ACCELERATE_DEEPSPEED_CONFIG_FILE", None)
    try:
        arguments = SFTConfig(**options | block | {"logging_steps": 1})
    except ValueError as problem:
        raise UserError(f"trainer: {problem}") from None
    # Or the Trainer would spread a lone rank over every GPU that it sees, which TRL refuses.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    if plan.engine == "deepspeed":
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    if plan.engine == "fsdp" and plan.device == "cpu":
        # The CPU bridge: Accelerate shards only what it takes for GPUs. The device stays the CPU.
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
    return arguments
