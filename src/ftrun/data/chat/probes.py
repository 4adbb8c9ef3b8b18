"""Stand-in messages. What a template writes around them shows how it works."""

import re

from ftrun.data.chat.messages import Message, ToolCall

STAND_IN = re.compile(r"zQ(\d+)Qz")
STAND_IN_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    },
}


def stand_ins(*roles: str) -> list[Message]:
    return [{"role": role, "content": f"zQ{index}Qz"} for index, role in enumerate(roles)]


def calling(*values: str) -> Message:
    """A turn that calls STAND_IN_TOOL once with each value."""
    calls: list[ToolCall] = [
        {"type": "function", "function": {"name": "probe", "arguments": {"key": value}}} for value in values
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def after(text: str, mark: str) -> str:
    return text.rpartition(mark)[2] if mark in text else ""


def between(text: str, first: str, second: str) -> str:
    return after(text, first).partition(second)[0]
