"""Where the assistant's answers stand in a rendered conversation, and that they stand there whole.

Few chat templates mark what the assistant says. So the template itself is asked: render the
conversation again with one answer changed, and the part that changes is that answer.

Many templates rewrite a conversation's past. Qwen3's and gpt-oss's keep only the last answer's
reasoning, as the model would see it in use. An answer that loses something that way gets a text of
its own, which ends with that answer.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from everyrank.data.messages import REASONING
from everyrank.data.rows import Skip
from everyrank.huggingface.template import MARKER, ChatTemplate, Conversation, Message, no_place_for


@dataclass(frozen=True)
class Span:
    """An answer's characters in the text. Its end token comes after them."""

    start: int
    end: int
    #: After a tool call, where the template's text that closes it ends.
    closed_at: int | None = None


def texts_with_answers(
    template: ChatTemplate, conversation: Conversation
) -> list[tuple[str, list[Span]]]:
    """One text, or several. Each answer that the loss covers is in exactly one of them."""
    messages, texts = conversation.messages, []
    remaining = [
        i for i, learnt in enumerate(conversation.learnt) if learnt and _parts(messages[i])
    ]
    if not remaining:
        raise Skip("has no answer from the assistant")
    while remaining:
        last = remaining.pop()
        rendered = _Rendered(template, conversation, last + 1)
        rendered.require_context()
        spans = {last: rendered.find(last)}
        for i in remaining:
            with suppress(Skip):  # this text has cut it, so a shorter text will hold it
                spans[i] = rendered.find(i)
        remaining = [i for i in remaining if i not in spans]
        texts.append((rendered.text, [spans[i] for i in sorted(spans)]))
    return texts[::-1]


class _Rendered:
    """The first ``count`` messages of a conversation, and their text."""

    def __init__(self, template: ChatTemplate, conversation: Conversation, count: int) -> None:
        self.template, self.variables = template, conversation.variables
        self.messages = list(conversation.messages[:count])
        self.text = self._render(self.messages)

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        return self.template.render(messages, self.variables, prompt)

    def require_context(self) -> None:
        """Every question, system message and tool's result is in the text, and so are the tools."""
        marked, markers = list(self.messages), {}
        for i, message in enumerate(self.messages):
            if message["role"] != "assistant" and message["content"].strip():
                markers[marker := f"rank{i}everyrank"] = message["role"]
                marked[i] = message | {"content": message["content"] + marker}
        text = self._render(marked)
        for marker, role in markers.items():
            if marker not in text:
                raise no_place_for(f"a turn of {role!r:.40}")
        if "tools" in self.variables:
            with suppress(Skip):  # a template that fails without the tools does use them
                others = {name: value for name, value in self.variables.items() if name != "tools"}
                text = self.template.render(self.messages, others)
            if text == self.text:
                remedy = "Describe them in the system message and add --columns tools=none"
                raise no_place_for("tools", remedy)

    def find(self, i: int) -> Span:
        """Raises ``Skip`` if the text lacks a part of answer ``i``, or has rewritten its past."""
        text, message = self.text, self.messages[i]
        start = self._start(i)
        end = self._end(self.messages, i, text, start)
        closed_at = None
        if "tool_calls" in message:
            alone = self._render(self.messages[: i + 1])
            closing = alone[self._end(self.messages[: i + 1], i, alone, 0) :]
            closed_at = end + _common_prefix_length(closing, text[end:])
        said = _squeezed(text[start : closed_at or end])
        for name, spellings in _parts(message, with_arguments=not self.template.calls_by_name):
            if not any(_squeezed(spelling) in said for spelling in spellings):
                raise no_place_for(name)
        return Span(start, end, closed_at)

    def _start(self, i: int) -> int:
        past = self.messages[:i]
        head = self._render([*past, {"role": "assistant", "content": MARKER}]).partition(MARKER)[0]
        start = _common_prefix_length(head, self.text)
        if not past:
            return start
        # The answer starts right after the generation prompt, so it has any empty <think> block.
        prompt = self._render(past, prompt=True)
        generation_prompt = prompt[_common_prefix_length(self._render(past), prompt) :]
        past_ends = self._end_of_turn(i - 1)
        if start < past_ends:  # the template has rewritten the turns before this answer
            raise no_place_for("an answer")
        found = self.text.rfind(generation_prompt, 0, start + len(generation_prompt))
        if generation_prompt and found >= past_ends:
            return found + len(generation_prompt)
        # `<think>` in one text and `<tool_call>` in the other begin with the same letters.
        cut_tag = re.search(r"</?\w*$", self.text[past_ends:start])
        return start - len(cut_tag[0]) if cut_tag else start

    def _end_of_turn(self, i: int) -> int:
        """Where the words of a turn that is context end in the text, or 0 if it has none there."""
        with suppress(Skip):
            return self._end(self.messages, i, self.text, 0)
        return 0

    def _end(self, messages: list[Message], i: int, text: str, start: int) -> int:
        other = _changed(messages[i], self.template.calls_by_name)
        changed = self._render([*messages[:i], other, *messages[i + 1 :]])
        if changed == text:
            raise no_place_for("an answer")
        return len(text) - _common_prefix_length(changed[::-1], text[start:][::-1])


def _changed(message: Message, calls_by_name: bool) -> Message:
    """The message with another ending. A call keeps its name, which a tool's turn may repeat."""
    if "tool_calls" not in message:
        return message | {"content": MARKER}
    *others, call = message["tool_calls"]
    function = dict(call["function"])
    if calls_by_name:
        function["name"] = MARKER
    elif isinstance(function["arguments"], str):
        function["arguments"] = json.dumps({MARKER: MARKER})
    else:
        function["arguments"] = {MARKER: MARKER}
    call = call | {"function": function}
    content = MARKER if message["content"] else ""
    return message | {"content": content, "tool_calls": [*others, call]}


def _parts(message: Message, with_arguments: bool = True) -> list[tuple[str, tuple[str, ...]]]:
    """What an answer is made of, each with the spellings in which a template may write it."""
    parts: list[tuple[str, tuple[str, ...]]] = []
    *thoughts, answer = message["content"].split("</think>")
    for thought in (*thoughts, *(message.get(name, "") for name in REASONING)):
        parts.append(("reasoning", (thought.replace("<think>", "", 1),)))
    parts.append(("text in an answer", (answer,)))
    for call in message.get("tool_calls", ()):
        parts.append(("a tool call", (call["function"]["name"],)))
        for text in _texts_in(call["function"]["arguments"]) if with_arguments else ():
            escaped = (json.dumps(text, ensure_ascii=ascii)[1:-1] for ascii in (False, True))
            parts.append(("a tool call's argument", (text, *escaped, repr(text)[1:-1])))
    return [(name, spellings) for name, spellings in parts if spellings[0].strip()]


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _squeezed(text: str) -> str:
    """Templates trim white space, and some change line ends."""
    return text.translate(dict.fromkeys(map(ord, " \t\r\n"))).strip()


def _common_prefix_length(a: str, b: str) -> int:
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071  # characters, not paths
