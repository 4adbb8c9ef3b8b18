"""A plain TRL script, as `speed.py` runs it: the tokens that ftrun would train on, and the same settings."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback
from trl import SFTConfig, SFTTrainer


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.began = self.ended = 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.time()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ended = time.time()


def main(job: dict[str, Any]) -> None:
    on_cpu, method = not torch.cuda.is_available(), job["method"]
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[job["precision"]]
    sharded = {"fsdp": True, "fsdp_config": {"version": 2}} if job["profile"] == "fsdp" else {}
    arguments = SFTConfig(
        output_dir=job["output"],
        use_cpu=on_cpu,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        num_train_epochs=1,
        learning_rate=job["learning_rate"],
        lr_scheduler_type="constant",
        weight_decay=0.01,
        max_length=2048,
        save_strategy="no",
        report_to="none",
        **{"train_sampling_strategy": "sequential"} | sharded | job["options"],
    )
    if sharded and on_cpu:
        from accelerate.state import PartialState
        from accelerate.utils import DistributedType

        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU  # or it would run as DDP
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    model = AutoModelForCausalLM.from_pretrained(
        job["model"],
        dtype=torch.float32 if method == "full" else dtype,
        **({"quantization_config": four_bits, "device_map": {"": arguments.device}} if method == "qlora" else {}),
    )
    adapter = LoraConfig(r=16, lora_alpha=32, lora_dropout=job["lora_dropout"], target_modules="all-linear")
    trainer = SFTTrainer(
        model,
        arguments,
        train_dataset=Dataset.from_list([json.loads(line) for line in Path(job["tokens"]).read_text().splitlines()]),
        processing_class=AutoTokenizer.from_pretrained(job["model"]),
        peft_config=None if method == "full" else adapter,
        callbacks=[watch := Stopwatch()],
    )
    trainer.train()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 if on_cpu else torch.cuda.max_memory_reserved()
    assert trainer.is_fsdp_enabled == bool(sharded)
    trainer.model.eval()
    total = count = 0.0
    for row in map(json.loads, Path(job["held_out"]).read_text().splitlines()):
        input_ids, labels = (torch.tensor([row[key]], device=arguments.device) for key in ("input_ids", "labels"))
        targets = int((labels[:, 1:] != -100).sum())
        with torch.no_grad():
            total += float(trainer.model(input_ids=input_ids, labels=labels).loss) * targets
        count += targets
    if trainer.is_world_process_zero():
        result = {"seconds": watch.ended - watch.began, "began": watch.began, "peak": peak, "held_out": total / count}
        Path(job["output"], "result.json").write_text(json.dumps(result))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
