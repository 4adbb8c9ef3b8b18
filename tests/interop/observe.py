"""Run by check.py under either version of transformers, without ftrun: makes bases, or records what outputs do."""

import json
import sys
from pathlib import Path

import torch
import transformers

PROMPT = "What is the capital of France?"
TOKENS = 24


@torch.no_grad()
def observe(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    messages = [{"role": "user", "content": PROMPT}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    stops = model.generation_config.eos_token_id
    stops = stops if isinstance(stops, list) else [stops]
    prompt = torch.tensor([ids])
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": TOKENS, "do_sample": False}
    reply = model.generate(prompt, **options)[0, len(ids) :].tolist()
    return {
        "ids": ids,
        "stops": stops,
        "logits": model(prompt).logits[0, -1].tolist(),
        "reply": tokenizer.decode(reply, skip_special_tokens=True),
        "stopped": reply[-1] in stops,
        "unloaded": sorted(info["missing_keys"]),
    }


if __name__ == "__main__":
    action, folder, *rest = sys.argv[1:]
    if action == "make":
        from support import tiny

        for family in rest:
            tiny.make_model(Path(folder, family), family, rope_theta=500.0)
    else:
        models = {output.name: observe(output) for output in sorted(Path(folder).iterdir())}
        seen = {"version": transformers.__version__, "prompt": PROMPT, "tokens": TOKENS, "models": models}
        Path(rest[0]).write_text(json.dumps(seen))
