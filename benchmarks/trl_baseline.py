"""A plain TRL script, as `race.py` runs it: the rows that ftrun would train on, and the same settings."""

import json
import resource
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback
from trl import SFTConfig, SFTTrainer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Stopwatch(TrainerCallback):
    def __init__(self, *, warm_up: bool) -> None:
        self.warm_up = warm_up
        self.times: list[float] = []

    def on_train_begin(self, *_: Any, model: Any, optimizer: Any, train_dataloader: Any, **__: Any) -> None:
        if self.warm_up:
            self.do_as_ftrun_before_step_1(model, optimizer, train_dataloader.dataset)
        self.on_step_end()

    def do_as_ftrun_before_step_1(self, model: Any, optimizer: Any, rows: Any) -> None:
        """Make Adam's state and try the longest row, so that neither trainer's first step is a cold one."""
        longest = torch.tensor([max(rows["input_ids"], key=len)], device=model.device)
        model.train()(input_ids=longest, labels=longest, use_cache=False, fused_lm_head=True).log_probs.sum().backward()
        model.zero_grad()
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                moments = {name: torch.zeros_like(parameter.detach()) for name in ("exp_avg", "exp_avg_sq")}
                optimizer.state[parameter] = moments | {"step": torch.zeros((), device=parameter.device)}

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.time())


class InOrder:
    def _get_train_sampler(self, *arguments: Any) -> Any:
        sampler = super()._get_train_sampler(*arguments)
        sampler.shuffle = False  # batch_rebalance would take other steps than ftrun does
        return sampler


class Trainer(InOrder, SFTTrainer):
    pass


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def rows_of(path: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def make_trainer(job: dict[str, Any], watch: Stopwatch) -> SFTTrainer:
    on_cpu, method = not torch.cuda.is_available(), job["method"]
    dtype = DTYPES[job["precision"]]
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
        report_to="none",
        ddp_find_unused_parameters=False,
        **{"train_sampling_strategy": "sequential", "max_length": 2048, "save_strategy": "no"}
        | sharded
        | job["options"],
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
    adapted = job.get("adapter") or {"target_modules": "all-linear"}
    adapter = LoraConfig(r=16, lora_alpha=32, lora_dropout=job["lora_dropout"], **adapted)
    trainer = Trainer(
        model,
        arguments,
        train_dataset=Dataset.from_list(rows_of(job["rows"])),
        processing_class=AutoTokenizer.from_pretrained(job["model"]),
        peft_config=None if method == "full" else adapter,
        callbacks=[watch],
    )
    assert trainer.is_fsdp_enabled == bool(sharded)
    return trainer


@torch.no_grad()
def held_out_loss(model: Any, rows: list[dict[str, Any]]) -> float:
    model.eval()
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # or bitsandbytes evaluates in bf16, whatever the precision
    total = count = 0.0
    for row in rows:
        input_ids, labels = (torch.tensor([row[key]], device=model.device) for key in ("input_ids", "labels"))
        targets = int((labels[:, 1:] != -100).sum())
        total += float(model(input_ids=input_ids, labels=labels).loss) * targets
        count += targets
    return total / count


def save_servable(trainer: SFTTrainer, job: dict[str, Any]) -> None:
    """What ftrun leaves: a merged model in the base's own type, beside its adapter."""
    model, output = trainer.model, job["output"]
    if job["method"] != "full":
        model.save_pretrained(f"{output}/adapter")
        model = model.merge_and_unload()
    model.to(AutoConfig.from_pretrained(job["model"]).dtype).save_pretrained(output)
    trainer.processing_class.save_pretrained(output)


def main(job: dict[str, Any]) -> None:
    trainer = make_trainer(job, watch := Stopwatch(warm_up="held_out" in job))
    trainer.train()
    result = {
        "began": watch.times[0],
        "steps": [end - start for start, end in pairwise(watch.times)],
        "peak": peak_bytes(),
    }
    if "held_out" in job:
        result["held_out"] = held_out_loss(trainer.model, rows_of(job["held_out"]))
    if trainer.is_world_process_zero():
        if job.get("save"):
            save_servable(trainer, job)
        Path(job["output"], "result.json").write_text(json.dumps(result))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
