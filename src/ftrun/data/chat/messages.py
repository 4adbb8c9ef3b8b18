"""Chat messages in any dialect -> the form that transformers' chat templates read."""

import json
from datetime import date, time
from decimal import Decimal
from typing import Any

from ftrun.data.readers.rows import BadRow, TypedNumber, key_name, parse_json

Message = dict[str, Any]
Tools = list[dict[str, Any]]  # JSON schemas

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
CALLING_ROLES = ("function_call", "tool_call")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TEXT_PARTS = ("text", "input_text", "output_text")


def fields_of(value: Any, what: str) -> dict[str, Any]:
    """An object with its keys made plain. Null, and the NaN that pandas writes for it, become None."""
    if not isinstance(value, dict):
        raise BadRow(f"{what} is {kind_of(value)}, not an object with keys.\nCorrect it")
    fields: dict[str, Any] = {}
    for key, item in value.items():
        name = key_name(key)
        if item is None or item != item:
            fields.setdefault(name, None)
        elif fields.get(name) not in (None, item):
            raise BadRow(f'{what} has "{name}" twice, in different spellings.\nKeep one')
        else:
            fields[name] = item
    return fields


def kind_of(value: Any) -> str:
    names = {dict: "an object", list: "a list", str: "text", bytes: "bytes", type(None): "null"}
    return names.get(type(value), "a single value")


def text_of(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, TypedNumber):
        return value.spelling
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | Decimal | date | time):
        return str(value)
    raise BadRow(f"{what} is {kind_of(value)}, not text.\nCorrect it")


def decoded(value: Any, what: str) -> Any:
    """Tables, and many JSON files too, hold lists and objects as JSON in a string."""
    return parse_json(value, what) if isinstance(value, str) else value


def list_of(value: Any, what: str) -> list[Any]:
    value = [] if value in (None, "") else decoded(value, what)
    if isinstance(value, dict):
        # A sequence of objects, as older versions of `datasets` store it: one list for each key.
        if {"role", "from"} & value.keys() and all(isinstance(column, list) for column in value.values()):
            return [dict(zip(value, items, strict=True)) for items in zip(*value.values(), strict=False)]
        return [value]
    if not isinstance(value, list):
        raise BadRow(f"{what} is {kind_of(value)}, not a list.\nCorrect it")
    return value


def messages_of(value: Any, what: str) -> list[Message]:
    messages: list[Message] = []
    for number, item in enumerate(list_of(value, what), 1):
        label = f"message {number}"
        is_json = isinstance(item, str) and item.startswith("{")
        fields = fields_of(parse_json(item, label) if is_json else item, label)
        given_role = fields.get("role") or fields.get("from")
        if given_role is None:
            raise BadRow(f'{label} has no "role" or "from".\nAdd one')
        if (role := key_name(given_role)) not in ROLES:
            raise BadRow(f'role "{given_role}" is not known.\nUse system, user, assistant or tool')
        message = _message(fields, role, label)
        if role in CALLING_ROLES and messages and messages[-1]["role"] == "assistant":
            # ShareGPT writes one turn's words and each of its calls as separate messages.
            messages[-1].setdefault("tool_calls", []).extend(message.get("tool_calls", []))
        else:
            messages.append(message)
    return messages


def _message(fields: dict[str, Any], role: str, label: str) -> Message:
    content = next((fields[key] for key in ("content", "value", "text") if fields.get(key) is not None), None)
    calls = fields.get("tool_calls") or fields.get("function_call")
    reasoning = next((fields[key] for key in REASONING_KEYS if fields.get(key)), None)
    if role in CALLING_ROLES:
        content, calls = "", content
    message: Message = {"role": ROLES[role]}
    if content is None and not calls and not reasoning:
        raise BadRow(f'{label} has no "content" or "value".\nAdd one')
    if message["role"] == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message["content"] = "" if content is None else _content(content, label)
    if calls := list_of(calls, f"the tool call in {label}"):
        message["tool_calls"] = [_tool_call(call, f"the tool call in {label}") for call in calls]
    if reasoning:
        message["reasoning_content"] = text_of(reasoning, f"the reasoning in {label}")
    for key in ("name", "tool_call_id"):
        if fields.get(key):
            message[key] = text_of(fields[key], f'"{key}" in {label}')
    if fields.get("weight") == 0:
        message["weight"] = 0
    return message


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and any(isinstance(p, dict) and p.get("type") in TEXT_PARTS for p in content)


def _content(content: Any, label: str) -> str:
    if not isinstance(content, list):
        return text_of(content, label)
    texts = []
    for part in content:
        fields = {"text": part} if isinstance(part, str) else fields_of(part, f"a part of {label}")
        if (kind := key_name(fields.get("type") or "text")) not in TEXT_PARTS:
            raise BadRow(f'{label} has a part of type "{kind}", and ftrun trains on text only.\nRemove the part')
        texts.append(text_of(fields.get("text"), f"a part of {label}"))
    return "".join(texts)


def _tool_call(value: Any, label: str) -> dict[str, Any]:
    call = fields_of(decoded(value, label), label)
    function = fields_of(decoded(call["function"], label), label) if call.get("function") else call
    if not function.get("name"):
        raise BadRow(f'{label} has no "name".\nAdd one')
    arguments = function.get("arguments") or function.get("parameters") or {}
    while isinstance(arguments, str):
        arguments = parse_json(arguments, f'"arguments" of {label}')
    if not isinstance(arguments, dict):
        raise BadRow(f'"arguments" of {label} is {kind_of(arguments)}, not an object.\nCorrect it')
    identity = {"id": text_of(call["id"], label)} if call.get("id") else {}
    return identity | {
        "type": "function",
        "function": {"name": text_of(function["name"], label), "arguments": arguments},
    }


def reasoning_of(message: Message) -> str:
    inline = message["content"].rpartition("</think>")[0].replace("<think>", "", 1)
    return (message.get("reasoning_content") or inline).strip()


def tools_of(value: Any) -> Tools:
    tools = []
    for item in list_of(value, '"tools"'):
        tool = decoded(item, "a tool")
        if not isinstance(tool, dict):
            raise BadRow(f"a tool is {kind_of(tool)}, not a JSON schema.\nCorrect it")
        if "name" in tool and "function" not in tool:
            tool = {"type": "function", "function": tool}
        function = decoded(tool.get("function"), "a tool")
        if isinstance(function, dict):
            parameters = {key: decoded(function[key] or {}, "a tool") for key in function.keys() & {"parameters"}}
            tool = tool | {"function": function | parameters}
        tools.append(tool)
    return tools
