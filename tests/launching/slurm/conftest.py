import os
import sys
from pathlib import Path

import pytest
from launching.slurm.jobs import Job, started_cluster

from ftrun.cli import main
from support import tiny
from support.command import flags, run


@pytest.fixture(scope="session")
def slurm_conf():
    with started_cluster() as conf:
        yield conf


@pytest.fixture
def cluster(slurm_conf, monkeypatch, tmp_path):
    """Slurm's commands reach the test cluster, from an empty working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_CONF", slurm_conf)
    monkeypatch.setenv("PYTHON", sys.executable)
    for name in [name for name in os.environ if name.startswith(("SBATCH_", "SALLOC_", "SRUN_", "SCANCEL_"))]:
        monkeypatch.delenv(name)
    yield
    run(["scancel", "--user=root"], env={"SLURM_CONF": slurm_conf})


@pytest.fixture(scope="session")
def inputs(tiny_llama, tmp_path_factory):
    rows = tiny.write_jsonl(tmp_path_factory.mktemp("rows") / "rows.jsonl", tiny.make_rows(48))
    return {"model_dir": tiny_llama, "dataset_dir": rows, "max_steps": 6, "global_batch_size": 8, "precision": "fp32"}


@pytest.fixture
def submit(cluster, inputs, capfd, monkeypatch):
    def submitted(*arguments, env=None, **settings):
        capfd.readouterr()
        with monkeypatch.context() as patch:
            for name, value in (env or {}).items():
                patch.setenv(name, value)
            code = main(["submit", *arguments, *flags(**{"nodes": 2, "output_dir": "out"} | inputs | settings)])
        out, err = capfd.readouterr()
        assert code == 0, err
        return Job(out.splitlines()[-1], Path(out.partition("Log:    ")[2].rsplit("\n", 2)[0]))

    return submitted
