"""A rank that notes at its first step its groups' timeouts, the buffers that DeepSpeed pinned and its imports."""

import json
import os
import sys
from pathlib import Path

from ftrun.launching.command import free_port
from support.command import flags
from support.forks import fork
from support.runs import run_rank, wait_until


def observe(ranks, folder, *, nodes=1, **settings):
    """What rank zero noted."""
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    environment |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks // nodes)}
    arguments = (environment, flags(**settings, output_dir=folder / "out"), folder / "log")
    processes = [fork(run_noting, rank, *arguments, daemon=True) for rank in range(ranks)]
    wait_until(lambda: not any(process.is_alive() for process in processes))
    assert [process.exitcode for process in processes] == [0] * ranks, (folder / "log").read_text()
    return json.loads((folder / "noted-0").read_text())


def run_noting(rank, environment, arguments, log):
    import torch
    from deepspeed.accelerator import get_accelerator

    from ftrun.training.loop import TrainingLoop

    pinned, train_step = [], TrainingLoop.train_step

    def pin_memory(tensor, **_):
        pinned.append(tensor.nbytes)
        return tensor

    def noting(*given):
        groups = torch.distributed.distributed_c10d._world.pg_map
        timeouts = [group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups]
        noted = {"timeouts": timeouts, "pinned": pinned, "modules": list(sys.modules)}
        Path(log).with_name(f"noted-{rank}").write_text(json.dumps(noted))
        return train_step(*given)

    get_accelerator().pin_memory, TrainingLoop.train_step = pin_memory, noting
    run_rank(rank, environment, arguments, log)
