"""The main job through the real command, on the torch that `torch.sh` put first on the path."""

import json
import os
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from support.command import ftrun
from support.compiled import QUICK
from support.runs import assert_engine, assert_same_run, metrics_of, record_of

EXPECTED = os.environ["EXPECTED_TORCH"]


def test_this_torch_is_in_use_and_installing_ftrun_would_keep_it():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (needed,) = [found for found in map(Requirement, project["dependencies"]) if found.name == "torch"]
    assert torch.__version__.partition("+")[0] == EXPECTED
    assert EXPECTED in needed.specifier
    assert "99" in needed.specifier


@pytest.mark.launch
def test_qlora_trains_alike_on_one_rank_and_compiled_and_sharded_over_two(job, tmp_path):
    for profile, ranks, block in (("single", 1, {}), ("fsdp", 2, {"torch_compile_backend": QUICK})):
        job = job | {"lora_dropout": 0.1, "trainer": json.dumps(block)}
        ftrun("train", **job, method="qlora", profile=profile, num_processes=ranks, output_dir=tmp_path / profile)
        assert_engine(tmp_path / profile, profile, ranks)
        assert record_of(tmp_path / profile)["compiled"] == bool(block)
        assert record_of(tmp_path / profile)["versions"]["torch"].partition("+")[0] == EXPECTED
    steps = metrics_of(tmp_path / "single")
    assert steps[-2]["loss"] < steps[0]["loss"] - 0.1
    assert_same_run(tmp_path / "fsdp", tmp_path / "single", job["model_dir"])


@pytest.mark.launch
def test_a_command_that_imports_triton_ends_with_no_report_of_leaks(tiny_llama):
    pytest.importorskip("triton")
    assert "leaked" not in ftrun("plan", model_dir=tiny_llama, hardware="1xA100-80GB").output
