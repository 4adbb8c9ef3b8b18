"""The benchmarks' peer, whose held-out loss decides whether a race was fair."""

import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from support import tiny
from support.quantized import NF4


def test_a_4_bit_model_is_scored_in_the_precision_that_it_was_trained_in(tmp_path):
    held_out_loss = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/trl_baseline.py"))["held_out_loss"]
    folder = tiny.make_model(tmp_path, hidden_size=128, intermediate_size=128)
    four_bits = BitsAndBytesConfig(**NF4, bnb_4bit_compute_dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=four_bits, dtype=torch.float32)
    tokens = torch.arange(3, 9)[None]
    as_trained = model.train()(input_ids=tokens, labels=tokens).loss.item()
    row = {"input_ids": tokens[0].tolist(), "labels": tokens[0].tolist()}
    assert held_out_loss(model, [row]) == pytest.approx(as_trained, abs=2e-6)
