"""One live run to an output. A dead run's claim is never in the way."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ftrun import console
from ftrun.errors import FtrunError, UserError
from ftrun.settings import Settings, is_s3
from ftrun.storage import locations

LEASE_SECONDS = 3.0
MISSED_RENEWALS = 4


@contextmanager
def claimed(settings: Settings) -> Iterator[None]:
    with ExitStack() as claims:
        claims.enter_context(locked(settings.local_output / "run" / "lock", settings.output_dir))
        if settings.checkpoint_dir and not is_s3(settings.checkpoint_dir):
            claims.enter_context(locked(Path(settings.checkpoint_dir, ".lock"), settings.checkpoint_dir))
        # An output on S3 is claimed where its checkpoints would be, even if they are elsewhere.
        usual = settings.model_copy(update={"checkpoint_dir": None}).checkpoint_location
        for prefix in filter(is_s3, dict.fromkeys((usual, settings.checkpoint_location))):
            claims.enter_context(leased(prefix))
        yield


def in_use(location: str, holder: str = "") -> UserError:
    return UserError(f"another run{holder} is writing to {location}.\nWait for it, stop it, or use another place.")


@contextmanager
def locked(file: Path, shown_as: str) -> Iterator[None]:
    folder = file.parent
    made = [path for path in (folder, folder.parent) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (lock := FileLock(file)).acquire(timeout=0)
    except Timeout:
        raise in_use(shown_as) from None
    except OSError as problem:
        raise UserError(f"cannot write to {folder}: {problem.strerror}.") from None
    try:
        yield
    finally:
        # A refused run leaves nothing in a folder that is not its own.
        if made and list(folder.iterdir()) == [file]:
            file.unlink()
        lock.release()
        for path in made:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def leased(prefix: str) -> Iterator[None]:
    """S3 has no locks, so the holder keeps changing an object. Watching for a change needs no common clock."""
    location = f"{prefix}/.lease.json"
    holder = {"host": socket.gethostname(), "pid": os.getpid()}
    if (seen := locations.read(location)) is not None:
        console.say(f"Checking that the run which last used {prefix} has ended.")
        for _ in range(MISSED_RENEWALS):
            time.sleep(LEASE_SECONDS)
            if (current := locations.read(location)) is None:
                break
            if current != seen:
                raise in_use(prefix, f" on {json.loads(current)['host']}")
    released = threading.Event()

    def renew() -> None:
        locations.write(location, json.dumps(holder | {"renewal": uuid.uuid4().hex}).encode())

    def keep_renewing() -> None:
        while not released.wait(LEASE_SECONDS):
            with suppress(FtrunError):  # an outage is for the next checkpoint to report
                renew()

    renew()
    (thread := threading.Thread(target=keep_renewing, daemon=True)).start()
    try:
        yield
    finally:
        released.set()
        thread.join(LEASE_SECONDS)
        if not thread.is_alive():
            with suppress(FtrunError):
                locations.delete(location)
