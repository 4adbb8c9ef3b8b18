"""Writes random models, each with a tokenizer, without touching the GPU."""

import json
import random
import shutil
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from gpu.processes import Deadline, OutOfTime
from gpu.shapes import Shape
from gpu.workloads import END_OF_TURN, SPECIAL_TOKENS

CHATML = (
    "{% for message in messages %}<|im_start|> {{ message['role'] }} {{ message['content'] }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|> assistant {% endif %}"
)
INDEX = "model.safetensors.index.json"
# Drawing 8 billion numbers takes minutes, so weights are stretches of one pool. As its length is a prime, no two
# rows of a weight are the same.
POOL_LENGTH = 16_777_259
LAYERS_OF_A_STUB = 2


def config_of(shape: Shape, **changes: Any) -> Any:
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": END_OF_TURN}
    return AutoConfig.for_model(**shape | tokens | {"dtype": "bfloat16"} | changes)


def write_tokenizer(folder: Path, size: int) -> None:
    words = [*SPECIAL_TOKENS, "system", "user", "assistant"]
    words += [f"w{index}" for index in range(len(words), size)]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token=words[-1]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(list(SPECIAL_TOKENS))
    PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=SPECIAL_TOKENS[0], eos_token=SPECIAL_TOKENS[END_OF_TURN], chat_template=CHATML
    ).save_pretrained(folder)


def write_tiny(folder: Path, shape: Shape) -> None:
    torch.manual_seed(0)
    sys.modules["deepspeed"] = None  # saving would spend seconds on importing it
    try:
        AutoModelForCausalLM.from_config(config_of(shape)).save_pretrained(folder)
    finally:
        del sys.modules["deepspeed"]
    write_tokenizer(folder, shape["vocab_size"])


def write_large(folder: Path, stub: Path, shape: Shape, threads: int, deadline: Deadline) -> None:
    """`stub` gets its first layers alone, of every kind: it compiles to the same code, in a fraction of the memory."""
    if (stub / INDEX).exists():
        return
    for partial in (folder, stub):
        shutil.rmtree(partial, ignore_errors=True)
    write_tokenizer(folder, shape["vocab_size"])
    shutil.copytree(folder, stub)
    config = config_of(shape)
    kinds = getattr(config, "layer_types", None) or [None]
    stub_config = config_of(shape, num_hidden_layers=max(LAYERS_OF_A_STUB, max(map(kinds.index, kinds)) + 1))
    torch.manual_seed(0)
    pool = as_bytes(torch.randn(POOL_LENGTH) * config.initializer_range)
    files = files_of(config)

    def write(file: str) -> None:
        if deadline.passed:
            raise OutOfTime
        write_file(folder / file, files[file], pool)

    with ThreadPoolExecutor(threads) as writers:
        list(writers.map(write, files))
    describe(folder, config)
    for file in files_of(stub_config):
        (stub / file).hardlink_to(folder / file)
    describe(stub, stub_config)


def files_of(config: Any) -> dict[str, dict[str, torch.Size]]:
    """A file for each layer and each other weight, the largest first."""
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(skeleton).__name__]
    files: dict[str, dict[str, torch.Size]] = defaultdict(dict)
    for name, weight in sorted(skeleton.named_parameters(), key=lambda named: -named[1].numel()):
        files["-".join(name.split(".")[:3]) + ".safetensors"][name] = weight.shape
    return files


def write_file(path: Path, sizes: dict[str, torch.Size], pool: bytes) -> None:
    """In the safetensors format, straight from the pool: no tensor is made, and nothing waits for the disk."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, size in sizes.items():
        start, end = end, end + 2 * size.numel()
        header[name] = {"dtype": "BF16", "shape": list(size), "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name, size in sizes.items():
            if len(size) == 1:  # a norm's
                file.write(as_bytes(torch.ones(size)))
                continue
            left, start = 2 * size.numel(), 2 * random.Random(name).randrange(POOL_LENGTH)
            while left:
                left -= file.write(memoryview(pool)[start : start + left])
                start = 0


def as_bytes(values: torch.Tensor) -> bytes:
    return values.bfloat16().view(torch.uint8).numpy().tobytes()


def describe(folder: Path, config: Any) -> None:
    """The index comes last, so that it marks a whole model."""
    files = files_of(config)
    config.save_pretrained(folder)
    GenerationConfig.from_model_config(config).save_pretrained(folder)
    weight_map = {name: file for file, sizes in files.items() for name in sizes}
    total = sum(2 * size.numel() for sizes in files.values() for size in sizes.values())
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}))
