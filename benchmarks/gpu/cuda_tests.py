"""Runs `pytest -m cuda`."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path

from gpu.processes import WIDEST_LINE, Deadline, OutOfTime, Task
from gpu.report import Report, Result, Status
from gpu.workspace import Workspace

NAME = "tests"
TESTS = Path(__file__).resolve().parents[2] / "tests"
WORKERS = 3


def task(workspace: Workspace, report: Report) -> Task:
    workers = WORKERS if workspace.machine.cards and find_spec("xdist") else 1
    return Task(NAME, partial(run, workspace, report, workers), workers, 2.5 * workers)


def run(workspace: Workspace, report: Report, workers: int, deadline: Deadline) -> None:
    # Not the whole suite, whose other modules import packages that a GPU image need not have.
    files = [path for path in sorted(TESTS.rglob("test_*.py")) if "mark.cuda" in path.read_text()]
    options = ["-m", "cuda", "-q", "-rfEs", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    options += ["-n", str(workers)] if workers > 1 else []
    log = workspace.folder(NAME) / "pytest.log"
    pytest = workspace.python(["-m", "pytest", *options, *files], log, {"COLUMNS": str(WIDEST_LINE)})
    try:
        deadline.wait_until(lambda: pytest.ended)
    except OutOfTime:
        pytest.end()
        report.add(NAME, pytest.cut_off())
    else:
        report.add(NAME, judge(pytest.code, pytest.lines(), on_gpu=bool(workspace.machine.cards)))


def judge(code: int | None, log: list[str], *, on_gpu: bool) -> Result:
    summary = log[-1] if log else f"exit {code}"
    details = [line[:WIDEST_LINE] for line in log if line.startswith(("FAILED ", "ERROR ", "SKIPPED "))]
    if code == 0 and not on_gpu:
        return Result(Status.SKIPPED, f"they need a GPU ({summary})")
    # pytest also exits 0 when every test skipped itself.
    return Result(Status.OK if code == 0 and " passed" in summary else Status.FAILED, summary, details)
