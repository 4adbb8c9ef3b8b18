"""What a launcher's variables say about its profile, and the DeepSpeed config that follows."""

from collections.abc import Mapping
from typing import Any

from ftrun.errors import UserError
from ftrun.planning.plan import Plan
from ftrun.planning.profiles import ROOT, deepspeed_file, read_mapping

DEEPSPEED_FILE = "ACCELERATE_DEEPSPEED_CONFIG_FILE"


def launcher_deepspeed_config(environ: Mapping[str, str]) -> dict[str, Any] | None:
    name = environ.get(DEEPSPEED_FILE, "none")
    return None if name == "none" else read_mapping(deepspeed_file(name))


def deepspeed_config(plan: Plan, environ: Mapping[str, str]) -> dict[str, Any]:
    config = launcher_deepspeed_config(environ) or read_mapping(ROOT / "ds_configs" / f"{plan.profile}.json")
    if owned := [key for key in ("optimizer", "scheduler") if key in config]:
        raise UserError(f"the DeepSpeed config sets its own {owned[0]}. Remove that block, and use --{owned[0]}.")
    policy = {"data_types": {"grad_accum_dtype": "fp32"}, "communication_data_type": "fp32"}
    stepping = (
        "gradient_clipping",
        "gradient_accumulation_steps",
        "train_micro_batch_size_per_gpu",
        "train_batch_size",
    )
    policy |= dict.fromkeys(stepping, "auto")
    for kind in ("bf16", "fp16"):
        policy[kind] = {"enabled": "auto"} | config.get(kind, {})
    for key, value in policy.items():
        if config.get(key, value) != value and key not in ("bf16", "fp16"):
            raise UserError(f"the DeepSpeed config's {key} would change the maths. Remove it, or set it to {value}.")
    return config | policy | {"zero_force_ds_cpu_optimizer": False}


def launched_profile(environ: Mapping[str, str]) -> str | None:
    """The profile that `accelerate launch` was given. torchrun names none."""
    if environ.get("ACCELERATE_USE_FSDP") == "true":
        if environ.get("FSDP_VERSION") != "2":
            raise UserError("the launcher asks for FSDP 1. Set fsdp_version: 2 in its config.")
        for option in ("FSDP_OFFLOAD_PARAMS", "FSDP_ACTIVATION_CHECKPOINTING"):
            if environ.get(option) == "true":
                raise UserError(
                    f"the launcher sets {option.lower()}. Remove it; use zero3_offload or GRADIENT_CHECKPOINTING."
                )
        return "fsdp"
    if environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        zero = (launcher_deepspeed_config(environ) or {}).get("zero_optimization", {})
        if (stage := str(zero.get("stage", environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE")))) != "3":
            raise UserError(f"the launcher asks for ZeRO stage {stage}. Use stage 3, or the ddp or fsdp profile.")
        devices = {(zero.get(f"offload_{part}") or {}).get("device") for part in ("optimizer", "param")}
        devices |= {environ.get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{part}_DEVICE") for part in ("OPTIMIZER", "PARAM")}
        return "zero3_offload" if "cpu" in devices else "zero3"
    if "ACCELERATE_MIXED_PRECISION" in environ:
        return "ddp" if "LOCAL_RANK" in environ else "single"
    return None
