"""Settings and the plan as TRL's SFTConfig, with the user's `trainer:` block on top."""

import os
from typing import Any

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import SFTConfig

from ftrun.errors import UserError
from ftrun.forward import compiling
from ftrun.planning.launcher_profile import deepspeed_config
from ftrun.planning.plan import Plan
from ftrun.settings import Settings
from ftrun.settings.trainer_block import check_trainer_block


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
