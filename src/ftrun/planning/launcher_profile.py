"""What a launcher's variables say about its profile, and the DeepSpeed config that follows."""

import math
from collections.abc import Mapping
from typing import Any

from ftrun.errors import UserError
from ftrun.planning.plan import Plan
from ftrun.planning.profiles import ROOT, deepspeed_file, read_mapping
from ftrun.settings import Settings

DEEPSPEED_FILE = "ACCELERATE_DEEPSPEED_CONFIG_FILE"


def launcher_deepspeed_config(environ: Mapping[str, str]) -> dict[str, Any] | None:
    name = environ.get(DEEPSPEED_FILE, "none")
    return None if name == "none" else read_mapping(deepspeed_file(name))


def deepspeed_config(settings: Settings, plan: Plan, hidden_size: int, environ: Mapping[str, str]) -> dict[str, Any]:
    """The profile's or the user's file, with each "auto" filled in as transformers would."""
    config = launcher_deepspeed_config(environ) or read_mapping(ROOT / "ds_configs" / f"{plan.profile}.json")
    if owned := [key for key in ("optimizer", "scheduler") if key in config]:
        raise UserError(f"the DeepSpeed config sets its own {owned[0]}. Remove that block, and use --{owned[0]}.")
    policy = {"data_types": {"grad_accum_dtype": "fp32"}, "communication_data_type": "fp32"}
    # To DeepSpeed a step is one batch; the loop tells it where that ends.
    stepping = {
        "gradient_clipping": settings.max_grad_norm,
        "gradient_accumulation_steps": 1,
        "train_micro_batch_size_per_gpu": 1,
        "train_batch_size": plan.world_size,
    }
    for key, value in (policy | dict.fromkeys(stepping, "auto")).items():
        if config.get(key, value) != value:
            raise UserError(f"the DeepSpeed config's {key} would change the maths. Remove it, or set it to {value}.")
    for kind in ("bf16", "fp16"):
        if config.get(kind, {}).get("enabled", "auto") not in ("auto", plan.precision == kind):
            raise UserError(f'the DeepSpeed config\'s {kind} contradicts {plan.precision}. Set its "enabled" to auto.')
        config[kind] = config.get(kind, {}) | {"enabled": plan.precision == kind}
    sizes = {
        "reduce_bucket_size": hidden_size**2,
        "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        "stage3_param_persistence_threshold": 10 * hidden_size,
    }
    zero = config["zero_optimization"]
    automatic = [key for key, value in zero.items() if value == "auto"]
    config["zero_optimization"] = {key: value for key, value in zero.items() if key not in automatic}
    config["zero_optimization"] |= {key: sizes[key] for key in automatic if key in sizes}
    own_optimizer = {"zero_force_ds_cpu_optimizer": False, "zero_allow_untested_optimizer": True}
    return config | policy | stepping | own_optimizer | {"steps_per_print": math.inf}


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
