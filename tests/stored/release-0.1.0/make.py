"""Writes this folder with the release itself. Never run it with later code: the files stand for what users hold.

From a checkout of 453c654, with its environment:

    PYTHONPATH=tests python PATH/TO/make.py [RUN...]

Runs use the rows of checkpoint-1 and, unless in 4 bits, its model, by relative paths. Logs, which name the host,
go. The job script's two absolute paths become @FOLDER@ and @PYTHON@.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import re
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import ftrun
from ftrun.cli import build_parser
from ftrun.cli.parsing import metavar_of
from ftrun.finishing import Result
from ftrun.launching.slurm_settings import SlurmSettings
from ftrun.settings_sources import extra
from support import command, tiny
from support.runs import assert_engine, faults, metrics_of, workers

HERE = Path(__file__).resolve().parent
COMMON = {"model_dir": "model", "dataset_dir": "rows.jsonl", "precision": "fp32", "max_steps": 6}
# Dropout and noise are drawn for each micro-batch, so the budget is not left to the machine's plan.
COMMON |= {"global_batch_size": 3, "micro_batch_tokens": 48, "learning_rate": 0.03}
ADAPTER = COMMON | {"method": "lora", "lora_rank": 2, "lora_dropout": 0}
FULL = COMMON | {"method": "full"}
# Without an id for its base, an adapter names it by an absolute path.
FINISHED = ADAPTER | {"base_model_id": "example/tiny", "eval_fraction": 0.2, "eval_steps": 3, "keep_checkpoints": 1}
# name: profile, ranks, settings
RUNS = {
    "qlora": ("single", 1, ADAPTER | {"method": "qlora", "model_dir": "model-for-qlora"}),
    "experts": ("single", 1, ADAPTER | {"method": "qlora", "model_dir": "model-for-experts"}),
    "lora": ("ddp", 2, ADAPTER | {"lora_dropout": 0.3}),
    "full": ("fsdp", 2, FULL),
    "lora-zero3": ("zero3", 2, ADAPTER),
    "finished": ("single", 1, FINISHED),
    "plain": ("single", 1, FULL),
    "adam_beta1": ("single", 1, FULL | {"trainer": '{"adam_beta1": 0.5}'}),
    "adam_beta2": ("single", 1, FULL | {"trainer": '{"adam_beta2": 0.5}'}),
    "adam_epsilon": ("single", 1, FULL | {"trainer": '{"adam_epsilon": 0.01}'}),
    "neftune_noise_alpha": ("single", 1, FULL | {"trainer": '{"neftune_noise_alpha": 5}'}),
    "sgd": ("single", 1, FULL | {"optimizer": "sgd", "learning_rate": 0.3}),
}
STOPPED = ("qlora", "experts", "lora", "full", "lora-zero3")
STOP_STEP = 2
# What some settings need beside them.
COMPANIONS = {"streaming": {"max_steps": 1}, "input_key": {"output_key": "b"}, "node_rank": {"nodes": 3}}


def keep(output):
    shutil.rmtree(f"{output}/run/logs", ignore_errors=True)
    shutil.rmtree(HERE / output, ignore_errors=True)
    shutil.copytree(output, HERE / output, ignore=shutil.ignore_patterns("lock"))


def train(name):
    profile, ranks, settings = RUNS[name]
    unbroken = name if name == "finished" else f"unbroken-{name}"
    workers(ranks, **settings, profile=profile, output_dir=unbroken)
    assert_engine(unbroken, profile, ranks)
    run = {"profile": profile, "ranks": ranks, "settings": settings}
    run |= {key: [line[key] for line in metrics_of(unbroken)] for key in ("loss", "grad_norm", "learning_rate")}
    if name in STOPPED:
        stop = faults({"at": "step", "step": STOP_STEP, "signal": "SIGTERM"})
        workers(ranks, expect=75, env=stop, **settings, profile=profile, output_dir=name)
        Path(name, "run/report.html").unlink()
        keep(name)
        command.ftrun("export", f"{name}/checkpoints", f"exported-{name}")
        run["exported_loss"] = loss_of(f"exported-{name}")
    if name == "finished":
        keep(name)
        run["reply"] = command.ftrun("chat", name, prompt="Reverse runs cat", max_new_tokens=4).stdout
    return run


def loss_of(model):
    from transformers import AutoModelForCausalLM

    from support.reference import examples_in, summed_loss, target_count

    examples, loaded = examples_in(Path("rows.jsonl"), model), AutoModelForCausalLM.from_pretrained(model)
    return sum(summed_loss(loaded, example).item() for example in examples) / target_count(examples)


def make_qlora_model(name, *architecture, **more):
    """With AVX-512, bitsandbytes takes the wrong scales for a layer with 16 inputs, which checkpoint-1's model has."""
    sizes = {"hidden_size": 8, "intermediate_size": 64, "num_hidden_layers": 1, "initializer_range": 0.3}
    keep(tiny.make_model(name, *architecture, **sizes | more, num_attention_heads=2, num_key_value_heads=1))


def queue_a_job():
    """`ftrun submit`, to an sbatch that only answers."""
    Path("sbatch").write_text("#!/bin/sh\necho 1\n")
    Path("sbatch").chmod(0o755)
    path = {"PATH": f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}"}
    command.ftrun("submit", env=path, **FULL, nodes=2, time="1h", output_dir="output")
    [folder] = Path.cwd().glob("ftrun-jobs/*")
    script = (folder / "job.sbatch").read_text().replace(str(folder), "@FOLDER@/job")
    (HERE / "job").mkdir(exist_ok=True)
    (HERE / "job/job.sbatch").write_text(
        script.replace(sys.executable, "@PYTHON@").replace(str(Path.cwd()), "@FOLDER@")
    )
    shutil.copy(folder / "settings.yaml", HERE / "job")


def words_for(parser):
    """A command line that gives every argument."""
    words = []
    for action in sorted(parser._actions, key=lambda action: bool(action.option_strings)):
        value = next(iter(action.choices)) if action.choices else "1"
        if not action.option_strings:
            words.append(value)
        elif not isinstance(action, argparse._HelpAction):
            words += [flag if action.nargs == 0 else f"{flag}={value}" for flag in action.option_strings]
    return " ".join(words)


def variables():
    """For each, a text that moves its setting off the default, and the value that it gives."""
    found = {}
    for name, field in ftrun.Settings.model_fields.items():
        companions = COMPANIONS.get(name, {}) | ({"method": "qlora"} if name == "merge_base" else {})
        default = ftrun.Settings().model_dump(mode="json")[name]
        for text in ["2", "0.5", "true", "false", "5", '{"adam_beta1": 0.5}', *metavar_of(field).split("|")]:
            with contextlib.suppress(ftrun.UserError):
                settings = ftrun.load_settings(environ={f"FTRUN_{name.upper()}": text}, **companions)
                if (value := settings.model_dump(mode="json")[name]) != default:
                    break
        else:
            raise AssertionError(f"no text moves {name}")
        for variable in [f"FTRUN_{name.upper()}", *([name.upper()] if extra(field, "bare") else [])]:
            found[variable] = {"setting": name, "text": text, "value": value, "beside": companions}
    return found


def interface():
    [commands] = [action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction)]
    return {
        "commands": {name: words_for(parser) for name, parser in commands.choices.items()},
        "variables": variables(),
        "submit_variables": [f"FTRUN_{name.upper()}" for name in SlurmSettings.model_fields],
        "exported": ftrun.__all__,
        "result_fields": [field.name for field in dataclasses.fields(Result)],
    }


def write(name, sections):
    """An entry a line."""

    def section(value):
        if not isinstance(value, dict):
            return json.dumps(value)
        return "{\n" + ",\n".join(f'    "{key}": {json.dumps(entry)}' for key, entry in value.items()) + "\n  }"

    lines = [f'  "{key}": {section(value)}' for key, value in sections.items()]
    (HERE / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(names):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ.update(GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", XDG_CACHE_HOME=folder)
        shutil.copytree(HERE.parent / "checkpoint-1/model", "model")
        shutil.copy(HERE.parent / "checkpoint-1/rows.jsonl", ".")
        if not names:
            write("interface.json", interface())
            queue_a_job()
        if not names or "qlora" in names:
            make_qlora_model("model-for-qlora")
        if not names or "experts" in names:
            make_qlora_model("model-for-experts", "mixtral", intermediate_size=16)
        kept = json.loads((HERE / "runs.json").read_text()) if names else {}
        write("runs.json", kept | {name: train(name) for name in names or RUNS})
    for path in HERE.rglob("*"):
        if path.is_file() and path.name != "make.py":
            private = [folder, sys.prefix, str(Path(ftrun.__file__).parent)]
            private += [] if path.suffix == ".safetensors" else [socket.gethostname()]
            found = re.search("|".join(rf"{re.escape(word)}\b" for word in private), path.read_text("latin-1"))
            assert not found, f"{path} holds {found[0]}"


if __name__ == "__main__":
    main(sys.argv[1:])
