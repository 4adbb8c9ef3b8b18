"""Where this node stands among others, by the variables that Kubeflow and Slurm set."""

from collections.abc import Mapping, MutableMapping

from ftrun.settings import Settings


def with_cluster(settings: Settings, environ: Mapping[str, str]) -> Settings:
    """Settings with nodes, node_rank, head_address, head_port and num_processes filled in where unset."""
    return settings


def adopt_task(environ: MutableMapping[str, str]) -> None:
    """Give a task that srun started as a rank the variables that torchrun would have set."""


def uses_torchrun(environ: Mapping[str, str]) -> bool:
    return "SLURM_JOB_ID" in environ
