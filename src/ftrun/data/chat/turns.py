"""Finds the assistant's turns in a rendered conversation, for any chat template.

A turn starts where the template's generation prompt (the cue) ends, and ends with the end-of-turn token. Both are
learned by rendering. To tell turns apart, the other messages are rendered once more with marks around their text.
That works even where a template rewrites earlier turns and a shorter conversation is no prefix of a longer one.
"""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from ftrun.data.chat.messages import Message, Tools, reasoning_of
from ftrun.data.readers.rows import BadRow

Span = tuple[int, int]
Render = Callable[[list[Message], Tools, bool], str]

MARK = re.compile(r"zQ(\d+)([ab])Qz")
STAND_IN = re.compile(r"zQ(\d+)Qz")
# An empty <think> block's second newline is no target. It makes one token with the prompt's last newline, and with
# thinking off it is part of the prompt.
EMPTY_THOUGHT = re.compile(r"(?<=<think>\n)\n(?=</think>)")
RESULT_CLOSING = 32  # The most characters that close a tool's result.
OTHER_TEMPLATE = "Give a --chat-template that can render it"
STAND_IN_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    },
}


class Rendered(NamedTuple):
    text: str
    spans: list[list[Span]]  # For each assistant message. Nearly always it is in one piece.


def stand_ins(*roles: str) -> list[Message]:
    return [{"role": role, "content": f"zQ{index}Qz"} for index, role in enumerate(roles)]


class Turns:
    def __init__(self, render: Render, special: re.Pattern[str], eos: str | None) -> None:
        self.render, self.special = render, special
        self.atom = re.compile(rf"{special.pattern}|<[^<>\s]*>|\w+|.", re.DOTALL)
        self._frame = lru_cache(maxsize=256)(self._find_frame)
        dummy = stand_ins("user", "assistant", "user", "assistant")
        text = render(dummy, [], False)
        if sorted(set(STAND_IN.findall(text))) != ["0", "1", "2", "3"]:
            dummy = dummy[:2]
            text = render(dummy, [], False) + "zQ2Qz"
            if "zQ0Qz" not in text or "zQ1Qz" not in text:
                raise BadRow(f"the chat template leaves out the messages' text.\n{OTHER_TEMPLATE}")
        between, last = _between(text, "zQ1Qz", "zQ2Qz"), _after(render(dummy[:2], [], False), "zQ1Qz")
        cue, uncued = (_after(render(dummy[:1], [], cued), "zQ0Qz") for cued in (True, False))
        opening = self._shared(cue, _between(text, "zQ0Qz", "zQ1Qz"))
        self.header = opening[len(self._shared(opening, uncued)) :]
        # What a generation prompt ends with, but a finished conversation lacks, such as an opened <think>.
        self.cue_only = cue.removeprefix(self._shared(cue, _between(render(dummy[:2], [], False), "zQ0Qz", "zQ1Qz")))
        closing = special.findall(self._shared(last, between).removesuffix(self.header))
        if cue == uncued and eos not in closing:
            closing = closing[:1]  # Some templates end in a generation prompt whether asked to or not.
        # Where nothing closes the last turn, as in GLM, the model stops by opening the next speaker's.
        self.open_ended = not special.search(last)
        if closing:
            self.stop = self.earlier_stop = eos if eos in closing else closing[-1]
        else:
            self.earlier_stop = next(iter(special.findall(between)), None)
            self.stop = next(iter(special.findall(last)), self.earlier_stop)
        self.string_arguments, self.call_ids, self.call_stop = False, False, self.stop
        self.renders_calls = self._try_tool_calls()

    def stops(self, *, with_calls: bool) -> list[str]:
        """The tokens at which generation must stop."""
        question, reply = stand_ins("user", "assistant")
        text = self.render([question, reply | {"reasoning_content": "zQ9Qz"}], [], False)
        thinking = _between(text, "zQ9Qz", "zQ1Qz")
        # gpt-oss ends earlier turns with the token that also ends its reasoning, and goes on after that.
        earlier = None if self.earlier_stop and self.earlier_stop in thinking else self.earlier_stop
        return [stop for stop in (self.stop, earlier, self.call_stop if with_calls else None) if stop]

    def _try_tool_calls(self) -> bool:
        call = {"type": "function", "function": {"name": "probe", "arguments": {"key": "zQ9Qz"}}}
        dummy = stand_ins("user", "assistant", "tool", "assistant")
        dummy[1] |= {"content": "", "tool_calls": [call]}
        for string_arguments, call_ids in ((False, False), (True, False), (False, True), (True, True)):
            self.string_arguments, self.call_ids = string_arguments, call_ids
            try:
                whole = self.render(self._adapt_calls(dummy), [STAND_IN_TOOL], False)
                ended = self.render(self._adapt_calls(dummy[:2]), [STAND_IN_TOOL], False)
            except BadRow:
                continue
            if "zQ9Qz" in whole and "zQ2Qz" in whole and "{'key'" not in whole:
                between, last = _between(whole, "zQ9Qz", "zQ2Qz"), _after(ended, "zQ9Qz")
                tokens = self.special.findall(self._shared(between, last))
                if self.open_ended:
                    tokens = self.special.findall(between)[: len(tokens) + 1]
                if tokens and self.stop not in tokens:
                    self.call_stop = tokens[-1]
                return True
        self.string_arguments = self.call_ids = False
        return False

    def _adapt_calls(self, messages: list[Message]) -> list[Message]:
        """Some templates want arguments as a JSON string, and some insist on ids of nine characters."""
        if not (self.string_arguments or self.call_ids):
            return messages
        adapted, unanswered = [], []
        ids: dict[Any, str] = {}
        for message in messages:
            calls = []
            for call in message.get("tool_calls", ()):
                if self.string_arguments:
                    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
                    call = call | {"function": call["function"] | {"arguments": arguments}}
                if self.call_ids:
                    given = call.get("id", "")
                    new = ids.setdefault(given or len(ids), given if len(given) == 9 else f"call{len(ids):05}")
                    unanswered.append(new)
                    call = call | {"id": new}
                calls.append(call)
            if message["role"] == "tool" and unanswered:
                message = message | {"tool_call_id": ids.get(message.get("tool_call_id"), unanswered.pop(0))}
            adapted.append(message | {"tool_calls": calls} if calls else message)
        return adapted

    def find(self, messages: list[Message], tools: Tools) -> Rendered:
        messages = self._adapt_calls(messages)
        text = self.render(messages, tools, False)
        if not tools and all(message.keys() <= {"role", "content", "weight"} for message in messages):
            frame = self._frame(tuple(message["role"] for message in messages))
            if frame and (rendered := frame.fill(messages, text)):
                return rendered
        return self.locate(messages, tools, text)

    def _find_frame(self, roles: tuple[str, ...]) -> "TemplateFrame | None":
        messages = stand_ins(*roles)
        try:
            text = self.render(messages, [], False)
            return TemplateFrame(self.locate(messages, [], text), len(text))
        except BadRow:
            return None  # The row itself then says what is wrong.

    def locate(self, messages: list[Message], tools: Tools, text: str) -> Rendered:
        """The general way, which `find` skips where it can."""
        marked, places = self._places(messages, tools, text)
        spans: list[list[Span]] = []
        cues: dict[str, str] = {}
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            is_last = index == len(messages) - 1
            start = earliest = spans[-1][-1][1] if spans else 0
            if index - 1 in places:
                start, role = places[index - 1][1], messages[index - 1]["role"]
                if role not in cues or not text.startswith(cues[role], start):
                    cues[role] = _after(self.render(marked[:index], tools, True), f"zQ{index - 1}bQz")
                if is_last:
                    text = text[:start] + self._with_reasoning(message, cues[role], text[start:])
                start += len(self._shared(cues[role], text[start : start + len(cues[role]) + 64]))
                start = max(start, earliest)
            if is_last and self.open_ended:
                text += (self.call_stop if "tool_calls" in message else self.stop) or ""
            following = (place[0] for later, place in places.items() if later > index and place[0] >= start)
            limit = min(following, default=len(text))
            if (at := text.find(self.header, start, limit)) == start or (at >= 0 and index - 1 not in places):
                start = at + len(self.header)
            if empty_thought := EMPTY_THOUGHT.match(text, start):
                start = empty_thought.end()
            end = self._end(message, text, start, limit, is_last)
            if any(call["function"]["name"] not in text[start:end] for call in message.get("tool_calls", ())):
                raise BadRow(f"the chat template leaves out a tool call of message {index + 1}.\n{OTHER_TEMPLATE}")
            spans.append([(start, end)])
            if "tool_calls" in message and (words := message["content"].strip()) not in text[start:end]:
                spans[-1] += self._words_after_results(words, messages, index, places, text)
        return Rendered(text, spans)

    def _with_reasoning(self, message: Message, cue: str, turn: str) -> str:
        """DeepSeek-R1 prompts with <think> yet strips all reasoning, so its own text would teach it not to think."""
        reasoning = reasoning_of(message)
        if not cue.rstrip().endswith("<think>") or reasoning in turn:
            return turn
        reply = turn[len(self._shared(cue, turn)) :].lstrip().removeprefix("</think>").lstrip()
        return f"{cue}{reasoning}\n</think>\n\n{reply}"

    def _words_after_results(
        self, words: str, messages: list[Message], index: int, places: dict[int, Span], text: str
    ) -> list[Span]:
        """Gemma 4 puts what a turn says beside its calls after the tools' results."""
        while index + 1 < len(messages) and messages[index + 1]["role"] == "tool":
            index += 1
        after = places[index][1] if index in places else len(text)
        if (start := text.find(words, after, after + len(words) + RESULT_CLOSING)) < 0:
            return []
        end = start + len(words)
        return [(start, end + len(self.stop) if self.stop and text.startswith(self.stop, end) else end)]

    def _places(self, messages: list[Message], tools: Tools, text: str) -> tuple[list[Message], dict[int, Span]]:
        """Where in `text` the words of each message other than the assistant's start and end."""
        for sides in ("ab", "b", "a"):
            # One side is enough for a template that looks at how a message begins or ends.
            marked = [_marked(message, index, sides) for index, message in enumerate(messages)]
            parts = MARK.split(self.render(marked, tools, False))
            if "".join(parts[::3]) == text:
                break
        else:
            raise BadRow(f"the assistant's turns cannot be told apart in what the template renders.\n{OTHER_TEMPLATE}")
        places: dict[int, Span] = {}
        for position, index in zip(accumulate(map(len, parts[::3])), map(int, parts[1::3]), strict=False):
            places[index] = (places.get(index, (position,))[0], position)
        for index, message in enumerate(messages):
            if message["role"] != "assistant" and message["content"].strip() and index not in places:
                raise BadRow(f"the chat template leaves out message {index + 1} ({message['role']}).\n{OTHER_TEMPLATE}")
        return marked, places

    def _end(self, message: Message, text: str, start: int, limit: int, is_last: bool) -> int:
        expected = self.stop if is_last else self.earlier_stop
        if "tool_calls" in message:
            expected = self.call_stop
        for stop in filter(None, (expected, self.stop, self.earlier_stop, self.call_stop)):
            if ends := [start + found.end() for found in re.finditer(re.escape(stop), text[start:limit])]:
                quoted = json.dumps(message, ensure_ascii=False, default=str).count(stop)
                return ends[min(quoted, len(ends) - 1)]
        raise BadRow(f"the chat template gives an assistant's turn no end-of-turn token.\n{OTHER_TEMPLATE}")

    def _shared(self, first: str, second: str) -> str:
        """The common start, in whole words and tags: <think> and </think> share nothing."""
        if second.startswith(first):
            return first
        for one, other in zip(self.atom.finditer(first), self.atom.finditer(second), strict=False):
            if one[0] != other[0]:
                return first[: one.start()]
        return second if len(second) < len(first) else first


class TemplateFrame:
    """The template's own text around stand-in messages. A row that renders to the same needs no search."""

    def __init__(self, rendered: Rendered, length: int) -> None:
        parts = STAND_IN.split(rendered.text[:length])
        self.pieces, self.slots = parts[::2], [int(index) for index in parts[1::2]]
        self.appended = rendered.text[length:]
        found = list(STAND_IN.finditer(rendered.text))
        # Each span boundary, as (messages before it, characters of the template's own before it).
        self.edges = []
        for edge in (edge for (span,) in rendered.spans for edge in span):
            before = [len(slot[0]) for slot in found if slot.end() <= edge]
            self.edges.append((len(before), edge - sum(before)))

    def fill(self, messages: list[Message], text: str) -> Rendered | None:
        contents = [messages[slot]["content"] for slot in self.slots]
        for filling in (contents, [content.strip() for content in contents]):
            if "".join(map(str.__add__, self.pieces, [*filling, ""])) == text:
                if any(content.startswith("<") for content in filling):
                    return None  # It may begin with a tag that is part of the generation prompt, such as <think>.
                lengths = list(accumulate(map(len, filling), initial=0))
                edges = [lengths[count] + own for count, own in self.edges]
                return Rendered(text + self.appended, [[span] for span in zip(edges[::2], edges[1::2], strict=True)])
        return None


def _marked(message: Message, index: int, sides: str) -> Message:
    """The marks go inside any outer white space, which a template may trim."""
    content = message["content"]
    if message["role"] == "assistant":
        return message
    start, end = len(content) - len(content.lstrip()), len(content.rstrip())
    first, last = (f"zQ{index}{side}Qz" if side in sides else "" for side in "ab")
    return message | {"content": content[:start] + first + content[start:end] + last + content[max(start, end) :]}


def _after(text: str, mark: str) -> str:
    return text.rpartition(mark)[2] if mark in text else ""


def _between(text: str, first: str, second: str) -> str:
    return _after(text, first).partition(second)[0]
