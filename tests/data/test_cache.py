import hashlib
import os
import pickle
import re
import shutil
import struct
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from ftrun.data import preparing, workers
from ftrun.errors import UserError
from support import command, tiny

ROWS = tiny.make_rows(30)


def built_at(prepared):
    return (prepared.train.folder / "input_ids").stat().st_ino, (
        prepared.train.folder / "record.json"
    ).stat().st_mtime_ns


def test_the_fingerprint_keeps_its_definition(bench):
    """Checkpoints store it, so a change here would stop older runs from resuming."""
    rows = [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}, {"input_ids": [8, 9]}]
    examples = bench.prepare(rows).train

    def expected(*columns):
        digests = [hashlib.sha256(struct.pack(f"<{len(column)}i", *column)).digest() for column in columns]
        return hashlib.sha256(b"".join(digests)).hexdigest()

    assert examples.fingerprint() == expected([3, 2], [5, 6, 7, 8, 9], [-100, 6, 7, 8, 9])
    assert examples.fingerprint(1) == expected([3], [5, 6, 7], [-100, 6, 7])
    assert examples.fingerprint(0) == expected([], [], [])
    assert (examples.lengths.dtype, examples[-1].input_ids.dtype) == (np.int32, np.int64)
    assert pickle.loads(pickle.dumps(examples))[1].labels.tolist() == [8, 9]


def test_the_cache_follows_content_and_not_names_or_times(bench):
    first = bench.prepare(path := bench.write("a.jsonl", ROWS))
    stamp = built_at(first)
    again = bench.prepare(bench.write("b.jsonl", ROWS), learning_rate=1.0, seed=1)
    assert (built_at(again), again.train.origin(2), again.stats) == (stamp, "b.jsonl, line 3", first.stats)
    status = os.stat(path)  # noqa: PTH116
    bench.write("a.jsonl", ROWS[::-1])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert bench.show(bench.prepare(path)) == bench.show(first)[::-1]


def test_the_cache_follows_the_tokenizer_and_the_settings(bench):
    rows, prompt = [*ROWS, {"text": "red " * 30}], bench.write("prompt", "S")
    changes = [{}, {"max_seq_len": 20}, {"train_on_prompts": True}, {"limit": 3}, {"block_size": 8}]
    changes += [{"task": "completion"}, {"add_tokens": ("verse",)}, {"system_prompt_file": prompt}]
    changes += [{"system_prompt_file": prompt, "system_prompt_mode": "prefix"}]
    seen = {bench.prepare(rows, **change).train.fingerprint() for change in changes}
    seen.add(bench.prepare(rows, system_prompt_file=bench.write("prompt", "T")).train.fingerprint())
    bench.use(tiny.make_tokenizer("x" + tiny.CHATML))
    seen.add(bench.prepare(rows).train.fingerprint())
    assert len(seen) == len(changes) + 2


@pytest.mark.parametrize("module", ["encoding.py", "chat/turns.py", "readers/rows.py"])
def test_the_cache_follows_the_code_in_every_folder(bench, tmp_path, monkeypatch, module):
    before = bench.prepare(ROWS).train.folder
    package = shutil.copytree(Path(preparing.__file__).parent, tmp_path / "package")
    monkeypatch.setattr(preparing, "__file__", str(package / "preparing.py"))
    assert bench.prepare(ROWS).train.folder == before
    (package / module).write_text((package / module).read_text() + "# changed\n")
    assert bench.prepare(ROWS).train.folder != before


def test_a_damaged_entry_is_rebuilt_and_so_is_a_whole_one_on_request(bench):
    first = bench.prepare(ROWS)
    expected, stamp = bench.show(first), built_at(first)
    assert built_at(bench.prepare(ROWS, rebuild_cache=True)) != stamp
    assert bench.show(first) == expected
    (first.train.folder / "labels").write_bytes(b"")
    assert bench.shown(ROWS) == expected


def test_eval_fraction(bench):
    def lines(examples):
        return [int(re.search(r"\d+", examples.origin(index))[0]) for index in range(len(examples))]

    prepared, whole = bench.prepare(ROWS, eval_fraction=0.2), bench.shown(ROWS)
    assert sorted(lines(prepared.train) + lines(prepared.eval)) == list(range(1, 31))
    assert lines(prepared.eval) == sorted(np.random.RandomState(42).permutation(30)[:6] + 1)
    assert bench.show(prepared) == [whole[line - 1] for line in sorted(lines(prepared.train))]
    assert lines(bench.prepare(ROWS, eval_fraction=0.2, shuffle_seed=1).eval) != lines(prepared.eval)
    with pytest.raises(UserError, match="leaves none"):
        bench.prepare(ROWS[:1], eval_fraction=0.2)


def test_limit_and_debug(bench):
    held_out = (bench.write("held.jsonl", ROWS),)
    prepared = bench.prepare(tiny.make_rows(150), limit=7, eval_dataset=held_out)
    assert (len(prepared.train), len(prepared.eval)) == (7, 7)
    assert len(bench.prepare(tiny.make_rows(150), debug=True).train) == 100


def test_streaming_stops_exactly_and_gives_a_prefix(bench):
    rows = [{"text": "red " * index} if index % 3 == 1 else row for index, row in enumerate(ROWS)]
    sources = (bench.write("a.jsonl", rows), bench.write("b.json", "[{broken"))
    options = {"streaming": True, "max_steps": 2, "batch_size": 3, "grad_accum": 1, "block_size": 8}
    whole = bench.prepare(sources[:1], block_size=8).train
    for needed, count in ((None, 6), (1, 1), (17, 17)):
        streamed = bench.prepare(sources, needed, **options).train
        assert (len(streamed), streamed.fingerprint()) == (count, whole.fingerprint(count))
    assert bench.prepare(sources[:1], 10**6, **options).train.fingerprint() == whole.fingerprint()


@pytest.mark.launch
def test_the_number_of_cores_changes_nothing(bench, monkeypatch, capfd):
    rows = [*tiny.make_rows(2500), {"other": 1}, *({"text": "red " * count} for count in range(300))]
    results = []
    for cores in (1, 3):
        monkeypatch.setattr(workers, "usable_cores", lambda cores=cores: cores)
        prepared = bench.prepare(rows, skip_bad_rows=True, rebuild_cache=True)
        results.append((prepared.train.fingerprint(), prepared.stats, prepared.warnings))
    assert results[0] == results[1]
    assert "fork" not in capfd.readouterr().err
    with pytest.raises(UserError, match="line 2501"):
        bench.prepare(rows)


@pytest.mark.launch
def test_a_killed_build_leaves_nothing_in_the_way_of_concurrent_ones(bench):
    path, cache = bench.write("a.jsonl", tiny.make_rows(8000)), bench.folder / ".cache"
    line = [*command.FTRUN, "data", *command.flags(model_dir=bench.model, dataset_dir=path, cache_dir=cache)]
    victim = subprocess.Popen(line)
    forks = workers.usable_cores() > 1
    while not (any(cache.glob("tokens/*.partial")) and (psutil.Process(victim.pid).children() or not forks)):
        assert victim.poll() is None
        time.sleep(0.01)
    victim.kill()
    victim.wait()
    assert not any(cache.glob("tokens/*/record.json"))

    ranks = [subprocess.Popen([*line, "--dump", bench.folder / f"dump{rank}"]) for rank in range(2)]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    assert (bench.folder / "dump0").read_text() == (bench.folder / "dump1").read_text()
    assert len((bench.folder / "dump0").read_text().splitlines()) == 8000
    assert len([entry for entry in (cache / "tokens").iterdir() if entry.is_dir()]) == 1
