"""One node's task under srun: `ftrun train`, with its exit code printed for the step to read."""

import os
import signal
import sys
import threading
from typing import Any

from ftrun import cli, console
from ftrun.launching.slurm.step import FIRST_WORDS, LAST_WORDS, POLL_SECONDS
from ftrun.ranks import cluster
from ftrun.ranks.rank import stop_signals


def run_task(arguments: list[str]) -> None:
    def put_off(number: int, _frame: Any) -> None:
        """Until `ftrun train` listens, which it does only while it has something to stop."""
        timer = threading.Timer(POLL_SECONDS, os.kill, [os.getpid(), number])
        timer.daemon = True
        timer.start()

    for number in stop_signals():
        signal.signal(number, put_off)
    print(FIRST_WORDS, flush=True)
    # Every node would say the same about the data and the plan. Errors are never muted.
    console.configure(muted=cluster.number(os.environ, "SLURM_NODEID") > 0)
    code = cli.main(["train", *arguments])
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)
    print(LAST_WORDS, code, flush=True)


if __name__ == "__main__":
    run_task(sys.argv[1:])
