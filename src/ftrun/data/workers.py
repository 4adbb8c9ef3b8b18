"""Spreads a function over all cores, keeping the order and a bounded amount of work in flight."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any

from ftrun.errors import FtrunError
from ftrun.hardware import usable_cores

# Small data is done before workers would have started.
BATCHES_BEFORE_FORKING = 4

_function: Callable[[Any], Any]


def in_order(function: Callable[[Any], Any], jobs: Iterator[tuple[Any, Any]]) -> Generator[tuple[Any, Any], None, None]:
    """For each (tag, argument), (tag, function(argument)). Workers are forked, so they import nothing."""
    cores = 1 if multiprocessing.current_process().daemon else usable_cores()
    for tag, argument in islice(jobs, BATCHES_BEFORE_FORKING if cores > 1 else None):
        yield tag, function(argument)
    if (first := next(jobs, None)) is None:
        return
    pool = ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _start, (function, os.getpid()))
    pending: deque[tuple[Any, Future[Any]]] = deque()
    try:
        for tag, argument in chain([first], jobs):
            pending.append((tag, pool.submit(_call, argument)))
            if len(pending) > 2 * cores:
                tag, future = pending.popleft()
                yield tag, future.result()
        for tag, future in pending:
            yield tag, future.result()
    except BrokenProcessPool:
        raise FtrunError("A tokenising process was killed, perhaps for want of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def end_with_parent() -> None:
        # An orphan would wait for work for ever, holding the cache's lock.
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _call(argument: Any) -> Any:
    return _function(argument)
