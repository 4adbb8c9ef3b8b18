"""What the check and another trainer's process tell each other, through files in that process's folder."""

import json
import os
import time
from pathlib import Path
from typing import NamedTuple, NoReturn, TypedDict

JOB, READY, GO, TIMINGS = "job.json", "ready", "go", "timings.jsonl"


class Job(TypedDict):
    trainer: str
    device: str
    model: str
    stub: str  # the model's first layers
    fp8: bool
    rows: dict[str, str]  # by workload


class Timing(NamedTuple):
    workload: str
    tokens_per_second: float
    first_loss: float


def read_job() -> Job:
    return json.loads(Path(JOB).read_text())


def wait_for_turn() -> None:
    parent = os.getppid()
    Path(READY).touch()
    while not Path(GO).exists():
        if os.getppid() != parent:
            raise SystemExit("The check has gone.")
        time.sleep(0.05)


def tell(timing: Timing) -> None:
    with Path(TIMINGS).open("a") as file:
        file.write(json.dumps(timing) + "\n")


def timings_in(folder: Path) -> list[Timing]:
    lines = (folder / TIMINGS).read_text().split("\n")[:-1] if (folder / TIMINGS).exists() else []
    return [Timing(*json.loads(line)) for line in lines]


def leave() -> NoReturn:
    """Python's own shutdown would keep the card from the next in turn for seconds."""
    os._exit(0)
