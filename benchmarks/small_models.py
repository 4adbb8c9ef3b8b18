"""Writes two models for `make bench`: four layers of a real model's sizes, with random weights and SmolLM2's tokenizer.

python benchmarks/small_models.py FOLDER
"""

import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

MODELS = {
    # Granite 3.1 1B-A400M
    "experts": {"model_type": "granitemoe", "intermediate_size": 512, "num_local_experts": 32, "num_experts_per_tok": 8}
    | {"num_attention_heads": 16, "num_key_value_heads": 8},
    # Qwen3.5-0.8B: three gated delta nets, and one layer of attention
    "hybrid": {"model_type": "qwen3_5_text", "intermediate_size": 3584}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
}


def main(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    common = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "tie_word_embeddings": True}
    for name, sizes in MODELS.items():
        torch.manual_seed(0)
        config = AutoConfig.for_model(hidden_size=1024, num_hidden_layers=4, **common, **sizes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for key, weight in model.named_parameters():
            if key.endswith("A_log"):  # a new model's states fade into subnormals, which slow only TRL down
                weight.data.uniform_(-4, -1)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
