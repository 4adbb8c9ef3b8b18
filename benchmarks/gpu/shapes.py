"""The models' configurations: real shapes to time, and tiny ones to train."""

from typing import Any

Shape = dict[str, Any]


def shape(model_type: str, hidden: int, inner: int, layers: int, heads: int, key_heads: int, **more: Any) -> Shape:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    return {"model_type": model_type, "max_position_embeddings": 32768} | sizes | more


def tiny(model_type: str, **more: Any) -> Shape:
    return shape(model_type, 128, 256, 2, 4, 2, head_dim=32, vocab_size=512) | more


SMALL_DELTA_NETS = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
TRAINED = {
    "llama": tiny("llama", tie_word_embeddings=True),
    "experts": tiny("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128),
    "hybrid": tiny("qwen3_5_text", layer_types=["linear_attention", "full_attention"], **SMALL_DELTA_NETS),
    "window": tiny("gemma3_text", sliding_window=32, layer_types=["sliding_attention", "full_attention"]),
}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
DELTA_NETS = {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
# By device. On a GPU: Llama 3.1 8B, Llama 2 7B, Qwen3 0.6B, and eight layers of Qwen3-30B-A3B and of Qwen3.5-4B.
TIMED = {
    "cuda": {
        "8b": shape("llama", 4096, 14336, 32, 32, 8, head_dim=128, vocab_size=128256, tie_word_embeddings=False),
        "7b": shape("llama", 4096, 11008, 32, 32, 32, head_dim=128, vocab_size=32000, tie_word_embeddings=False),
        "0.6b": shape("qwen3", 1024, 3072, 28, 16, 8, head_dim=128, vocab_size=151936, tie_word_embeddings=True),
        "experts": shape("qwen3_moe", 2048, 6144, 8, 32, 4, head_dim=128, vocab_size=151936, **EXPERTS),
        "hybrid": shape("qwen3_5_text", 2560, 9216, 8, 16, 4, head_dim=256, vocab_size=248320, **DELTA_NETS),
    },
    "cpu": {
        "8b": tiny("llama", num_hidden_layers=3, tie_word_embeddings=False),
        "7b": tiny("llama", num_hidden_layers=3, num_key_value_heads=4, tie_word_embeddings=False),
        "0.6b": tiny("qwen3", num_hidden_layers=3, tie_word_embeddings=True),
        "experts": TRAINED["experts"] | {"num_hidden_layers": 3},
        "hybrid": tiny("qwen3_5_text", num_hidden_layers=8, **SMALL_DELTA_NETS),
    },
}
