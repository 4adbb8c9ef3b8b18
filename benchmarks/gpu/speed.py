"""Speed and memory. Imports and compiles happen side by side; then each trainer has the card to itself in turn."""

import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ftrun.hardware import GIB, MIB
from gpu import rivals, targets, timed_run
from gpu.machine import Machine, why_no_fp8
from gpu.processes import Deadline, OutOfTime, Task, guarded
from gpu.report import Report, Result, Status
from gpu.rivals import PEERS, REFERENCE, Rival
from gpu.shapes import TIMED
from gpu.timed_run import Measured, TimedRun
from gpu.turns import Timing
from gpu.workloads import WORKLOADS, Workload, timed_rows, write_rows
from gpu.workspace import Workspace

# What the reference loop needs of a card, and what a stub needs while it compiles.
CARD_GIB = {"8b": 75, "0.6b": 20, "experts": 75, "hybrid": 75}
STUB_GIB = {"8b": 9, "0.6b": 5, "experts": 12, "hybrid": 16}
MOST_IN_USE_BY_OTHERS = 2 * GIB
FREEING_SECONDS = 10
CPU_STEPS, CPU_SHRINK = 2, 8


def checks_of(workload: Workload) -> dict[str, str | None]:
    """Each with the check that it is compared with."""
    name = workload.name
    checks: dict[str, str | None] = {}
    if workload.variant == "qlora":
        checks[f"speed/{name}"] = f"speed/{workload.shape}-{workload.rows}"
    elif not workload.dense:  # the reference loop has no such layers
        checks[f"speed/{name}"] = None
    elif workload.variant != "full":
        checks |= {f"{REFERENCE}/{name}": None, f"speed/{name}": f"{REFERENCE}/{name}"}
    checks[f"memory/{name}"] = None
    if not workload.variant:
        checks |= {f"{peer}/{name}": f"speed/{name}" for peer in (PEERS if workload.dense else ["trl"])}
    return checks


CHECKS = {name: other for workload in WORKLOADS for name, other in checks_of(workload).items()}


def why_not(workload: Workload, machine: Machine) -> str | None:
    if machine.cards and (machine.capability < (8, 0) or machine.gib < CARD_GIB[workload.shape]):
        return f"it needs a card with bf16 and {CARD_GIB[workload.shape]} GiB"
    return why_no_fp8(machine) if workload.variant == "fp8" else None


def runnable(names: list[str], workspace: Workspace, report: Report) -> set[str]:
    """Reports the others."""
    machine, found = workspace.machine, set()
    taken = machine.card_bytes_in_use() or 0
    for workload in WORKLOADS:
        for name in filter(names.__contains__, checks_of(workload)):
            if reason := why_not(workload, machine) or rivals.why_not(name.partition("/")[0], workspace):
                report.add(name, Result(Status.SKIPPED, reason))
            elif taken > MOST_IN_USE_BY_OTHERS:
                report.add(name, Result(Status.UNFINISHED, f"another program has {taken / GIB:.0f} GiB of the card"))
            else:
                found.add(name)
    return found


def checks_of_ours(workload: Workload) -> tuple[str, str]:
    return f"speed/{workload.name}", f"memory/{workload.name}"


class Races:
    def __init__(self, names: list[str], workspace: Workspace, report: Report) -> None:
        self.workspace, self.machine, self.report = workspace, workspace.machine, report
        self.checks = runnable(names, workspace, report)
        self.workloads = [
            workload if self.machine.cards else replace(workload, steps=CPU_STEPS)
            for workload in WORKLOADS
            if self.checks.intersection(checks_of(workload))
        ]
        self.ours = [workload for workload in self.workloads if self.checks.intersection(checks_of_ours(workload))]
        self.references = self.rivals_of(REFERENCE)
        self.peers = [rival for peer in PEERS for rival in self.rivals_of(peer)]
        self.runs: list[TimedRun] = []
        self.timings: dict[str, Timing] = {}  # by check

    def rivals_of(self, trainer: str) -> list[Rival]:
        """Workloads on one model share a process, which then loads it once."""
        groups: dict[tuple[str, str], list[Workload]] = defaultdict(list)
        for workload in self.workloads:
            if f"{trainer}/{workload.name}" in self.checks:
                groups[workload.shape, workload.variant].append(workload)
        return [Rival(trainer, group, self.workspace) for group in groups.values()]

    def write_inputs(self, deadline: Deadline) -> None:
        from gpu.models import write_large

        workspace, shapes = self.workspace, TIMED[self.machine.device]
        for name in {workload.shape for workload in self.workloads}:
            folder, stub = workspace.model(name), workspace.model(f"{name}-stub")
            write_large(folder, stub, shapes[name], self.machine.cores, deadline)
        shrink = 1 if self.machine.cards else CPU_SHRINK
        for workload in self.workloads:
            rows = timed_rows(workload.rows, workload.steps, shapes[workload.shape]["vocab_size"], shrink)
            write_rows(workspace.rows(workload.name), rows)

    def start_waiting(self) -> None:
        self.runs = [TimedRun(self.workspace, workload) for workload in self.ours]

    def warm_ups(self) -> list[Task]:
        def gib(workload: Workload) -> float:
            return STUB_GIB[workload.shape] if self.machine.cards else 1.5

        tasks = [Task(rival.checks[0], rival.get_ready, gib=gib(rival.workloads[0])) for rival in self.references]
        compiled = [workload for workload in self.ours if workload.variant != "full"]
        return tasks + [Task(f"speed/{each.name}", partial(self.warm_up, each), gib=gib(each)) for each in compiled]

    def imports(self) -> list[Task]:
        return [Task(peer.checks[0], peer.get_ready) for peer in self.peers]

    def warm_up(self, workload: Workload, deadline: Deadline) -> None:
        """Fills the compile cache. If this fails, so will the timed run, which says why."""
        stub, folder = self.workspace.model(f"{workload.shape}-stub"), self.workspace.folder(f"warm-up/{workload.name}")
        process = timed_run.start(self.workspace, workload, stub, folder)
        try:
            deadline.wait_until(lambda: process.ended or timed_run.steps_done(process) >= workload.steps)
        finally:
            process.end()

    def take_turns(self, deadline: Deadline, last: list[Task]) -> None:
        # The references first: each holds a CUDA context until it is done.
        turns = [Task(rival.checks[0], partial(self.time_rival, rival)) for rival in self.references]
        for run in self.runs:
            name = next(name for name in checks_of_ours(run.workload) if name in self.checks)
            turns.append(Task(name, partial(self.time_ours, run)))
        turns += [Task(peer.checks[0], partial(self.time_rival, peer)) for peer in self.peers]
        for turn in turns + last:
            if deadline.passed:
                raise OutOfTime
            before = self.machine.card_bytes_in_use()
            guarded(turn, self.report, deadline)
            self.wait_for_card(before)

    def wait_for_card(self, before: int | None) -> None:
        """The driver frees a process's memory some time after the process seems to have gone."""
        if before is not None:
            with suppress(OutOfTime):
                patience = Deadline(time.monotonic(), FREEING_SECONDS)
                patience.wait_until(lambda: (self.machine.card_bytes_in_use() or 0) <= before + 64 * MIB)

    def time_ours(self, run: TimedRun, deadline: Deadline) -> None:
        speed, memory = checks_of_ours(run.workload)
        try:
            measured = run.measure(deadline)
        finally:
            run.process.end()
        if not measured:
            self.report.add(speed, run.process.failure())
            self.report.add(memory, run.process.failure())
            return
        self.timings[speed] = measured.timing
        if speed in CHECKS:
            self.report.add(speed, self.speed_of(speed, run.workload, measured))
        self.report.add(memory, self.memory_of(measured))

    def speed_of(self, name: str, workload: Workload, measured: Measured) -> Result:
        qlora = workload.variant == "qlora"
        if theirs := self.timings.get(CHECKS[name] or ""):
            whose, target = ("its LoRA", targets.QLORA_OF_LORA) if qlora else ("the reference", targets.OF_REFERENCE)
            result = targets.judge_speed(measured.timing, theirs, whose, target, on_gpu=bool(self.machine.cards))
        elif not CHECKS[name]:
            result = Result(Status.OK, targets.described(measured.timing))
        else:
            result = Result(Status.UNFINISHED, f"{targets.described(measured.timing)}, with no {CHECKS[name]}")
        run = measured.run
        details = [run.plan_in_words(), *run.notes, *result.details]
        if off := run.off(run.planned_paths()):
            return Result(Status.FAILED, result.text, [*details, f"These paths should be on: {', '.join(off)}."])
        return result._replace(details=details)

    def memory_of(self, measured: Measured) -> Result:
        record = measured.run.record
        if restart := record["starts"][-1]["reason"]:
            return Result(Status.FAILED, f"it had to restart: {restart}")
        if not self.machine.cards:
            return Result(Status.SKIPPED, "it reads a card's memory; benchmarks/memory.py checks a CPU's")
        if measured.peak_bytes is None:
            return Result(Status.UNFINISHED, "nvidia-smi did not say how much of the card is in use")
        return targets.judge_memory(record["estimated_peak_bytes"], measured.peak_bytes)

    def time_rival(self, rival: Rival, deadline: Deadline) -> None:
        try:
            for timing in rival.take_turn(deadline):
                name = f"{rival.trainer}/{timing.workload}"
                self.timings[name] = timing
                self.report.add(name, self.rival_result(name, rival.trainer, timing))
            assert rival.process
            for name in rival.checks:
                if name not in self.timings:
                    # A peer that cannot run here says nothing about ftrun.
                    status = Status.FAILED if rival.trainer == REFERENCE else Status.UNFINISHED
                    self.report.add(name, rival.process.failure()._replace(status=status))
        finally:
            if rival.process:
                rival.process.end()

    def rival_result(self, name: str, trainer: str, timing: Timing) -> Result:
        if trainer == REFERENCE:
            return Result(Status.OK, targets.described(timing))
        if ours := self.timings.get(CHECKS[name] or ""):
            return targets.judge_speed(ours, timing, trainer, targets.OF_A_PEER, on_gpu=bool(self.machine.cards))
        return Result(Status.UNFINISHED, f"{targets.described(timing)}, with no {CHECKS[name]}")
