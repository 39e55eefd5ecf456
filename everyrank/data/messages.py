"""A conversation's turns and tools, from the forms in which they are published.

OpenAI's, ShareGPT's and Hugging Face's all become Hugging Face's, which chat templates read.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from everyrank.data import rows
from everyrank.data.formats import Number
from everyrank.errors import BadInput

#: The names under which data sets, and templates, keep what a model thinks before it answers.
REASONING = ("reasoning_content", "thinking", "reasoning")
_SPEAKERS = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES = {"function_call": "assistant", "observation": "tool", "function": "tool"}
_CONTENT = ("content", "value", "text")
#: A turn with 0 or false in one of these fields gets no loss.
_SWITCHES = ("weight", "train", "training", "loss")


@dataclass(frozen=True)
class Turn:
    #: ``system``, ``user``, ``assistant``, or another that the data has.
    role: str
    content: str
    #: The message's other fields as they were read, such as ``tool_calls``. None is null.
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)
    #: Whether it came from a table, such as Parquet, that fills each missing key with a null.
    is_padded: bool = False

    @property
    def text(self) -> str:
        """For a model with no chat template: the content, and any tool calls as JSON."""
        calls = self.fields.get("tool_calls")
        written = json.dumps(calls, ensure_ascii=False, default=str) if calls else ""
        return "\n".join(filter(None, [self.content, written]))

    @property
    def is_learnt(self) -> bool:
        """Whether it is the assistant's, and is not marked as context."""
        switches = {name: _typed(self.fields[name]) for name in _SWITCHES if name in self.fields}
        for name, value in switches.items():
            if str(value).lower() not in ("0", "0.0", "false", "1", "1.0", "true"):
                raise BadInput(f"has a turn whose {name} is {value!r:.40}. It can be 0 or 1.")
        is_off = any(str(value).lower() in ("0", "0.0", "false") for value in switches.values())
        return _ROLES.get(self.role, self.role) == "assistant" and not is_off

    def message(self) -> dict[str, Any]:
        """With its reasoning as ``reasoning_content``, and each call's arguments as an object."""
        fields = {k: _typed(v) for k, v in self.fields.items() if k not in _SWITCHES}
        thoughts = [rows.as_text(name, fields.pop(name)) for name in REASONING if name in fields]
        if len(thoughts := list(dict.fromkeys(filter(str.strip, thoughts)))) > 1:
            raise BadInput(f"has a turn with different texts in two of {', '.join(REASONING)}.")
        content, calls = self.content, fields.pop("tool_calls", None)
        calls = calls or fields.pop("function_call", None)
        if self.role == "function_call":
            content, calls = "", content
        message = {"role": _ROLES.get(self.role, self.role), "content": content, **fields}
        if not content and isinstance(fields.get("refusal"), str):
            message["content"] = message.pop("refusal")
        if thoughts:
            message["reasoning_content"] = thoughts[0]
        if calls := objects_in(calls, "tool calls"):
            message["tool_calls"] = [_call(call, self.is_padded) for call in calls]
        return message


def is_messages(value: Any) -> bool:
    if isinstance(value, list) and value and re.fullmatch(r"\d+", str(value[0])):
        raise BadInput("has a list of numbers, such as token ids, where text should be.")
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, dict) for item in items)


def turns_in(column: str, value: Any) -> list[Turn]:
    """Messages with a ``role`` and ``content``, or with ShareGPT's ``from`` and ``value``."""
    if value != "" and not is_messages(value):
        raise BadInput(f"has no list of messages in {column}.")
    messages = [value] if isinstance(value, dict) else value
    same_keys = len({tuple(message) for message in messages}) == 1
    is_padded = same_keys and any(None in message.values() for message in messages)
    turns = [_turn(column, message, is_padded) for message in messages]
    return turns if any(turn.text.strip() for turn in turns) else []


def _turn(column: str, message: dict[str, Any], is_padded: bool) -> Turn:
    given = {str(key).lower(): item for key, item in message.items()}
    speaker = given.get("role") or given.get("from")
    has_content = given.keys() & {*_CONTENT, "tool_calls", "function_call"}
    if not isinstance(speaker, str) or not has_content:
        raise BadInput(
            f"has a message in {column} with {', '.join(map(str, message)) or 'no keys'}. It needs "
            "role and content, or from and value."
        )
    fields = {
        key: item
        for key, item in given.items()
        if item is not None and key not in ("role", "from", *_CONTENT)
    }
    texts = []
    for content in (given[key] for key in _CONTENT if given.get(key) is not None):
        parts = [_part(column, p) for p in (content if isinstance(content, list) else [content])]
        texts.append("\n".join(text for kind, text in parts if kind == "text"))
        if thoughts := [text for kind, text in parts if kind != "text"]:
            fields["thinking"] = "\n".join(thoughts)
    role = speaker.strip().lower()
    return Turn(_SPEAKERS.get(role, role), "\n".join(filter(None, texts)), fields, is_padded)


def _part(column: str, part: Any) -> tuple[str, str]:
    """Whether a part of a message's content is ``text`` or ``thinking``, and what it says."""
    if not isinstance(part, dict):
        return "text", rows.as_text(column, part)
    kind = str(part.get("type") or "text")
    if kind in REASONING:
        return "thinking", rows.as_text(column, part.get(kind) or part.get("text") or "")
    if not kind.endswith("text"):
        raise BadInput(f"has a message with {kind:.40} in {column}. Only text can be read.")
    text = part.get("text") or part.get("value") or part.get("content") or ""
    return "text", rows.as_text(column, text)


def tools_in(value: Any, is_padded: bool) -> list[dict[str, Any]]:
    """The schemas of the functions that the model may call."""
    tools = []
    for tool in _typed(objects_in(value, "tools"), drop_nulls=is_padded):
        function = {key: item for key, item in tool.items() if key != "type"}
        tools.append(tool if "function" in tool else {"type": "function", "function": function})
    return tools


def _call(call: dict[str, Any], is_padded: bool) -> dict[str, Any]:
    call = {key: item for key, item in call.items() if item is not None}
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadInput("has a tool call with no function's name.")
    arguments = function.get("arguments") or function.get("parameters") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):  # such as a program, which some tools take as it is
            arguments = json.loads(arguments)
    elif is_padded:
        arguments = _typed(arguments, drop_nulls=True)
    outer = {key: call[key] for key in call if "function" in call or key == "id"}
    inner = {"name": function["name"], "arguments": arguments}
    return {**outer, "type": "function", "function": inner}


def objects_in(value: Any, what: str) -> list[dict[str, Any]]:
    """One object or a list of them, which a table may hold as text."""
    if isinstance(value := _typed(value), str):
        value = rows.parsed(value) if value.strip() else None
    items = value if isinstance(value, list) else [value] if value else []
    items = [rows.parsed(item) if isinstance(item, str) else item for item in items]
    if not all(isinstance(item, dict) for item in items):
        raise BadInput(f"has {what} that are not JSON objects.")
    return items


def _typed(value: Any, drop_nulls: bool = False) -> Any:
    """The reader keeps numbers as they were written. A template must not put quotes round them."""
    if isinstance(value, Number):
        return json.loads(value)
    if isinstance(value, list):
        return [_typed(item, drop_nulls) for item in value]
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None or not drop_nulls}
        return {key: _typed(item, drop_nulls) for key, item in kept.items()}
    return value
