"""Ranks that are started before the plan is known."""

import os
import subprocess

import psutil
import pytest
import torch

from ftrun.launching.launcher import is_alive
from support import tiny
from support.command import FTRUN, flags, ftrun
from support.runs import assert_engine, assert_same_run, faults, wait_until

pytestmark = pytest.mark.launch


@pytest.mark.skipif(torch.cuda.is_available(), reason="the guess would be right")
def test_a_wrong_guess_of_the_hardware_changes_nothing(lora, unbroken, tmp_path):
    (tool := tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\ntouch $0.asked\n" + "".join(f"echo {n}, GPU-{n}, A100, 80000, 8.0, Disabled\n" for n in (0, 1))
    )
    tool.chmod(0o755)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0,1"}
    ftrun("train", env=environment, **lora, output_dir=(output := tmp_path / "out"))
    assert (tmp_path / "nvidia-smi.asked").exists()
    assert_engine(output, "single", 1)
    assert_same_run(output, unbroken, lora["model_dir"])


@pytest.mark.parametrize("ending", ["training", "a bad row", "SIGTERM", "SIGKILL"])
def test_waiting_ranks_train_or_end_with_the_command(lora, tmp_path, ending):
    planted = faults(
        {"at": "planning", "touch": tmp_path / "held", "wait_for": tmp_path / "go"},
        {"at": "step", "touch": tmp_path / "pid", "never": ending != "training"},
    )
    settings = lora | {"num_processes": 2, "output_dir": tmp_path / "out"}
    if ending == "a bad row":
        settings["dataset_dir"] = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"instruction": "no answer"}])
    process = psutil.Popen([*FTRUN, "train", *flags(**settings)], env=os.environ | planted, stderr=subprocess.PIPE)
    family = [process]
    try:
        wait_until(lambda: (tmp_path / "held").exists() or process.poll() is not None)
        wait_until(lambda: len(process.children(recursive=True)) >= 3 or process.poll() is not None)
        family += process.children(recursive=True)
        assert len(family) >= 4
        {"SIGTERM": process.terminate, "SIGKILL": process.kill}.get(ending, (tmp_path / "go").touch)()
        said = process.communicate(timeout=300)[1].decode()
        assert process.returncode == {"training": 0, "a bad row": 2, "SIGTERM": 75, "SIGKILL": -9}[ending], said
        wait_until(lambda: not any(map(is_alive, family)), 60)
    finally:
        for member in filter(is_alive, family):
            member.kill()
    assert "Traceback" not in said
    if ending == "training":
        assert int((tmp_path / "pid").read_text()) in [member.pid for member in family]
        assert_engine(tmp_path / "out", "ddp", 2)
    elif ending != "SIGKILL":
        assert not (tmp_path / "out").exists()
