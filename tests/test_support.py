"""The guards in the helpers, on which the other tests lean."""

import os
import sys
from functools import partial
from pathlib import Path

import pytest

from support.command import ftrun, run
from support.forks import fork
from support.runs import launched, workers

PLANTING = """
import json, os, runpy
from support.planted import FAULTS, faults

def plant(fault, reached):
    environment = faults({"at": "step", "step": 2, "during_save": True} | fault)
    [planted] = json.loads(environment["TEST_FAULTS"])
    with_fault = runpy.run_path(str(FAULTS / "sitecustomize.py"))["with_fault"]
    with_fault(lambda step: None, planted, lambda step: step)(reached)

def test_fired(): plant({}, 2)
def test_missed(): plant({}, 1)
def test_spared(): plant({"never": True}, 1)
def test_reached(): plant({"never": True}, 2)
"""


def test_a_fault_that_does_not_do_as_planted_fails_its_test(tmp_path, pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("support.planted")
    (tmp_path / "test_planting.py").write_text(PLANTING)
    environment = {"PYTHONPATH": os.fspath(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-v", "-p", "support.planted"]
    said = run(command, expect=1, env=environment, cwd=tmp_path).output
    for outcome in ("fired PASSED", "missed FAILED", "spared PASSED", "reached FAILED"):
        assert f"::test_{outcome}" in said
    assert "a planted fault never fired" in said and "a planted fault fired" in said


@pytest.mark.parametrize("start", [workers, launched, partial(ftrun, "train")], ids=["workers", "launched", "ftrun"])
def test_a_run_that_names_no_precision_is_refused(start, tmp_path):
    with pytest.raises(AssertionError, match="name its precision"):
        start(model_dir=tmp_path / "none", output_dir=tmp_path)


@pytest.mark.launch
def test_a_fork_has_its_imports_done():
    process = fork(exec, "import sys; sys.exit('support.warm' not in sys.modules)")
    process.join(300)
    assert process.exitcode == 0
