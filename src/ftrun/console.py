"""What the user reads: tidy on a terminal, plain timestamped lines in a log. Messages go to stderr."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LOG_LINES = 10

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_prefix = ""
_muted = False


class Advance(Protocol):
    def __call__(self, amount: int = 1, detail: str = "") -> None: ...


def configure(*, stream: TextIO | None = None, prefix: str = "", muted: bool = False) -> None:
    """Send messages to `stream`, or stderr. A muted process says only what is forced."""
    global _prefix, _muted
    _console.file = stream  # type: ignore[assignment]
    _prefix, _muted = prefix, muted


def on_terminal() -> bool:
    return _console.file.isatty()


def say(text: str, *, style: str = "", force: bool = False) -> None:
    if _muted and not force:
        return
    if on_terminal():
        _console.print(text, style=style or None)
    else:
        stamp = time.strftime("%Y-%m-%d %H:%M:%S")
        _console.file.write("".join(f"{stamp} {_prefix}{line}\n" for line in text.split("\n")))
        _console.file.flush()


def warn(text: str) -> None:
    say(f"warning: {text}", style="yellow")


def error(text: str) -> None:
    sys.stdout.flush()
    _console.file.write("error: " + text.replace("\n", "\n       ") + "\n")
    _console.file.flush()


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


@contextmanager
def progress(stage: str, total: int | None, *, unit: str = "", done: int = 0) -> Iterator[Advance]:
    """A bar on a terminal; in a log, a line now and then, and for every update with a `detail`.

    `unit="bytes"` shows sizes. Safe to advance from several threads.
    """
    shown = size if unit == "bytes" else "{:,}".format
    suffix = "" if unit in ("", "bytes") else f" {unit}"
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=16),
        TextColumn("{task.fields[text]}", markup=False),
        TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        console=_console,
        disable=_muted or not on_terminal(),
        redirect_stdout=False,
        redirect_stderr=False,
        refresh_per_second=4,
        speed_estimate_period=3600,
    )
    task = bar.add_task(stage, total=total, completed=done, text="")
    last_line = time.monotonic()

    def advance(amount: int = 1, detail: str = "") -> None:
        nonlocal last_line
        bar.advance(task, amount)
        count = shown(int(bar.tasks[0].completed)) + (f"/{shown(total)}" if total else "") + suffix
        text = f"{count}  {detail}".rstrip()
        bar.update(task, text=text)
        if bar.disable and (detail or time.monotonic() - last_line > SECONDS_BETWEEN_LOG_LINES):
            last_line = time.monotonic()
            say(f"{stage} {text}")

    if bar.disable:
        yield advance
    else:
        with bar:
            yield advance


def show_cursor() -> None:
    """For after a process that was killed while it drew a bar."""
    if on_terminal():
        _console.show_cursor(True)
