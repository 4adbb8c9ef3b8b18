"""Saving and restoring, as all ranks do it together."""

import hashlib
import json
import shutil
import time
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ftrun import console
from ftrun.checkpoints import store
from ftrun.checkpoints.progress import Progress
from ftrun.checkpoints.resume import Start, absolute, all_damaged
from ftrun.checkpoints.shards import WEIGHTS, ShardReader, write_shards
from ftrun.checkpoints.store import PROGRESS, Checkpoint, CheckpointFile, CheckpointRecord, Damaged, ModelDescription
from ftrun.engines.engine import Engine
from ftrun.errors import UserError
from ftrun.ranks.group import Group
from ftrun.records import RunDescription
from ftrun.settings import Settings, is_s3
from ftrun.storage import locations
from ftrun.storage.files import write_atomically


def require_shared_location(settings: Settings, group: Group) -> None:
    """Rank zero writes a file among the checkpoints, and every rank must see it."""
    root = settings.checkpoint_location
    trial, token = f"{root}/.write-test", group.from_first(uuid.uuid4().hex.encode())
    if group.is_first:
        try:
            locations.write(trial, token)
        except OSError as problem:
            raise UserError(f"cannot write checkpoints in {root}: {problem.strerror}.") from None
    group.barrier()
    seen = group.gather(locations.read(trial) == token)
    if group.is_first:
        locations.delete(trial)
    if not all(seen):
        raise UserError(
            f"the checkpoint folder {root} is not shared: rank {seen.index(False)} does not see what rank 0 wrote, "
            "so this run could not be resumed.\nUse --checkpoint-dir s3://BUCKET/PREFIX, or a shared file system."
        )


class Saver:
    def __init__(
        self,
        settings: Settings,
        start: Start,
        engine: Engine,
        group: Group,
        run: RunDescription,
        model: ModelDescription,
    ) -> None:
        self.settings, self.engine, self.group = settings, engine, group
        self.run, self.model = run, model
        self.root = settings.checkpoint_location
        self.start = start
        name = hashlib.sha256(absolute(self.root).encode()).hexdigest()[:16]
        self.scratch = settings.cache_folder / "checkpoints" / f"{name}-rank-{group.rank}"
        self.background = ThreadPoolExecutor(1)
        self.upload: Future[None] | None = None
        self.uncommitted: tuple[str, CheckpointRecord] | None = None
        self.damaged: set[str] = set()
        self.saved_step, self.saved_at = 0, time.monotonic()
        self.seconds = 0.0  # the longest that a save has taken, with its upload

    def restore(self) -> tuple[Checkpoint, Progress] | None:
        """Load the newest checkpoint that is whole. Returns it with its progress."""
        problems = []
        for checkpoint in self.start.checkpoints:
            try:
                progress = self.load(checkpoint)
            except Damaged as problem:
                console.warn(f"{checkpoint.location} is damaged, and is passed over: {problem}.")
                problems.append(f"{checkpoint.location}: {problem}")
                self.damaged.add(checkpoint.location)
            else:
                self.engine.restore_scalars(checkpoint.record.optimizer_steps, checkpoint.record.loss_scale)
                self.saved_step = checkpoint.step
                return checkpoint, progress
        if problems and (not self.settings.overwrite or self.settings.resume_from):
            raise all_damaged(problems)
        return None

    def load(self, checkpoint: Checkpoint, *, weights_only: bool = False) -> Progress:
        stored, held = checkpoint.record.shapes, self.engine.shapes
        if odd := sorted(name for name in stored.keys() | held.keys() if stored.get(name) != held.get(name)):
            raise UserError(f"{checkpoint.location} trained other parameters than this run would, such as {odd[0]}.")
        self.engine.release()
        shards = {key: shard for key, shard in self.engine.shards().items() if key[0] == WEIGHTS or not weights_only}
        reader, problem, content = ShardReader(checkpoint, self.scratch), None, b""
        try:
            reader.check(shards)
            content = checkpoint.checked_file(PROGRESS, self.scratch).read_bytes()
        except Damaged as damage:
            problem = str(damage)
        if problem := self.group.first_given(problem):
            raise Damaged(problem)
        reader.fill(shards)
        self.engine.loaded()
        shutil.rmtree(self.scratch, ignore_errors=True)
        return Progress(**json.loads(content))

    def best_checkpoint(self, step: int) -> Checkpoint:
        beside_given = [self.start.given.rpartition("/")[0]] if self.start.given else []
        for root in (self.root, *beside_given):
            with suppress(Damaged):
                if checkpoint := store.read_checkpoint(store.folder_of(root, step)):
                    return checkpoint
        raise UserError(
            f"--export-best needs the checkpoint of step {step}, the best so far, and no whole one is in {self.root}.\n"
            "Put it back, or drop the flag to export the last step."
        )

    def save(self, progress: Progress, best_step: int | None) -> None:
        """A local checkpoint is whole on return; one for S3 uploads while training goes on."""
        self.wait()
        began, folder = time.monotonic(), store.folder_of(self.root, progress.step)
        local = self.scratch if is_s3(folder) else Path(folder)
        with store.disk_errors_explained(local):
            if self.group.is_first:
                store.begin(folder)
            self.group.barrier()
            files = self.write_own_files(local, progress)
        optimizer_steps, loss_scale = self.engine.scalars()
        record = CheckpointRecord(
            **dict(self.run),
            **dict(self.model),
            optimizer_steps=optimizer_steps,
            loss_scale=loss_scale,
            step=progress.step,
            best_step=best_step,
            resumed_from=self.start.origin,
            shapes=self.engine.shapes,
            files={name: entry for theirs in self.group.gather(files) for name, entry in theirs.items()},
        )
        self.uncommitted = folder, record
        if is_s3(folder):
            self.upload = self.background.submit(self.send, folder, list(files), began)
        else:
            self.wait()
            self.seconds = max(self.seconds, time.monotonic() - began)
        self.saved_step, self.saved_at = progress.step, time.monotonic()

    def write_own_files(self, local: Path, progress: Progress) -> dict[str, CheckpointFile]:
        local.mkdir(parents=True, exist_ok=True)
        # Ranks that hold the same ranges split the writing.
        mesh, path = self.engine.mesh, local / f"rank-{self.group.rank:05d}.safetensors"
        shares = {key: shard.share(mesh.replica_rank, mesh.replicas) for key, shard in self.engine.shards().items()}
        try:
            files = {path.name: write_shards(path, shares)}
        except OSError:
            path.unlink(missing_ok=True)  # a full disk needs room for the run's last records
            raise
        if self.group.is_first:
            write_atomically(local / PROGRESS, content := json.dumps(progress.as_stored()).encode())
            files[PROGRESS] = CheckpointFile(size=len(content), sha256=hashlib.sha256(content).hexdigest())
        return files

    def send(self, folder: str, names: list[str], began: float) -> None:
        from ftrun.storage.s3 import upload_file

        for name in names:
            upload_file(self.scratch / name, f"{folder}/{name}")
        shutil.rmtree(self.scratch)
        self.seconds = max(self.seconds, time.monotonic() - began)

    @property
    def uploading(self) -> bool:
        return self.upload is not None and not self.upload.done()

    def wait(self) -> None:
        """Let every rank's upload end, then make the checkpoint count and drop those that it replaces."""
        if self.uncommitted is None:
            return
        (folder, record), self.uncommitted = self.uncommitted, None
        if self.upload:
            self.upload.result()
        self.group.barrier()
        if self.group.is_first:
            with store.disk_errors_explained(folder):
                store.commit(folder, record)
                self.damaged.discard(folder)
                self.prune(record.step)
        # Nobody may exit, or read this checkpoint, before its record is there.
        self.group.barrier()

    def prune(self, step: int) -> None:
        kept: list[Checkpoint] = []
        for folder in store.folders_in(self.root):
            try:
                checkpoint = None if folder in self.damaged else store.read_checkpoint(folder)
            except Damaged:
                checkpoint = None
            # One past this step is from a course that the run has left.
            if checkpoint and checkpoint.step <= step:
                if len(kept) < self.settings.keep_checkpoints:
                    kept.append(checkpoint)
                    continue
                if any(newer.record.best_step == checkpoint.step for newer in kept):
                    continue
            if absolute(folder) != self.start.given:
                store.remove(folder)
