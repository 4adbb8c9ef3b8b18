"""What `ftrun train` would do, for `ftrun plan`."""

import os
from dataclasses import dataclass

from ftrun import console
from ftrun.checkpoints import resume
from ftrun.checkpoints.resume import Start
from ftrun.errors import FtrunError
from ftrun.job.job import assemble, planner_for
from ftrun.launching.command import launch_command
from ftrun.planning import Hardware, Plan
from ftrun.ranks import cluster
from ftrun.settings import Settings


@dataclass(frozen=True)
class Preview:
    plan: Plan
    steps: int | None
    command: list[str]


def plan_job(settings: Settings, hardware: Hardware) -> Preview:
    """What `train` would do, for `plan`. It reads no weights."""
    planner = planner_for(hardware)
    if "dataset_dir" not in settings.model_fields_set and not has_default_dataset(settings):
        plan, steps = planner(settings, None), settings.max_steps
    else:
        try:
            start = Start() if settings.overwrite else resume.find_checkpoints(settings)
        except FtrunError as problem:
            console.warn(f"planned as a new run, as its checkpoints could not be read: {problem}")
            start = Start()
        job = assemble(settings, planner, start)
        plan, steps = job.plan, job.schedule.total_steps
    return Preview(
        plan, steps, launch_command(settings, plan, hardware.cores, torchrun=cluster.uses_torchrun(os.environ))
    )


def has_default_dataset(settings: Settings) -> bool:
    return all(map(os.path.exists, settings.dataset_dir))
