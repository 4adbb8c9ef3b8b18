"""The trainers that ftrun is timed beside, each a process that gets ready early and then waits for its turn."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from gpu import turns
from gpu.processes import Deadline, OutOfTime, Process
from gpu.workloads import Workload
from gpu.workspace import Workspace

REFERENCE = "reference"
OPTIONAL_PACKAGES = {"liger": "liger_kernel", "unsloth": "unsloth"}
PEERS = ("trl", *OPTIONAL_PACKAGES)


def why_not(trainer: str, workspace: Workspace) -> str | None:
    if trainer not in OPTIONAL_PACKAGES:
        return None
    if not workspace.machine.cards:
        return "its kernels need a GPU"
    packed_apart = trainer == "unsloth" and workspace.unsloth_paths
    return None if packed_apart or find_spec(OPTIONAL_PACKAGES[trainer]) else "it is not installed"


@dataclass
class Rival:
    """One trainer and one model."""

    trainer: str
    workloads: list[Workload]
    workspace: Workspace
    process: Process | None = None

    @property
    def checks(self) -> list[str]:
        return [f"{self.trainer}/{workload.name}" for workload in self.workloads]

    def get_ready(self, deadline: Deadline) -> None:
        workspace, first = self.workspace, self.workloads[0]
        folder = workspace.folder(self.checks[0])
        job = turns.Job(
            trainer=self.trainer,
            device=workspace.machine.device,
            model=str(workspace.model(first.shape)),
            stub=str(workspace.model(f"{first.shape}-stub")),
            fp8=first.variant == "fp8",
            rows={workload.name: str(workspace.rows(workload.name)) for workload in self.workloads},
        )
        (folder / turns.JOB).write_text(json.dumps(job))
        variables = {"TORCHINDUCTOR_CACHE_DIR": str(workspace.cache / self.trainer)}
        # As ftrun has it. Without it they would lose time to fragmentation on a full card.
        variables["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        if self.trainer == "unsloth" and workspace.unsloth_paths:
            variables["PYTHONPATH"] = os.pathsep.join(map(str, workspace.unsloth_paths))
        module = "gpu.reference" if self.trainer == REFERENCE else "gpu.peer"
        self.process = process = workspace.python(["-m", module], folder / "train.log", variables)
        try:
            deadline.wait_until(lambda: process.ended or (folder / turns.READY).exists())
        except OutOfTime:
            # It could be at work on the card during another's turn, so it starts again in its own.
            process.end()
            self.process = None
            raise

    def take_turn(self, deadline: Deadline) -> Iterator[turns.Timing]:
        if not self.process:
            self.get_ready(deadline)
        process, seen = self.process, 0
        assert process
        folder = process.log.parent
        (folder / turns.GO).touch()
        while seen < len(self.workloads):
            deadline.wait_until(lambda seen=seen: process.ended or turns.timings_in(folder)[seen:])
            if not (new := turns.timings_in(folder)[seen:]):
                break
            yield new[0]
            seen += 1
