"""Notes in run.json how a start ended, and writes the report."""

from pathlib import Path
from typing import Any

from ftrun.records import now, read_record, read_steps, update_record
from ftrun.report import write_report


def close_record(output: Path, state: str, **changes: Any) -> None:
    """Note how this start ended, and write the report."""
    update_record(output, state=state, ended=now(), **changes)
    write_report(output / "run")


def record_failure(output: Path, message: str, known: dict[str, Any]) -> None:
    """A start that failed before it began, or after its export, leaves the record that is there alone.

    With no record yet, the report is made from what is `known`.
    """
    if (record := read_record(output)) is None:
        write_report(output / "run", known | {"state": "failed", "error": message, "ended": now()})
    elif record.state in ("training", "exporting"):
        steps = read_steps(output)
        close_record(output, "failed", error=message, step=steps[-1].step if steps else 0)
