"""A conversation with an output of any save mode, or with a plain model."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig, TextStreamer

from ftrun import console
from ftrun.cli.chat_prompts import Prompter
from ftrun.data.chat.messages import Message, Tools
from ftrun.errors import UserError
from ftrun.evaluation.tool_calls import calls_in
from ftrun.export.loading import load_base, with_adapter
from ftrun.export.merge import base_for, read_adapter, rows_needed
from ftrun.export.merge_alone import find_base
from ftrun.export.metadata import GENERATION, as_list
from ftrun.model import hub_kernels
from ftrun.model.architecture import skeleton_of
from ftrun.model.files import fetch, load_part, model_folder, unmerged_adapter
from ftrun.model.quantization import base_quantization
from ftrun.publishing.manifest import JOURNAL
from ftrun.settings import Settings, is_s3
from ftrun.settings.checks import could_be_hub_id


class ReplyStreamer(TextStreamer):
    """Prints special tokens too, as a label or a tool call may be one, but not those that only end a reply."""

    def __init__(self, tokenizer: Any, hidden: Collection[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self.hidden = hidden

    def put(self, value: torch.Tensor) -> None:
        if self.next_tokens_are_prompt or int(value) not in self.hidden:
            super().put(value)


class ChatSession:
    def __init__(
        self, location: str, settings: Settings, tools: Tools, *, base: str | None = None, revision: str | None = None
    ) -> None:
        """`base` replaces the base that an adapter names. `revision` is the base's, or else a Hub location's own."""
        own_revision = revision if could_be_hub_id(location) and not base else None
        folder = fetch(location, settings.cache_folder, revision=own_revision)
        if (folder / JOURNAL).exists():
            raise UserError(f"{location} is not whole: an export or upload was cut short. Run that command again.")
        adapter = unmerged_adapter(folder)
        if adapter == folder:
            base, revision = find_base(folder, base, None if own_revision else revision)
            if not (is_s3(base) or could_be_hub_id(base) or Path(base).exists()):
                raise UserError(f"the adapter's base, {base}, does not exist. Say where it is with --model-dir.")
        elif base:
            raise UserError(f"--model-dir is for an adapter alone, and {location} holds a whole model.")
        settings = settings.model_copy(update={"model_dir": base or location, "model_revision": revision})
        weights = model_folder(settings)
        has_tokenizer = (folder / "tokenizer_config.json").is_file()
        self.tokenizer = load_part(AutoTokenizer, folder if has_tokenizer else weights, settings, "tokenizer")
        self.prompter = Prompter(self.tokenizer, settings, tools)
        # Most CPUs emulate 16-bit arithmetic, very slowly.
        on_gpu = torch.cuda.is_available()
        device, dtype = ("auto", "auto") if on_gpu else ("cpu", torch.float32)
        if settings.hub_kernels:
            hub_kernels.require(skeleton_of(weights, settings), "cpu" if device == "cpu" else "cuda")
        stored = base_for(adapter, settings) if adapter else None
        served = bool(stored and stored.served)
        try:
            self.model = load_base(
                weights,
                settings,
                served=served,
                may_stay_packed=on_gpu,
                for_adapter=adapter,
                device_map=device,
                dtype=dtype,
            )
        except ImportError:  # transformers runs other quantised formats too, if their packages are installed
            base_quantization(settings)
            raise
        if adapter and stored:
            if (adapter / GENERATION).is_file():
                self.model.generation_config = GenerationConfig.from_pretrained(adapter)
            self.model = with_adapter(self.model, adapter, rows_needed(stored, *read_adapter(adapter)))
        self.messages: list[Message] = []
        self.unanswered = 0  # calls of the last reply
        if not self.tokenizer.chat_template:
            console.say(f"{location} has no chat template, so it continues each text as it is.")

    def clear(self) -> None:
        self.messages, self.unanswered = [], 0

    def give_result(self, text: str) -> None:
        """Of the earliest call that has none yet."""
        self.messages.append({"role": "tool", "content": text})
        self.unanswered -= 1

    def reply(self, text: str | None, *, max_new_tokens: int, temperature: float) -> None:
        """Print the reply to the user's text, or else to the calls' results, as it comes, and remember it."""
        messages: list[Message] = self.messages if text is None else [*self.messages, {"role": "user", "content": text}]
        ids = self.prompter.encode(messages)
        room = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or float("inf")
        if not 0 < len(ids) < room:
            raise UserError(f"the prompt has {len(ids)} tokens; this model takes from 1 to {room - 1}.")
        stops = as_list(self.model.generation_config.eos_token_id) or as_list(self.tokenizer.eos_token_id)
        hidden = {token for token in stops if not self.tokenizer.decode([token], skip_special_tokens=True)}
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        prompt = torch.tensor([ids], device=self.model.device)
        new = self.model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=min(max_new_tokens, room - len(ids)),
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else 0,
            num_beams=1,
            streamer=ReplyStreamer(self.tokenizer, hidden),
            **sampling,
        )[0, len(ids) :].tolist()
        if new[-1] not in stops:
            console.warn(f"the reply was cut off after {len(new)} tokens; the model had not stopped.")
        answer = self.tokenizer.decode(
            [token for token in new if token not in hidden], clean_up_tokenization_spaces=False
        )
        calls = calls_in(answer)
        for call in calls:
            console.say(f"tool call: {call.name}({json.dumps(call.arguments, ensure_ascii=False)})")
        self.messages, self.unanswered = [*messages, self.prompter.as_message(answer, calls)], len(calls)
