"""Runs a trial on the ranks that the doctor was given: by flags, by torchrun, by Kubeflow or by srun."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

from ftrun.errors import FtrunError, UserError
from ftrun.planning.hardware import Hardware, slurm_number
from ftrun.settings import Settings

DEFAULT_PORT = 29500
START_UP_SECONDS = 60
ANSWER = "ftrun-doctor: "

Environment = dict[str, str]


class Ranks(NamedTuple):
    total: int
    here: list[Environment]  # the variables of each rank that this process starts
    first_on_node: bool = True

    def meeting_at(self, address: str, port: int) -> "Ranks":
        # Under torchrun the last variable would make rank zero wait for a store that nobody starts.
        head = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "False"}
        return self._replace(here=[rank | head for rank in self.here])


def given_ranks(settings: Settings, hardware: Hardware) -> Ranks:
    if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
        return Ranks(int(os.environ.get("WORLD_SIZE", 1)), [{}], os.environ.get("LOCAL_RANK", "0") == "0")
    tasks = slurm_number("SLURM_STEP_NUM_TASKS")
    nodes = settings.nodes or int(os.environ.get("PET_NNODES", "0").rpartition(":")[2]) or max(tasks, 1)
    index = settings.node_rank or int(os.environ.get("PET_NODE_RANK", 0)) or slurm_number("SLURM_PROCID")
    address = settings.head_address or os.environ.get("PET_MASTER_ADDR")
    port = settings.head_port or int(os.environ.get("PET_MASTER_PORT", 0))
    if nodes == 1:
        # Two CPU ranks show that ranks can talk at all; two on one GPU would not start.
        each = settings.num_processes or (hardware.devices_per_node if hardware.device == "cuda" else 2)
        return local_ranks(each)
    if not address and tasks:
        address = answer_of(["scontrol", "show", "hostnames", os.environ.get("SLURM_STEP_NODELIST", "")]).split()[0]
        port = port or 20000 + slurm_number("SLURM_JOB_ID") % 10000
    if not address:
        raise UserError("--nodes needs --head-address, and the same command on each node with its --node-rank.")
    if tasks > slurm_number("SLURM_STEP_NUM_NODES"):
        local = slurm_number("SLURM_LOCALID")
        ranks = Ranks(tasks, [variables(index, local, tasks)], local == 0)
    else:
        each = settings.num_processes // nodes if settings.num_processes else hardware.devices_per_node
        ranks = Ranks(nodes * each, [variables(index * each + local, local, nodes * each) for local in range(each)])
    return ranks.meeting_at(address, port or DEFAULT_PORT)


def local_ranks(count: int) -> Ranks:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address, port = probe.getsockname()
    return Ranks(count, [variables(rank, rank, count) for rank in range(count)]).meeting_at(address, port)


def variables(rank: int, local_rank: int, total: int) -> Environment:
    return {"RANK": str(rank), "LOCAL_RANK": str(local_rank), "WORLD_SIZE": str(total)}


def run_trial(name: str, ranks: Ranks, seconds: float) -> str:
    """The trial's answer, or an FtrunError with the last words of the first rank that failed."""
    command = [sys.executable, "-m", "ftrun.doctor.trials", name, str(seconds)]
    # DeepSpeed looks for ninja on the PATH, where an environment that was not activated is missing.
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"}
    with ExitStack() as stack:
        children = {}
        for rank in ranks.here:
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            child = stack.enter_context(subprocess.Popen(command, env=os.environ | path | rank, stdout=log, stderr=log))
            stack.callback(child.kill)
            children[child] = log
        deadline = time.monotonic() + seconds + START_UP_SECONDS
        while True:
            codes = [child.poll() for child in children]
            for code, log in zip(codes, children.values(), strict=True):
                if code:
                    raise FtrunError(last_words(log, "Error") or f"the trial ended with exit code {code}")
            if None not in codes:
                return last_words(log, ANSWER).removeprefix(ANSWER)
            if time.monotonic() > deadline:
                raise FtrunError(f"no answer in {seconds + START_UP_SECONDS:.0f} s")
            time.sleep(0.1)


def last_words(log: IO[str], containing: str) -> str:
    log.seek(0)
    return next((line.strip() for line in reversed(log.readlines()) if containing in line), "")


def answer_of(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired) as problem:
        raise FtrunError(f"{command[0]} did not answer: {problem}") from None
    if result.returncode:
        reason = (result.stderr.strip() or result.stdout.strip()).partition("\n")[0]
        raise FtrunError(f"{command[0]} failed: {reason}")
    return result.stdout.strip()
