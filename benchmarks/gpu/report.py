"""Prints each result as it comes, and at the end what failed, what missed its target and what was not reached."""

import threading
import time
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

EXIT_FAILED, EXIT_UNFINISHED = 1, 3


class Status(StrEnum):
    OK = "ok"
    FAILED = "FAILED"
    MISSED = "MISSED"  # a speed target
    SKIPPED = "skipped"  # it cannot run on this machine
    UNFINISHED = "UNFINISHED"


class Result(NamedTuple):
    status: Status
    text: str
    details: Sequence[str] = ()


class Report:
    def __init__(self, names: Sequence[str], path: Path, began: float) -> None:
        self.names, self.path, self.began = names, path, began
        self.statuses: dict[str, Status] = {}
        self.lock = threading.Lock()
        path.write_text("")

    def say(self, text: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self.began), 60)
        line = f"{minutes}:{seconds:02} {text}"
        with self.lock, self.path.open("a") as file:
            print(line, flush=True)
            print(line, file=file)

    def add(self, name: str, result: Result) -> None:
        if name in self.names:
            self.statuses[name] = result.status
            self.say("\n        ".join([f"{result.status} {name}: {result.text}", *result.details]))

    def close(self) -> int:
        """Returns the exit code."""
        having: dict[Status, list[str]] = {status: [] for status in Status}
        for name in self.names:
            having[self.statuses.get(name, Status.UNFINISHED)].append(name)
        titles = {Status.FAILED: "Failed", Status.MISSED: "Below target", Status.UNFINISHED: "Not reached"}
        for status, title in titles.items():
            if having[status]:
                self.say(f"{title}: {' '.join(having[status])}")
        self.say(", ".join(f"{len(names)} {status.lower()}" for status, names in having.items()) + ".")
        if having[Status.FAILED]:
            return EXIT_FAILED
        return EXIT_UNFINISHED if having[Status.UNFINISHED] else 0
