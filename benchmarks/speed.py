"""ftrun against TRL's SFTTrainer, taking turns in one run on the same tokens, settings and cores.

make bench ARGS="--dataset rows.jsonl --cases lora"
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from ftrun import load_settings
from ftrun.data import prepare
from ftrun.planning import detect_hardware, make_plan
from ftrun.settings import Settings
from ftrun.settings_sources import as_flags

EXAMPLES_A_RANK = 16
CASES: dict[str, dict[str, Any]] = {
    "lora": {"method": "lora"},
    "lora-no-dropout": {"method": "lora", "lora_dropout": 0},
    "qlora": {"method": "qlora"},
    "full": {"method": "full"},
    "lora-ddp": {"method": "lora", "profile": "ddp", "num_processes": 2},
    "full-fsdp": {"method": "full", "profile": "fsdp", "num_processes": 2},
}


def batches_of(size: int, **options: Any) -> dict[str, Any]:
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": EXAMPLES_A_RANK // size} | options


TRL = {
    "defaults": batches_of(2),
    "batch-1": batches_of(1, activation_checkpointing=False),
    "batch-2": batches_of(2, activation_checkpointing=False),
    "padding-free-2": batches_of(2, activation_checkpointing=False, padding_free=True),
    "padding-free-4": batches_of(4, activation_checkpointing=False, padding_free=True),
    "padding-free-16": batches_of(16, activation_checkpointing=False, padding_free=True),
    "rebalance": batches_of(4, activation_checkpointing=False, train_sampling_strategy="batch_rebalance"),
    # Packing regroups the examples, so its steps, and its held-out loss, are not the others'.
    "packing": batches_of(1, activation_checkpointing=False, packing=True, gradient_accumulation_steps=1),
}


def execute(command: list[str], folder: Path, threads: int) -> float:
    """Returns when it began."""
    began, log = time.time(), folder / "log"
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "HF_HUB_DISABLE_TELEMETRY": "1"}
    with log.open("w") as file:
        if subprocess.run(command, env=environment, stdout=file, stderr=file, check=False).returncode:
            raise SystemExit(log.read_text()[-3000:])
    return began


def run_ftrun(settings: Settings, folder: Path, threads: int) -> dict[str, float]:
    flags = as_flags(settings.model_copy(update={"output_dir": str(folder / "out")}))
    execute([sys.executable, "-m", "ftrun", "train", *flags], folder, threads)
    record = json.loads((folder / "out/run/run.json").read_text())
    steps, evaluations = (
        [json.loads(line) for line in (folder / f"out/run/{name}.jsonl").read_text().splitlines()]
        for name in ("metrics", "evaluations")
    )
    return {
        "seconds": sum(step["step_seconds"] for step in steps),
        "peak": max(record["peak_bytes"]),
        "held_out": evaluations[-1]["loss"],
        "start_up": record["seconds"]["to_first_step"],
        "checks": record["seconds"]["probe"] + record["seconds"]["heaviest_micro_batch"],
    }


def run_trl(job: dict[str, Any], ranks: int, folder: Path, threads: int) -> dict[str, float]:
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    script = str(Path(__file__).with_name("trl_baseline.py"))
    began = execute([sys.executable, *launcher, script, json.dumps(job | {"output": str(folder)})], folder, threads)
    result = json.loads((folder / "result.json").read_text())
    return result | {"start_up": result["began"] - began, "checks": 0.0}


def matmul_rate(device: str, precision: str) -> float:
    """FLOP/s of a large square product, in a process of its own so that this one holds no device memory."""
    dtype = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}[precision]
    size = 8192 if device == "cuda" else 2048
    code = (
        "import torch; from torch.utils.benchmark import Timer;"
        f"a = torch.randn({size}, {size}, device='{device}', dtype=torch.{dtype});"
        "timer = Timer('a @ a', globals={'a': a}, num_threads=torch.get_num_threads());"
        "print(min(timer.blocked_autorange(min_run_time=3).times))"
    )
    return 2 * size**3 / float(subprocess.check_output([sys.executable, "-c", code], text=True).split()[-1])


def useful_flops(settings: Settings, data: Any) -> float:
    """The linear layers' products: forward, the inputs' gradients, and the weights' where they are trained."""
    from ftrun.planning.model_shape import read_shape

    shape = read_shape(settings)
    body = sum(linear.inputs * linear.outputs * linear.tokens for block in shape.blocks for linear in block.linears)
    weights = body * data.train.lengths.sum(
        dtype=float
    ) + shape.hidden * shape.vocabulary * data.train.target_counts.sum(dtype=float)
    return 2 * weights * (2 if settings.uses_adapter else 3)


def dump(examples: Any, path: Path) -> str:
    rows = (examples[index] for index in range(len(examples)))
    path.write_text("".join(json.dumps({"input_ids": i.tolist(), "labels": t.tolist()}) + "\n" for i, t in rows))
    return str(path)


def compare(case: str, arguments: argparse.Namespace, scratch: Path) -> bool:
    """Prints the case's rows. False if ftrun and TRL did not learn the same."""
    ranks = CASES[case].get("num_processes", 1)
    rows = arguments.steps * EXAMPLES_A_RANK * ranks + arguments.held_out
    settings = load_settings(
        environ={},
        **{"profile": "single"} | CASES[case],
        model_dir=arguments.model,
        dataset_dir=arguments.dataset,
        limit=rows,
        eval_fraction=arguments.held_out / rows,
        epochs=1,
        shuffle=False,
        scheduler="constant",
        warmup_ratio=0,
        sample_replies=0,
    )
    data, hardware = prepare(settings), detect_hardware()
    plan, threads = make_plan(settings, hardware, data.train.lengths), max(1, hardware.cores // ranks)
    job = {"model": arguments.model, "method": settings.method, "profile": plan.profile, "precision": plan.precision}
    job |= {"learning_rate": settings.peak_learning_rate, "lora_dropout": settings.lora_dropout}
    job |= {"tokens": dump(data.train, scratch / "tokens.jsonl"), "held_out": dump(data.eval, scratch / "held.jsonl")}
    rate = matmul_rate(plan.device, plan.precision) * (ranks if plan.device == "cuda" else 1)

    results: dict[str, list[dict[str, float]]] = {name: [] for name in ("ftrun", *arguments.trl)}
    for _ in range(arguments.repeats):
        for name, runs in results.items():
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                if name == "ftrun":
                    runs.append(run_ftrun(settings, Path(folder), threads))
                else:
                    runs.append(run_trl(job | {"options": TRL[name]}, ranks, Path(folder), threads))
            print(case, name, runs[-1], file=sys.stderr, flush=True)

    tokens, flops = int(data.train.lengths.sum()), useful_flops(settings, data)
    medians = {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]} for name, runs in results.items()
    }
    ours = medians["ftrun"]
    for name, median in medians.items():
        speeds = sorted(tokens / run["seconds"] for run in results[name])
        print(
            f"| {case} | {name if name == 'ftrun' else f'TRL {name}'} "
            f"| {tokens / median['seconds']:,.0f} ({speeds[0]:,.0f} to {speeds[-1]:,.0f}) "
            f"| {median['seconds'] / ours['seconds']:.2f}x "
            f"| {flops / median['seconds'] / rate:.0%} of {rate / 1e9:,.0f} "
            f"| {median['peak'] / 2**30:.2f} | {median['held_out']:.4f} "
            f"| {median['start_up']:.0f} ({median['checks']:.0f}) |",
            flush=True,
        )
    return all(
        abs(median["held_out"] / ours["held_out"] - 1) < 0.01 for name, median in medians.items() if name != "packing"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dataset", required=True, help="anything that DATASET_DIR takes")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--trl", nargs="+", choices=TRL, default=["defaults", "batch-1"], help="TRL's settings to run")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--held-out", type=int, default=4, help="rows for the held-out loss")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(
        "| case | trainer | real tokens/s, median (range) | ftrun's lead | share of matmul GFLOP/s | peak GiB "
        "| held-out loss | seconds to step 1 (of them checks) |\n" + "|---" * 8 + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        unequal = [case for case in arguments.cases if not compare(case, arguments, Path(scratch))]
    if unequal:
        raise SystemExit(f"The held-out losses are more than 1% apart in {', '.join(unequal)}: that is no fair race.")


if __name__ == "__main__":
    main()
