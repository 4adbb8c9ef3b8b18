"""Asks an exported model GSM8K questions with plain transformers, and counts the replies that end as the data does."""

import argparse
import json
import re
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("questions", type=Path, help="GSM8K's test split, as JSONL")
parser.add_argument("--count", type=int, default=20)
parser.add_argument("--repetition-penalty", type=float, default=1.0, help="1 is plain greedy decoding")
arguments = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
stopped = in_form = right = 0
for row in map(json.loads, arguments.questions.read_text().splitlines()[: arguments.count]):
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": row["question"]}], add_generation_prompt=True, return_tensors="pt"
    )
    options = {"max_new_tokens": 400, "do_sample": False, "repetition_penalty": arguments.repetition_penalty}
    reply = model.generate(**prompt, **options)[0, prompt["input_ids"].shape[1] :]
    answer = re.search(r"\n#### (\S+)\s*$", tokenizer.decode(reply, skip_special_tokens=True))
    stopped += (ended := len(reply) < options["max_new_tokens"])
    in_form += ended and bool(answer)
    right += bool(answer and row["answer"].endswith(f"#### {answer[1]}"))
    print(len(reply), repr(tokenizer.decode(reply)[-70:]), flush=True)
print(f"Of {arguments.count}: {stopped} stopped by themselves, {in_form} of those in the data's form, {right} right.")
