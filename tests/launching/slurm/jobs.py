"""A real Slurm cluster on loopback, and its jobs."""

import contextlib
import os
import random
import re
import shutil
import socket
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.command import run

ROOT = Path(__file__).parents[3]
CLUSTER = Path(__file__).with_name("cluster.sh")
TEMPLATE = ROOT / "launch/slurm.sbatch"
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED")


def require(*programs, root=False):
    path = f"{os.environ['PATH']}:/usr/sbin"
    reasons = [f"{name} is not installed" for name in programs if not shutil.which(name, path=path)]
    if root and os.geteuid():
        reasons.append("the test cluster needs root")
    if reasons:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("; ".join(reasons))


def three_free_ports():
    while True:
        first = random.SystemRandom().randrange(12000, 19000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as sockets:
            for port in range(first, first + 3):
                sockets.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first


@contextlib.contextmanager
def started_cluster(proctrack="pgid"):
    """Yields the path for SLURM_CONF. Not in pytest's folders, whose paths are too long for Slurm's sockets."""
    require("munged", "slurmctld", "slurmd", "sbatch", root=True)
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:
        options = {"CLUSTER_PORT": str(three_free_ports()), "CLUSTER_PROCTRACK": proctrack}
        run([CLUSTER, "start", folder], env=options)
        try:
            yield f"{folder}/slurm.conf"
        finally:
            run([CLUSTER, "stop", folder])


@dataclass
class Job:
    id: str
    log_path: Path

    @property
    def log(self):
        return self.log_path.read_text() if self.log_path.exists() else ""

    @property
    def fields(self):
        return dict(re.findall(r"(\S+?)=(\S*)", run(["scontrol", "show", "job", self.id]).stdout))

    def wait_for(self, condition, seconds=600):
        deadline = time.monotonic() + seconds
        while True:
            ended = self.fields["JobState"] in ENDED
            if condition():
                return
            assert not ended, f"the job ended first:\n{self.log}"
            assert time.monotonic() < deadline, f"waited in vain:\n{self.log}"
            time.sleep(0.5)

    def assert_ends(self, state="COMPLETED", *, code=0, restarts=0):
        self.wait_for(lambda: self.fields["JobState"] in ENDED)
        fields = self.fields
        assert (fields["JobState"], int(fields["Restarts"])) == (state, restarts), self.log
        assert code is None or fields["ExitCode"] == f"{code}:0", self.log


def sbatch(*arguments, options=(), env=None):
    """launch/slurm.sbatch, from the working folder."""
    job = run(["sbatch", "--parsable", *options, TEMPLATE, *arguments], env=env).stdout.strip()
    return Job(job, Path(f"ftrun-{job}.log").absolute())
