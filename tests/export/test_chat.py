import io
import shutil
from dataclasses import replace

import pytest
import torch

from ftrun.cli import main
from ftrun.export import export_model
from support import tiny
from support.exports import load, train

pytestmark = [pytest.mark.launch, pytest.mark.filterwarnings("ignore::UserWarning")]


@torch.no_grad()
def greedy(model, ids, count):
    for _ in range(count):
        ids = [*ids, int(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax())]
    return ids[-count:]


def answer(model, tokenizer, *turns):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return greedy(model, ids, 6)


def chat(capsys, location, *arguments, expect=0):
    capsys.readouterr()
    assert main(["chat", str(location), "--max-new-tokens", "6", *map(str, arguments)]) == expect
    return capsys.readouterr()


@pytest.mark.parametrize("mode", ["merged", "adapter", "adapter_and_base"])
def test_every_save_mode_answers_as_the_trained_model_and_stops_where_it_was_taught(base_of, tmp_path, capsys, mode):
    live, trained = train(base_of("qwen3"), save_mode=mode, new_tokens=["<|done|>"], size=0.2)
    expected = answer(live, trained.tokenizer, "red cat")
    export_model(trained, tmp_path)
    printed = chat(capsys, tmp_path, "--prompt", "red cat")
    assert printed.out == trained.tokenizer.decode(expected, skip_special_tokens=True) + "\n"
    assert "cut off after 6 tokens" in printed.err

    export_model(replace(trained, format=replace(trained.format, stop_token_ids=[expected[0]])), tmp_path)
    printed = chat(capsys, tmp_path, "--prompt", "red cat")
    assert printed.out == trained.tokenizer.decode(expected[:1]) + "\n"
    assert "cut off" not in printed.err


def test_a_conversation_remembers_its_turns_until_it_is_cleared(base_of, tmp_path, capsys, monkeypatch):
    live, trained = train(base_of("qwen3"), method="full", size=0.2)
    export_model(trained, tmp_path)
    first = trained.tokenizer.decode(answer(live, trained.tokenizer, "cat"), skip_special_tokens=True)
    second = trained.tokenizer.decode(answer(live, trained.tokenizer, "cat", first, "cat"), skip_special_tokens=True)
    assert first != second
    monkeypatch.setattr("sys.stdin", io.StringIO("cat\n\ncat\n/clear\ncat\n/exit\ndog\n"))
    assert chat(capsys, tmp_path).out == f"{first}\n{second}\n{first}\n"


def test_a_model_without_a_template_continues_the_text(base_of, capsys):
    base, tokenizer = base_of("gpt2", chat_template=None), tiny.make_tokenizer()
    printed = chat(capsys, base, "--prompt", "red cat")
    assert printed.out == tokenizer.decode(greedy(load(base), tokenizer.encode("red cat"), 6)) + "\n"
    assert "no chat template" in printed.err
    assert "this model takes from 1 to 511" in chat(capsys, base, "--prompt", "cat " * 600, expect=2).err


def test_an_adapter_whose_base_has_moved_asks_for_it(base_of, tmp_path, capsys):
    base = shutil.copytree(base_of(), tmp_path / "base")
    export_model(train(base, save_mode="adapter")[1], tmp_path / "out")
    before = chat(capsys, tmp_path / "out", "--prompt", "cat").out
    moved = base.rename(tmp_path / "moved")
    assert "--model-dir" in chat(capsys, tmp_path / "out", "--prompt", "cat", expect=2).err
    assert chat(capsys, tmp_path / "out", "--prompt", "cat", "--model-dir", moved).out == before
