"""Kills a random process of `ftrun train` at random moments, reruns it, and checks that no run is lost.

Each run trains a tiny model to a MinIO server on loopback, which must be on PATH. Every start takes a random layout.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import json

from ftrun.launching.launcher import is_alive
from support import tiny
from support.command import FTRUN, flags, ftrun
from support.runs import assert_same_run, wait_until
from support.s3_server import Server, new_bucket

LAYOUTS = [("single", 1)] * 5 + [("ddp", 2), ("fsdp", 2), ("zero3", 2)]
# A run is killed once in each, in this order. Moments drawn evenly in time would nearly all fall among the imports.
PHASES = ["start-up", *["step", "save"] * 3, "export", "upload", "upload"]


def moment_in(phase: str, work: Path, checkpoints: Path, chance: random.Random) -> tuple[Callable[[], bool], float]:
    """What shows that the phase has begun, and how long after that to kill."""
    began = time.time()

    def fresh(folder: Path, pattern: str) -> bool:
        with suppress(FileNotFoundError):
            return any(path.stat().st_mtime > began for path in folder.glob(pattern))
        return False

    def in_state(*states: str) -> bool:
        return fresh(work, "run/run.json") and json.loads((work / "run/run.json").read_text())["state"] in states

    return {
        "start-up": (lambda: True, chance.uniform(0, 15)),
        "step": (lambda: fresh(work, "run/metrics.jsonl"), chance.uniform(0, 0.4)),
        "save": (lambda: fresh(checkpoints, "*/unfinished"), chance.uniform(0, 0.01)),
        "export": (lambda: in_state("exporting", "finished"), chance.uniform(0, 0.3)),
        "upload": (lambda: (work / "manifest.json").exists() and uploading(work), chance.uniform(0, 0.1)),
    }[phase]


def uploading(work: Path) -> bool:
    return (work / "manifest.json").stat().st_mtime > time.time() - 1 or "upload is left" in log_of(work).read_text()


def log_of(work: Path) -> Path:
    return work.with_suffix(".log")


def start_and_kill(
    command: list[str], work: Path, moment: tuple[Callable[[], bool], float], chance: random.Random
) -> str:
    """Returns which process was killed, or nothing if the run ended first."""
    with log_of(work).open("w") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
    has_begun, delay = moment
    while process.poll() is None and not has_begun():
        time.sleep(0.004)
    time.sleep(delay)
    role, family = "", [process]
    with suppress(psutil.NoSuchProcess):
        family += process.children(recursive=True)
        victim = chance.choice([member for member in family if is_alive(member)] or [process])
        found = "command" if victim == process else "launcher" if victim.ppid() == process.pid else "rank"
        if process.poll() is None:
            victim.kill()
            role = found
    code = process.wait(300)
    assert code in ((0, 1, -9) if role else (0,)), log_of(work).read_text()
    wait_until(lambda: not any(map(is_alive, family)), 30)
    return role


def soak(kills: int, chance: random.Random, scratch: Path) -> None:
    rows = tiny.write_jsonl(scratch / "rows.jsonl", tiny.make_rows(50))
    model = tiny.make_model(scratch / "model", hidden_size=128, intermediate_size=512)
    common = {"model_dir": model, "dataset_dir": rows, "global_batch_size": 8, "max_steps": 40, "lora_dropout": 0}
    common |= {"precision": "fp32", "learning_rate": 1e-3, "cache_dir": scratch / "cache"}
    for method in ("full", "lora"):
        ftrun("train", **common, method=method, output_dir=scratch / method)

    server, tally, runs = Server(scratch).start(), Counter[tuple[str, str]](), 0
    try:
        bucket = new_bucket(server, pytest.MonkeyPatch())
        while tally.total() < kills:
            runs += 1
            method, work, output = ("lora", "full")[runs % 2], scratch / f"work-{runs}", f"{bucket.uri}/run-{runs}"
            settings = common | {"method": method, "output_dir": output, "work_dir": work, "save_steps": 2}
            settings["checkpoint_dir"] = checkpoints = scratch / f"checkpoints-{runs}"
            for phase in PHASES[: kills - tally.total()]:
                profile, ranks = chance.choice(LAYOUTS)
                command = [*FTRUN, "train", *flags(**settings, profile=profile, num_processes=ranks)]
                if role := start_and_kill(command, work, moment_in(phase, work, checkpoints, chance), chance):
                    tally[phase, role] += 1
                print(f"run {runs}, {method} on {profile}, {phase}: killed {role or 'nothing'}", flush=True)
            ftrun("train", **settings)
            ftrun("verify", output)
            bucket.fs.get(f"{output}/", f"{scratch}/published-{runs}/", recursive=True)
            assert_same_run(scratch / f"published-{runs}", scratch / method, model)
            print(f"run {runs} ended as the unbroken one", flush=True)
    finally:
        server.kill()
    print(f"{tally.total()} kills in {runs} runs; every run ended with the unbroken run's weights and each step once.")
    for part in (0, 1):
        print(dict(Counter(key[part] for key in tally.elements())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as folder:
        soak(arguments.kills, random.Random(arguments.seed), Path(folder))
