"""The command that starts this node's ranks. It spells out the plan, so it also works when pasted."""

import os
import socket
import sys
from pathlib import Path

from ftrun.planning.placement import Placement
from ftrun.planning.plan import Plan
from ftrun.planning.profiles import ENGINES, accelerate_file, deepspeed_file, read_mapping
from ftrun.settings import PROFILES, Settings
from ftrun.settings.sources import as_flags

DEFAULT_HEAD_PORT = 29500


def head_of(settings: Settings, nodes: int) -> tuple[str, int]:
    if nodes > 1:
        return settings.head_address or "HEAD_ADDRESS", settings.head_port or DEFAULT_HEAD_PORT
    return "127.0.0.1", settings.head_port or free_port()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch_command(settings: Settings, plan: Plan, cores: int, *, torchrun: bool = False) -> list[str]:
    return [*launcher_command(settings, placement_of(plan), cores, torchrun=torchrun), *worker_flags(settings, plan)]


def placement_of(plan: Plan) -> Placement:
    return Placement(plan.profile, plan.world_size, plan.nodes, plan.reason)


def launcher_command(settings: Settings, placement: Placement, cores: int, *, torchrun: bool) -> list[str]:
    """All but the worker's flags."""
    profile, ranks, nodes, _ = placement
    own_file = Path(settings.profile) if settings.profile and settings.profile not in PROFILES else None
    address, port = head_of(settings, nodes)
    if torchrun and not own_file:
        launcher = [*program("torchrun", "torch.distributed.run"), "--nnodes", nodes]
        launcher += ["--nproc-per-node", ranks // nodes, "--node-rank", settings.node_rank or 0]
        launcher += ["--master-addr", address, "--master-port", port]
    else:
        file = own_file or accelerate_file(profile)
        launcher = [*program("accelerate", "accelerate.commands.accelerate_cli"), "launch", "--config_file", file]
        launcher += ["--num_processes", ranks, "--num_machines", nodes]
        launcher += ["--num_cpu_threads_per_process", threads_per_rank(placement, cores)]
        if ENGINES[profile] != "none":
            launcher += ["--main_process_port", port]
        if nodes > 1:
            launcher += ["--machine_rank", settings.node_rank or 0, "--main_process_ip", address, "--same_network"]
        config = read_mapping(file)
        if config["distributed_type"] == "MULTI_CPU":
            launcher += ["--multi_gpu"]  # or Accelerate starts one process, whatever it is asked for
        if ENGINES[profile] == "deepspeed":
            launcher += ["--deepspeed_multinode_launcher", "standard"]
            if name := config["deepspeed_config"].get("deepspeed_config_file"):
                launcher += ["--deepspeed_config_file", deepspeed_file(name, file)]
    if nodes > 1:
        conf = "--rdzv-conf" if torchrun and not own_file else "--rdzv_conf"
        launcher += [conf, f"timeout={int(settings.join_timeout) + 60}"]
    return [*map(str, launcher), "-m", "ftrun.worker"]


def worker_flags(settings: Settings, plan: Plan) -> list[str]:
    choices = {
        "profile": plan.profile,
        "num_processes": plan.world_size,
        "precision": plan.precision,
        "global_batch_size": plan.global_batch_size,
        "micro_batch_tokens": plan.micro_batch_tokens,
        "recompute_layers": plan.recompute_layers,
    }
    # These are the launcher's business, or done by the time that it starts.
    spent = dict.fromkeys(("node_rank", "head_address", "head_port", "gradient_checkpointing"))
    return as_flags(settings.model_copy(update=choices | spent | {"rebuild_cache": False}))


def threads_per_rank(placement: Placement, cores: int) -> str:
    """Both launchers would give every rank one thread."""
    return os.environ.get("OMP_NUM_THREADS") or str(max(1, cores * placement.nodes // placement.ranks))


def program(script: str, module: str) -> list[object]:
    """From ftrun's own environment, which need not be on PATH."""
    path = Path(sys.executable).with_name(script)
    return [path] if path.is_file() else [sys.executable, "-m", module]
