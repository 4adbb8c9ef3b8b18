"""From an open model to gathered weights: the part of a run in which all ranks take part."""

import ctypes
import os
import socket
import sys
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from ftrun import console, records
from ftrun.engines.choosing import make_engine
from ftrun.errors import Stopped, UserError
from ftrun.export import TrainedModel
from ftrun.forward.compiling import compile_layers
from ftrun.forward.scorer import Scorer
from ftrun.job.job import Job
from ftrun.model import adapters
from ftrun.model.layers import language_model, linear_layers
from ftrun.model.loading import Placement
from ftrun.model.opening import DTYPES, decoder_layers, grow_embeddings, open_model, unlearned_tokens
from ftrun.planning import plan_as_dict
from ftrun.ranks.group import Group
from ftrun.ranks.rank import Rank
from ftrun.report import closing
from ftrun.report.trackers import tracking
from ftrun.settings import Settings
from ftrun.settings.trainer_block import check_trainer_block
from ftrun.training.arguments import forget_engine, make_arguments
from ftrun.training.export_probe import measure_probe
from ftrun.training.loop import TrainingLoop, peak_memory
from ftrun.training.passes import Passes
from ftrun.training.replies import sample_replies
from ftrun.training.saver import Saver, require_shared_location
from ftrun.training.trainer import StepTrainer

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True, kw_only=True)
class OpenModel:
    model: Any  # with its adapter, if any
    base: Any
    stored_dtype: torch.dtype
    linear_layers: list[torch.nn.Module]
    description: dict[str, Any]  # what a checkpoint needs to be exported alone


def prepare_model(job: Job) -> OpenModel:
    """Reads next to nothing, and needs no process group."""
    settings, trained_format = job.settings, job.data.format
    model = base = open_model(settings)
    stored_dtype, linears = base.dtype, list(linear_layers(base).values())
    new_rows = grow_embeddings(base, trained_format.vocab_size)
    if settings.uses_adapter:
        if job.start.checkpoints:
            tokens = job.start.checkpoints[0].record["trained_tokens"]
        else:
            unlearned = unlearned_tokens(base, job.data.tokenizer, trained_format)
            tokens = sorted({*new_rows, *trained_format.added_token_ids, *unlearned})
        model = adapters.add_adapter(base, settings, tokens)
        if tokens:
            names = ", ".join(job.data.tokenizer.convert_ids_to_tokens(tokens))
            console.say(f"The base has not learned {names}, so those embeddings are trained too.")
    description = {
        "adapter_config": adapters.config_as_json(model) if settings.uses_adapter else None,
        "trained_tokens": tokens if settings.uses_adapter else [],
        "vocab_rows": new_rows.stop if new_rows else None,
        "format": asdict(trained_format),
    }
    return OpenModel(model=model, base=base, stored_dtype=stored_dtype, linear_layers=linears, description=description)


def agreed(job: Job, group: Group) -> Job:
    """Ranks confirm that they hold the same run, then take rank zero's plan and its view of the checkpoints."""
    settings = job.settings
    pacing = ("save_steps", "eval_steps", "export_best", "early_stopping", "sample_replies", "fast_paths", "hsdp")
    own = job.identity | settings.model_dump(include=set(pacing))
    own |= {f"the {name} version": value for name, value in records.versions().items() if name != "python"}
    own |= {"the held-out data": job.data.eval and job.data.eval.fingerprint(), "profile": job.plan.profile}
    own |= {"the training data": own.pop("tokens"), "the number of steps": job.schedule.total_steps}
    require_shared_location(settings, group)
    views = group.gather(own)
    for rank, view in enumerate(views):
        if odd := [key for key in views[0] if view.get(key) != views[0][key]]:
            raise UserError(f"rank {rank} and rank 0 differ in {', '.join(odd)}. Every node needs the same.")
    plan, schedule, start = group.from_first((job.plan, job.schedule, job.start))
    console.say(f"rank {group.rank} of {group.size} is on {socket.gethostname()}, {group.device}", force=True)
    return replace(job, plan=plan, schedule=schedule, start=start)


def train(job: Job, opened: OpenModel, group: Group, rank: Rank) -> TrainedModel:
    """Only rank zero's result has weights. Raises `Stopped` on every rank if a stop was agreed."""
    loop = build_loop(job, opened, group, rank)
    settings = job.settings
    with tracking(settings, job.start.run_id, group) as trackers:
        loop.trainer = build_trainer(job, opened, loop)
        for tracker in trackers:
            loop.trainer.add_callback(tracker)
        loop.trainer.train()
    rank.report(stepping=False)  # the Trainer may keep its last iterator, and a slow export is no hang
    loop.saver.wait()
    progress = loop.progress
    measured: dict[str, Any] = {"step": progress.step, "peak_bytes": group.gather(peak_memory(group.device))}
    if loop.stop_reason:
        if group.is_first:
            closing.close_record(settings.local_output, "stopped", **measured)
        saved = f"A checkpoint is in {settings.checkpoint_location}" if loop.saved_step else "Nothing was lost"
        raise Stopped(
            f"Stopped by {loop.stop_reason} after step {progress.step} of {job.schedule.total_steps}. "
            f"{saved}: run the same command again to go on."
        )

    step = (settings.export_best and progress.best_step) or progress.step
    if step != progress.step:
        console.say(f"Exporting step {step}, which had the lowest held-out loss.")
        loop.saver.load(loop.saver.best_checkpoint(step), weights_only=True)
    replies = sample_replies(loop.passes, job.data, len(progress.replies_before))
    samples = [old | {"after": new["reply"]} for old, new in zip(progress.samples, replies, strict=False)]
    gathered_as = torch.float32 if settings.uses_adapter else opened.stored_dtype
    with loop.timed("export_probe"):
        probe = measure_probe(job.data.train, loop.passes, gathered_as)
    if group.is_first:
        measured["seconds"] = loop.facts["seconds"]
        records.update_record(settings.local_output, state="exporting", samples=samples, **measured)
    trained = TrainedModel(
        settings=settings,
        probe=probe,
        weights=loop.engine.gather(gathered_as),
        adapter_config=opened.description["adapter_config"],
        vocab_rows=opened.description["vocab_rows"],
        tokenizer=job.data.tokenizer,
        format=job.data.format,
        room_to_reload=job.plan.room_to_reload,
        run_id=job.start.run_id,
        step=step,
        history=progress.history[:step],
        evaluations=progress.evaluations,
        summary=records.summary_of(loop.saver.description, progress.history[:step]),
    )
    forget_engine()
    return trained


def build_loop(job: Job, opened: OpenModel, group: Group, rank: Rank) -> TrainingLoop:
    settings, plan, model, base = job.settings, job.plan, opened.model, opened.base
    facts: dict[str, Any] = {
        "total_params": sum(parameter.numel() for parameter in model.parameters()),
        "trainable_params": sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
    }
    engine = make_engine(model, settings, plan, group)
    wrapped_classes = os.environ.get("FSDP_TRANSFORMER_CLS_TO_WRAP")
    layers = decoder_layers(base, wrapped_classes.split(",") if wrapped_classes else None)
    recompute(base, plan.recompute_layers)
    placement = Placement(
        settings=settings,
        device=group.device,
        dtype=DTYPES[plan.precision],
        trainable_dtype=engine.trainable_dtype,
        to_quantize=set(opened.linear_layers if settings.quantized else ()),
    )
    opened.linear_layers.clear()
    facts["load_peak_bytes"] = group.gather(placement.place(model, layers, engine.shard))
    facts["compiled"] = compile_layers(base, check_trainer_block(settings.trainer), plan)
    tune_process(settings, group)  # after loading, whose temporaries should go back to the system
    description = {
        "run_id": job.start.run_id,
        "identity": job.identity,
        "total_steps": job.schedule.total_steps,
        "warmup_steps": job.schedule.warmup_steps,
        "profile": plan.profile,
        "world_size": group.size,
        "precision": plan.precision,
        "settings": settings.model_dump(mode="json"),
        "versions": records.versions(),
    }
    facts |= {"plan": plan_as_dict(plan), "estimated_peak_bytes": plan.peak_bytes_per_device}
    facts |= {"data": job.data.stats, "seconds": {}}
    scorer = Scorer(base, DTYPES[plan.precision], router_loss=bool(settings.router_loss))
    saver = Saver(settings, job.start, engine, group, description | opened.description)
    return TrainingLoop(job, Passes(engine, scorer, rank), saver, description | facts)


def build_trainer(job: Job, opened: OpenModel, loop: TrainingLoop) -> StepTrainer:
    base = opened.base
    used = {*language_model(base).parameters(), *base.get_output_embeddings().parameters()}
    unused = any(parameter.requires_grad and parameter not in used for parameter in base.parameters())
    arguments = make_arguments(job.settings, job.plan, job.schedule.total_steps, unused_parameters=unused)
    return StepTrainer(opened.model, arguments, job.data.tokenizer, job.settings, loop)


def recompute(base: Any, count: int) -> None:
    if not count:
        return
    if not base.supports_gradient_checkpointing:
        console.warn(f"{type(base).__name__} cannot recompute activations, so it may need more memory than planned.")
        return
    base.activation_checkpointing_enable({"use_reentrant": False})
    base.disable_input_require_grads()  # only the reentrant kind needs that, and it costs a gradient
    for layer in decoder_layers(language_model(base))[count:]:
        layer.gradient_checkpointing = False  # type: ignore[assignment]


def tune_process(settings: Settings, group: Group) -> None:
    if group.device.type == "cuda":
        if settings.precision != "fp32" and "tf32" not in settings.trainer:
            torch.backends.cuda.matmul.allow_tf32 = True
    elif sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        # Or glibc hands each activation back to the kernel, and faults it in again a moment later.
        mallopt(M_MMAP_THRESHOLD, 2**25)
        mallopt(M_TRIM_THRESHOLD, 2**30)
