"""Signals, exit codes and requeues on real Slurm, with a stand-in for each node's training."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from launching.slurm.jobs import sbatch, started_cluster

from ftrun.cli import main
from support.command import FTRUN, flags, run

pytestmark = [pytest.mark.slow, pytest.mark.launch, pytest.mark.usefixtures("cluster")]

SAVES = {"until": "signal", "sleep": 2, "code": 75}
AWKWARD = "a b'c $(touch injected) `touch injected` 100%j #x é"


def nodes(*parts):
    return {"PYTHONPATH": str(Path(__file__).with_name("stand_in")), "TEST_NODES": json.dumps(parts)}


def given(node, start=0):
    return json.loads(Path(f"given-{start}-{node}.json").read_text())


def under_way(job, start=0):
    job.wait_for(lambda: all(Path(f"given-{start}-{node}.json").exists() for node in (0, 1)))
    return job


def test_awkward_text_arrives_unchanged_and_later_edits_do_not(submit, monkeypatch, tmp_path):
    (folder := tmp_path / f'{AWKWARD}"\nnext line').mkdir()
    monkeypatch.chdir(folder)
    prompt = f'{AWKWARD} "quoted" \\n\r\n#SBATCH --nodes=1\n{{folder}}'
    Path("run.yaml").write_text(f"system_prompt: {json.dumps(prompt)}\nepochs: 7\npartition: test\n")
    Path("prompt.txt").write_text("{query} = {output}")
    job = submit(
        "run.yaml",
        *("--setup", "export FROM_SETUP=$((6 * 7))", "--sbatch-option=--hold"),
        env=nodes({}, {}) | {"LORA_RANK": "4", "FTRUN_MEMORY": "2G", "SBATCH_PARTITION": "spare"},
        **{"output_dir": f"out {AWKWARD}", "job_dir": tmp_path / AWKWARD, "job_name": AWKWARD},
        **{"lora_rank": 8, "prompt_template": "prompt.txt", "gpus_per_node": 2, "time": "1h"},
    )
    Path("run.yaml").write_text("epochs: 1\n")
    Path("prompt.txt").write_text("changed")
    run(["scontrol", "release", job.id])
    job.assert_ends()

    assert "Finished." in job.log and "warning" not in job.log
    assert job.log_path.parent == tmp_path / AWKWARD
    assert (job.fields["Partition"], job.fields["MinMemoryNode"]) == ("test", "2G")
    for node in (0, 1):
        settings, environ = given(node).values()
        assert (settings["system_prompt"], settings["output_dir"]) == (prompt, f"out {AWKWARD}")
        assert (settings["epochs"], settings["lora_rank"]) == (7, 8)
        assert Path(settings["prompt_template"]).read_text() == "{query} = {output}"
        assert (settings["nodes"], settings["node_rank"], settings["num_processes"]) == (2, node, 4)
        assert (settings["head_address"], settings["head_port"]) == ("127.0.0.1", given(0)["settings"]["head_port"])
        assert 3000 < settings["time_budget"] < 3600
        assert (environ["FROM_SETUP"], environ["SLURM_JOB_NAME"]) == ("42", AWKWARD)
    assert not list(tmp_path.rglob("injected"))


def test_a_printed_script_works_alone(inputs, capfd):
    settings = inputs | {"nodes": 2, "output_dir": "out", "system_prompt": f"-{AWKWARD}\n#SBATCH --nodes=1"}
    assert main(["submit", "--print", "--job-name", AWKWARD, *flags(**settings)]) == 0
    Path("job.sbatch").write_text(capfd.readouterr().out)
    run(["sbatch", "--wait", "job.sbatch"], env=nodes({}, {}))
    assert given(1)["settings"]["system_prompt"] == settings["system_prompt"]
    assert given(1)["environ"]["SLURM_JOB_NAME"] == AWKWARD


def test_what_sbatch_refuses_is_bad_input(inputs, capfd):
    assert main(["submit", *flags(**inputs, output_dir="out", partition="nowhere")]) == 2
    assert "invalid partition" in capfd.readouterr().err.lower()


@pytest.mark.parametrize(
    ("parts", "code", "said"),
    [
        (({"sleep": 3}, {}), 0, "node 0 got to its end"),
        (({"sleep": 3, "code": 1}, {}), 1, "Node 0 failed"),
        (({"sleep": 3, "code": 2}, {"code": 2}), 2, "node 0 got to its end"),
        (({"code": 75}, {"sleep": 1, "code": 1}), 1, "Node 1 failed"),
        ((SAVES, {"kill": True, "sleep": 2}), 1, "a task was killed"),
        (({"until": "never"}, {"code": 2}), 2, "Ending the nodes that are still running"),
    ],
    ids=["long export", "failed export", "late records", "error beside a stop", "killed task", "waiting node"],
)
def test_the_nodes_exit_codes_make_the_jobs(parts, code, said):
    job = sbatch(env=nodes(*parts))
    job.assert_ends("FAILED" if code else "COMPLETED", code=code)
    assert said in job.log
    assert ("is not requeued" in job.log) == bool(code)


def test_requeues_end_at_the_cap():
    job = sbatch("--max-requeues", 1, env=nodes({"code": 75, "always": True}, {"always": True}))
    job.assert_ends("FAILED", code=75, restarts=1)
    assert "Requeue 1 of 1" in job.log and "reached --max-requeues 1" in job.log
    assert given(0, 0)["settings"]["head_port"] != given(0, 1)["settings"]["head_port"]


def test_a_signal_that_comes_while_the_nodes_start_is_not_lost():
    job = sbatch("--max-requeues", 0, env=nodes(SAVES, SAVES | {"deaf": 3}), options=["--time=60"])
    job.wait_for(lambda: "left" in job.log)
    run(["scancel", "--batch", "--signal=USR1", job.id])
    job.assert_ends("FAILED", code=75)
    assert job.log.count("got to its end") == 2


def test_slurms_own_warning_comes_and_requeues():
    job = sbatch(options=["--time=5", "--signal=B:USR1@295"], env=nodes(SAVES, SAVES))
    job.assert_ends(restarts=1)
    assert "SIGUSR1: asking every node" in job.log and "Requeue 1 of" in job.log


def test_a_job_that_overruns_its_limit_is_requeued():
    job = under_way(sbatch(env=nodes(SAVES, SAVES), options=["--signal=B:CONT@1"]))
    job.wait_for(lambda: job.fields["RunTime"] > "00:00:01")
    run(["scontrol", "update", f"JobId={job.id}", "EndTime=now+2"])
    job.wait_for(lambda: "start 2" in job.log)
    job.assert_ends(restarts=1)
    assert "reached its time limit" in job.log


@pytest.mark.parametrize("grace_time", [60, 0])
def test_a_pre_empted_job_saves_and_comes_back(grace_time):
    run(["scontrol", "update", "PartitionName=spare", f"GraceTime={grace_time}"])
    job = under_way(sbatch(options=["--partition=spare"], env=nodes(SAVES, SAVES)))
    run(["srun", "--nodes=2", "--gpus-per-node=2", "--cpus-per-task=8", "true"])
    job.assert_ends(restarts=1)
    assert job.log.count("got to its end") == 2


@pytest.mark.parametrize("proctrack", ["pgid", "linuxproc"])
def test_a_cancelled_job_has_time_to_save_and_stays_cancelled(proctrack, monkeypatch):
    with started_cluster(proctrack) as conf:
        monkeypatch.setenv("SLURM_CONF", conf)
        job = under_way(sbatch(env=nodes(SAVES, SAVES)))
        run(["scancel", job.id])
        job.assert_ends("CANCELLED", code=None)
        assert job.log.count("got to its end") == 2, job.log
        assert "was cancelled, and is not requeued" in job.log


@pytest.mark.parametrize("gpus", ["--gpus-per-task=1", "--gpus=4", "--gres=gpu:2"])
def test_train_in_an_allocation_takes_each_whole_node_and_passes_signals_on(gpus):
    layout = ["--nodes=2", "--ntasks-per-node=2", gpus, "--cpus-per-task=2"]
    command = ["salloc", *layout, "sh", "-c", 'echo $$; exec "$@"', "sh", *FTRUN, "train"]
    Path("model").mkdir()
    command += flags(model_dir="model", dataset_dir="model")
    with subprocess.Popen(command, env=os.environ | nodes(SAVES, SAVES), stdout=subprocess.PIPE, text=True) as shell:
        train = int(shell.stdout.readline())
        while shell.poll() is None and len(list(Path().glob("given-*.json"))) < 2:
            time.sleep(0.1)
        os.kill(train, signal.SIGTERM)
        assert shell.stdout.read().count("got to its end") == 2
    assert shell.returncode == 75
    assert [given(node)["settings"]["num_processes"] for node in (0, 1)] == [4, 4]
    assert given(1)["environ"]["SLURM_CPUS_ON_NODE"] == "4"


def test_srun_with_a_train_for_each_gpu_is_refused(inputs):
    command = ["srun", "--ntasks=2", "--nodes=1", sys.executable, "-m", "ftrun", "train", *flags(**inputs)]
    assert "--ntasks-per-node=1" in run(command, expect=2).output
