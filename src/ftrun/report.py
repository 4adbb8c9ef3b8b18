"""run/report.html."""

from pathlib import Path


def write_report(run_folder: Path) -> None:
    """Reads run.json, metrics.jsonl and evaluations.jsonl in the folder."""
