"""With dropout on, a run is the same on every layout, compiled or not, and across a resume."""

import json

import pytest

from support import tiny
from support.command import ftrun
from support.compiled import QUICK
from support.runs import assert_engine, assert_same_run, faults, metrics_of, record_of, workers

pytestmark = pytest.mark.launch
TRACED = {"trainer": json.dumps({"torch_compile_backend": QUICK})}


@pytest.fixture(autouse=True)
def no_compile_cache_named(monkeypatch):
    """A test that compiled in this process leaves one, and ranks would take it for the user's choice."""
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)


@pytest.fixture(scope="module")
def noisy(job, tmp_path_factory):
    """The rows share a prompt, which some micro-batches compute once and others cannot."""
    rows = [row | {"instruction": "red green blue " * 3 + row["instruction"]} for row in tiny.make_rows(17)]
    rows = tiny.write_jsonl(tmp_path_factory.mktemp("prompted") / "rows.jsonl", rows)
    return job | {"dataset_dir": rows, "lora_dropout": 0.3, "micro_batch_tokens": 128}


@pytest.fixture(scope="module")
def stock(noisy, tmp_path_factory):
    """By method: one process, one example at a time, PEFT's own layers and no fast path."""
    outputs = {}

    def output(method):
        if method not in outputs:
            outputs[method] = tmp_path_factory.mktemp(method)
            settings = noisy | {"micro_batch_tokens": 1, "fast_paths": False}
            workers(**settings, method=method, output_dir=outputs[method])
        return outputs[method]

    return output


def test_dropout_moves_the_run_far_enough_to_be_seen(noisy, stock, tmp_path):
    workers(**noisy | {"lora_dropout": 0.29}, method="lora", output_dir=tmp_path)
    with pytest.raises(AssertionError):
        assert_same_run(tmp_path, stock("lora"), noisy["model_dir"])


@pytest.mark.parametrize(
    ("method", "profile", "ranks", "more"),
    [
        ("lora", "zero3", 2, {"compile": True}),
        ("qlora", "ddp", 3, {"keep_dequantized": True}),
        ("lora", "ddp", 2, TRACED | {"recompute_layers": 1}),
        ("full", "fsdp", 2, TRACED | {"recompute_layers": 1}),
        pytest.param("qlora", "fsdp", 2, TRACED | {"recompute_layers": 2}, marks=pytest.mark.slow),
        pytest.param("full", "ddp", 2, TRACED, marks=pytest.mark.slow),
    ],
)
def test_every_layout_gives_the_stock_run(noisy, stock, tmp_path, method, profile, ranks, more):
    layout = {"method": method, "profile": profile, "verbose": True} | more
    result = workers(ranks, **noisy, **layout, output_dir=tmp_path, env={"TORCH_LOGS": "recompiles"})
    assert_engine(tmp_path, profile, ranks)
    assert_same_run(tmp_path, stock(method), noisy["model_dir"])
    record = record_of(tmp_path)
    assert record["compiled"] == record["paths"]["compiled_layers"] == ("trainer" in more)
    assert record["paths"]["dequantized_weights"] == ("keep_dequantized" in more)
    assert ("The layers are not compiled: ZeRO-3" in result.output) == (profile == "zero3")
    assert "Recompiling" not in result.output and "Dropout depends" not in result.output


def test_noise_is_the_same_after_a_resume_on_another_layout(noisy, tmp_path):
    settings = noisy | {"method": "lora", "trainer": json.dumps({"neftune_noise_alpha": 5})}
    workers(**settings, output_dir=tmp_path / "unbroken")
    stop = faults({"at": "step", "step": 2, "signal": "SIGTERM"})
    workers(2, **settings, profile="fsdp", output_dir=(output := tmp_path / "moved"), env=stop, expect=75)
    workers(3, **settings | {"micro_batch_tokens": 40}, profile="ddp", output_dir=output)
    assert_engine(output, "ddp", 3)
    assert_same_run(output, tmp_path / "unbroken", noisy["model_dir"])


def test_noise_that_the_model_draws_itself_is_named(job, tmp_path):
    model = tiny.make_model(tmp_path / "model", attention_dropout=0.1)
    result = workers(**job | {"model_dir": model}, max_steps=1, output_dir=tmp_path / "out")
    assert "Dropout depends on the ranks and the micro-batches: the model draws its own" in result.output


@pytest.mark.slow
def test_without_a_compiler_the_run_goes_on_eagerly(noisy, stock, tmp_path):
    settings = noisy | {"method": "lora", "compile": True, "cache_dir": tmp_path / "cache"}
    result = ftrun("train", env={"CXX": str(tmp_path / "none")}, **settings, output_dir=tmp_path / "out")
    (line,) = [line for line in result.output.splitlines() if "The layers are not compiled" in line]
    assert "C++ compiler" in line and "Traceback" not in result.output
    assert not any(record_of(tmp_path / "out")["paths"][name] for name in ("compiled_layers", "compiled_loss"))
    assert_same_run(tmp_path / "out", stock("lora"), noisy["model_dir"])


@pytest.mark.slow
def test_real_kernels_give_the_same_and_a_later_start_finds_them_in_the_cache(noisy, stock, tmp_path):
    settings = noisy | {"method": "lora", "compile": True, "profile": "fsdp", "cache_dir": tmp_path / "cache"}
    stop = faults({"at": "step", "step": 2, "signal": "SIGTERM"})
    ftrun("train", **settings, output_dir=(output := tmp_path / "out"), env=stop, expect=75)
    built = set((tmp_path / "cache/compiled").rglob("*.so"))
    ftrun("train", **settings, output_dir=output)
    assert built and set((tmp_path / "cache/compiled").rglob("*.so")) == built
    assert_engine(output, "fsdp", 2)
    assert record_of(output)["paths"]["compiled_layers"] and record_of(output)["paths"]["compiled_loss"]
    assert_same_run(output, stock("lora"), noisy["model_dir"])


def test_fp8_is_refused_on_a_cpu_and_past_that_is_part_of_the_run(noisy, tmp_path):
    settings = noisy | {"method": "lora", "precision": "bf16", "fp8": True}
    assert "--fp8 needs an NVIDIA GPU" in workers(**settings, output_dir=tmp_path / "cpu", expect=2).output
    # torch has the same product for CPUs, only slow.
    for profile, ranks in (("single", 1), ("fsdp", 2)):
        allowed = faults({"at": "fp8_refusal", "returns": None})
        workers(ranks, **settings, profile=profile, output_dir=tmp_path / profile, env=allowed)
        assert_engine(tmp_path / profile, profile, ranks)
    single, sharded = ([line["loss"] for line in metrics_of(tmp_path / name)] for name in ("single", "fsdp"))
    assert single[-2] < single[0] - 0.1 and sharded == pytest.approx(single, abs=0.02)
    result = workers(**settings | {"fp8": False}, output_dir=tmp_path / "single", expect=2)
    assert "fp8 was True, and is now False" in result.output
