"""Slurm's commands, and its way of writing times."""

import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from ftrun import console
from ftrun.errors import FtrunError

TIME = re.compile(r"(?:(\d+)-)?(\d+(?::\d+){0,2})")


@dataclass(frozen=True)
class JobState:
    running: bool  # false once Slurm has begun to end the job
    timed_out: bool
    pre_empted: bool
    restarts: int
    seconds_left: int | None


def call(command: list[str], environ: Mapping[str, str]) -> str:
    """The command's output. It waits for a busy controller as long as the site's configuration says."""
    try:
        done = subprocess.run(
            command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError:
        raise FtrunError(f"{command[0]} is not on PATH. Run this where Slurm's commands are installed.") from None
    if done.returncode:
        raise FtrunError(f"{command[0]} failed: {(done.stderr or done.stdout).strip()}")
    if done.stderr.strip():
        console.say(done.stderr.strip())  # a site's own notices, as of a changed partition
    return done.stdout


def job_state(environ: Mapping[str, str]) -> JobState:
    shown = call(["scontrol", "show", "job", environ["SLURM_JOB_ID"]], {**environ, "SLURM_TIME_FORMAT": "standard"})
    # The first line holds the job's name and the last ones its paths, either of which could look like a field.
    fields = dict(reversed(re.findall(r"(\w+)=(\S*)", shown.partition("\n")[2])))
    limit, used = seconds_in(fields["TimeLimit"]), seconds_in(fields["RunTime"])
    return JobState(
        running=fields["JobState"] == "RUNNING",
        timed_out=fields["JobState"] == "TIMEOUT" or fields["Reason"] == "TimeLimit",
        # The two differ for a job that its user cancelled during the grace time.
        pre_empted=fields.get("PreemptTime") == fields["EndTime"],
        restarts=int(fields["Restarts"]),
        seconds_left=None if limit is None else limit - (used or 0),
    )


def seconds_in(text: str) -> int | None:
    """M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. None for anything else, such as UNLIMITED."""
    if not (match := TIME.fullmatch(text)):
        return None
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def as_time(seconds: int) -> str:
    days, rest = divmod(seconds, 86400)
    clock = f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"
    return f"{days}-{clock}" if days else clock
