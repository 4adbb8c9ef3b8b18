"""The real `ftrun train` on a workload, timed and measured from outside."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpu.processes import Deadline, Process
from gpu.runs import Run, read_run
from gpu.turns import Timing
from gpu.workloads import EXAMPLES_A_STEP, LEARNING_RATE, LORA_ALPHA, LORA_DROPOUT, LORA_RANK, Workload
from gpu.workspace import Workspace

# The plan should be that of a long run. It is ended once it has been timed, and before its first checkpoint.
SETTINGS = (
    f"--precision bf16 --profile single --global-batch-size {EXAMPLES_A_STEP} --no-shuffle --max-steps 100000 "
    f"--save-steps 100000 --scheduler constant --warmup-ratio 0 --learning-rate {LEARNING_RATE}"
)
ADAPTER = f"--lora-rank {LORA_RANK} --lora-alpha {LORA_ALPHA} --lora-dropout {LORA_DROPOUT} --compile"
VARIANTS = {
    "": f"--method lora {ADAPTER}",
    "fp8": f"--method lora {ADAPTER} --fp8",
    "qlora": f"--method qlora {ADAPTER}",
    "full": "--method full --no-compile",  # for the estimate of the eager path
}
STEP_POLL_SECONDS = 0.002


@dataclass(frozen=True)
class Measured:
    run: Run
    timing: Timing
    peak_bytes: int | None  # on the card, with the CUDA context


def start(workspace: Workspace, workload: Workload, model: Path, folder: Path, stdout: int | None = None) -> Process:
    flags = [*SETTINGS.split(), *VARIANTS[workload.variant].split()]
    flags += ["--model-dir", model, "--dataset-dir", workspace.rows(workload.name)]
    return workspace.train(flags, folder / "train.log", stdout=stdout)


def steps_done(process: Process) -> int:
    try:
        return (process.log.parent / "out/run/metrics.jsonl").read_bytes().count(b"\n")
    except FileNotFoundError:
        return 0


def full_pipe() -> tuple[int, int]:
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, bytes(4096))
    os.set_blocking(writer, True)
    return reader, writer


class TimedRun:
    """Starts at once, while the card is empty, so that it plans for all of it and imports beside the others.

    ftrun prints its command just before its rank gets to work. Its stdout is a full pipe, so there it waits its turn.
    """

    def __init__(self, workspace: Workspace, workload: Workload) -> None:
        self.machine, self.workload = workspace.machine, workload
        self.gate, stdout = full_pipe()
        folder = workspace.folder(f"speed/{workload.name}")
        self.process = start(workspace, workload, workspace.model(workload.shape), folder, stdout)
        os.close(stdout)

    def measure(self, deadline: Deadline) -> Measured | None:
        """None if the run ended by itself."""
        assert not steps_done(self.process), "it did not wait for its turn, so it has shared the card"
        steps, used = self.workload.steps, [self.machine.card_bytes_in_use()]
        os.read(self.gate, 2**20)

        def sampled_until_half_way() -> bool:
            used.append(self.machine.card_bytes_in_use())
            return self.process.ended or steps_done(self.process) >= steps // 2

        # Asking the driver could slow the timed steps. They repeat the first ones, and torch keeps what it reserved.
        deadline.wait_until(sampled_until_half_way)
        first, began = self.wait_for_step(steps, deadline)
        last, ended = self.wait_for_step(first + steps, deadline)
        used.append(self.machine.card_bytes_in_use())
        if self.process.ended:
            return None
        self.process.end()

        run = read_run(self.process)
        timed = run.steps[first:last]
        # Its own clock is the slower one only if a step was noticed late.
        seconds = max(ended - began, sum(step["step_seconds"] for step in timed))
        timing = Timing(self.workload.name, sum(step["tokens"] for step in timed) / seconds, run.steps[0]["loss"])
        return Measured(run, timing, None if None in used else max(used) - used[0])

    def wait_for_step(self, step: int, deadline: Deadline) -> tuple[int, float]:
        deadline.wait_until(lambda: self.process.ended or steps_done(self.process) >= step, STEP_POLL_SECONDS)
        return steps_done(self.process), time.monotonic()
