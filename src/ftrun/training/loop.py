"""What happens around the Trainer's steps: resuming, recording, evaluating, saving and agreeing to stop."""

import math
import os
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from ftrun import console, records
from ftrun.checkpoints import store
from ftrun.errors import FtrunError
from ftrun.forward.compiling import compiler_errors_explained
from ftrun.forward.selection import choose_paths
from ftrun.job.job import Job
from ftrun.training.passes import Passes, Share
from ftrun.training.progress import Progress
from ftrun.training.replies import sample_replies
from ftrun.training.saver import Saver
from ftrun.training.trainer import StepTrainer

# Until a save has been timed: bytes a second that a node is taken to write, and seconds to exit afterwards.
ASSUMED_WRITE_RATE, EXIT_SECONDS = 100e6, 3.0
# The loss scale halves at each skipped step, so by now it cannot be the cause.
MOST_SKIPPED_IN_A_ROW = 32
ROWS_SHOWN = 16


class TrainingLoop:
    trainer: StepTrainer

    def __init__(self, job: Job, passes: Passes, saver: Saver, facts: dict[str, Any]) -> None:
        """`facts` is what run.json knows already."""
        self.job, self.passes, self.saver, self.facts = job, passes, saver, facts
        self.settings, self.schedule, self.output = job.settings, job.schedule, job.settings.local_output
        self.engine, self.group, self.rank = passes.engine, passes.engine.group, passes.rank
        self.progress = Progress()
        self.stop_reason: str | None = None
        self.saved_step, self.saved_at = 0, time.monotonic()
        self.skipped = 0
        self.slowest_cycle = 0.0

    @property
    def finished(self) -> bool:
        return self.progress.step >= self.schedule.total_steps or self.progress.stalled(self.settings.early_stopping)

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.facts["seconds"][name] = round(time.monotonic() - began, 3)

    def begin(self) -> int:
        engine, job, data = self.engine, self.job, self.job.data
        engine.attach(self.trainer)
        if (running := engine.running()) != job.plan.engine:
            raise FtrunError(f"{job.plan.profile} needs the {job.plan.engine} engine, but the model is in {running}.")
        self.resume()
        with self.timed("probe"), compiler_errors_explained():
            if self.settings.fast_paths:
                samples = [data.train[index] for index in range(min(3, len(data.train)))]
                longest = max(int(source.lengths.max()) for source in (data.train, data.eval) if source)
                scorer, budget = self.passes.scorer, job.plan.micro_batch_tokens
                scorer.use(choose_paths(scorer, self.passes.token_losses, samples, longest, self.group, budget))
        with self.timed("heaviest_micro_batch"), compiler_errors_explained():
            dtypes = engine.dtypes() if self.finished else self.passes.try_heaviest(data.train)
        self.facts |= {"engine": running, "local_params": self.group.gather(engine.local_params())}
        self.facts |= {"paths": asdict(self.passes.scorer.paths), "dtypes": dtypes | {"compute": [job.plan.precision]}}
        self.open_records()
        if data.eval and not self.progress.evaluations and not self.progress.step:
            self.evaluate()
            self.progress.replies_before = sample_replies(self.passes, data, self.settings.sample_replies)
        if self.progress.samples and self.group.is_first:
            records.update_record(self.output, samples=self.progress.samples)
        return self.progress.step

    def resume(self) -> None:
        total = self.schedule.total_steps
        if restored := self.saver.restore():
            checkpoint, progress = restored
            self.progress, self.saved_step, then = Progress(**progress), checkpoint.step, checkpoint.record
            if self.settings.export_best and (best_step := self.progress.best_step):
                self.saver.best_checkpoint(best_step)  # found missing now, not after the last step
            left = "only the export is left" if self.finished else f"step {checkpoint.step + 1} of {total} is next"
            console.say(f"Resuming from {checkpoint.location}: {left}.")
            if then["total_steps"] != total:
                console.say(
                    f"The run grows from {then['total_steps']} to {total} steps: "
                    f"the warm-up stays at {self.schedule.warmup_steps}, and the decay is recomputed."
                )
            if then["precision"] != self.job.plan.precision:
                console.warn(
                    f"the checkpoint was trained in {then['precision']}, and this is {self.job.plan.precision}."
                )

    def open_records(self) -> None:
        plan, progress = self.job.plan, self.progress
        this_start = {"time": records.now(), "step": progress.step, "profile": plan.profile}
        this_start |= {"world_size": plan.world_size, "reason": self.rank.instructions.get("restart_reason")}
        this_start["slurm_job"] = os.environ.get("SLURM_JOB_ID")
        # run.json also knows of starts that ended before their first checkpoint.
        earlier = (records.read_record(self.output) if self.group.is_first else None) or {}
        known = earlier.get("starts", []) if earlier.get("run_id") == self.job.start.run_id else []
        progress.starts = [*max(known, progress.starts, key=len), this_start]
        if not self.group.is_first:
            return
        if self.job.start.discard:
            for folder in store.folders_in(self.settings.checkpoint_location):
                store.remove(folder)
        self.facts["seconds"]["to_first_step"] = round(time.time() - self.rank.started, 3)
        records.write_record(
            self.output, self.facts | {"state": "training", "step": progress.step, "starts": progress.starts}
        )
        records.replace_lines(self.output, records.METRICS, progress.history)
        records.replace_lines(self.output, records.EVALUATIONS, progress.evaluations)

    def steps(self) -> Iterator[Share]:
        def prepare(step: int) -> Share:
            return self.passes.share(self.job.data.train, self.schedule.examples_of(step))

        self.agree(save_due=False, next_cycle=None)
        bar = console.progress("step", self.schedule.total_steps, done=self.progress.step)
        with (
            ThreadPoolExecutor(1, initializer=self.group.select_device) as background,
            bar as self.advance,
            self.rank.stepping(),
        ):
            upcoming = background.submit(prepare, self.progress.step + 1)
            while not (self.finished or self.stop_reason):
                self.began = time.monotonic()
                share, upcoming = upcoming.result(), background.submit(prepare, self.progress.step + 2)
                yield share

    def take(self, share: Share) -> torch.Tensor:
        step = self.progress.step + 1
        # Dropout depends on the seed, the step and the rank alone, so no generator's state need be stored.
        torch.manual_seed(int(np.random.SeedSequence([self.settings.seed, step, self.group.rank]).generate_state(1)[0]))
        for parameters in self.trainer.optimizer.param_groups:
            parameters["lr"] = self.schedule.learning_rate(step)
        self.share, self.losses = share, self.passes.learn(share)
        return self.losses.sum()

    def finish_step(self, grad_norm: float) -> None:
        # Not the Trainer's figure, which after a resume is an average over steps that this start never took.
        loss = self.group.sum(float(self.losses.sum()))[0] / self.group.size
        settings, schedule, step = self.settings, self.schedule, self.progress.step + 1
        skipped = self.engine.skipped_step() or not math.isfinite(grad_norm)
        self.skipped = self.skipped + 1 if skipped else 0
        if not math.isfinite(loss) or self.skipped > (
            MOST_SKIPPED_IN_A_ROW if self.job.plan.precision == "fp16" else 0
        ):
            raise self.non_finite(step, "gradient" if math.isfinite(loss) else "loss")
        line = {"step": step, "loss": loss, "grad_norm": None if skipped else grad_norm}
        line |= {"learning_rate": schedule.learning_rate(step), "tokens": self.share.tokens}
        line |= {"target_tokens": self.share.target_tokens, "step_seconds": round(time.monotonic() - self.began, 4)}
        self.record(records.METRICS, self.progress.history, line)
        self.show(line)

        epoch_ends = step % schedule.steps_per_epoch == 0
        evaluation_due = step % settings.eval_steps == 0 if settings.eval_steps else epoch_ends
        if self.job.data.eval and (evaluation_due or self.finished):
            self.evaluate()
        self.slowest_cycle = max(self.slowest_cycle, time.monotonic() - self.began)
        best_step = self.progress.best_step if settings.export_best else None
        save_due = step % settings.save_steps == 0 if settings.save_steps else epoch_ends
        with self.rank.stepping(False):
            if self.agree(save_due=save_due or self.finished or best_step == step, next_cycle=self.slowest_cycle):
                self.saver.save(step, vars(self.progress), best_step)
                self.saved_step, self.saved_at = step, time.monotonic()

    def agree(self, *, save_due: bool, next_cycle: float | None) -> bool:
        """Clocks and signals differ between ranks, so all act on whatever any one has seen. True to save."""
        reason = self.rank.stop_reason()
        # Every start takes one step at least, or a short budget would never finish a run.
        if self.settings.time_budget and next_cycle is not None and not self.finished:
            assumed = self.job.plan.checkpoint_bytes / self.job.plan.nodes / ASSUMED_WRITE_RATE
            needed = 1.5 * (next_cycle + (self.saver.seconds or assumed)) + EXIT_SECONDS
            if time.time() + needed > self.rank.started + self.settings.time_budget:
                reason = reason or "the time budget"
        overdue = time.monotonic() - self.saved_at >= self.settings.save_interval
        stop, save, uploading = self.group.sum(bool(reason), overdue, self.saver.uploading)
        if stop:
            self.stop_reason = next(filter(None, self.group.gather(reason)))
        if not uploading:
            self.saver.wait()
        return bool(stop or save or save_due)

    def evaluate(self) -> None:
        assert self.job.data.eval
        loss, step = self.passes.mean_loss(self.job.data.eval), self.progress.step
        if not math.isfinite(loss):
            raise self.non_finite(step, "held-out loss") if step else FtrunError("the base model's loss is not finite.")
        line = {"step": step, "loss": loss, "perplexity": math.exp(min(loss, 700))}
        self.record(records.EVALUATIONS, self.progress.evaluations, line)
        self.track({"eval_loss": loss, "eval_perplexity": line["perplexity"]})
        console.say(f"Held-out loss at step {step}: {loss:.4f}, perplexity {line['perplexity']:.2f}")
        if self.progress.stalled(self.settings.early_stopping):
            console.say(f"Finishing early: no evaluation since step {self.progress.best_step} was better.")

    def record(self, name: str, lines: list[dict[str, Any]], line: dict[str, Any]) -> None:
        lines.append(line)
        if self.group.is_first:
            records.append_line(self.output, name, line)

    def show(self, line: dict[str, Any]) -> None:
        rate = line["tokens"] / max(line["step_seconds"], 1e-4)
        detail = f"loss {line['loss']:.4f}  lr {line['learning_rate']:.2e}  {rate:,.0f} tokens/s"
        self.advance(1, f"{detail}  {console.size(peak_memory(self.group.device))}")
        values = {key: line[key] for key in ("loss", "grad_norm", "learning_rate") if line[key] is not None}
        self.track(values | {"tokens_per_second": rate})

    def track(self, values: dict[str, float]) -> None:
        self.trainer.track(values, self.progress.step, self.progress.step / self.schedule.steps_per_epoch)

    def non_finite(self, step: int, what: str) -> FtrunError:
        finite = self.losses.isfinite().tolist()
        own = [index for batch, fine in zip(self.share.examples, finite, strict=True) if not fine for index in batch]
        suspects = sorted(index for theirs in self.group.gather(own) for index in theirs)
        rows = [self.job.data.train.origin(index) for index in suspects or sorted(self.schedule.examples_of(step))]
        more = f"; and {len(rows) - ROWS_SHOWN} more" if len(rows) > ROWS_SHOWN else ""
        self.saver.wait()
        kept = f"The checkpoint of step {self.saved_step} is untouched" if self.saved_step else "Nothing was saved"
        return FtrunError(
            f"the {what} of step {step} is not finite. Its rows: {'; '.join(rows[:ROWS_SHOWN])}{more}.\n"
            f"{kept}. Check those rows, or try a lower LEARNING_RATE or a wider --precision."
        )


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
