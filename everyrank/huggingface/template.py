"""The model's chat template: rendering it, and giving it messages in the form that it reads.

Templates disagree on where reasoning goes and on how a tool call is written, and they drop in
silence what they do not know. So each question is settled by rendering a small conversation.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from everyrank import huggingface
from everyrank.data.messages import REASONING
from everyrank.data.rows import Skip

Message = dict[str, Any]
#: Characters from Unicode's private area, which no text has.
MARKER = "\ue000\ue001"
QUESTION: Message = {"role": "user", "content": "Why?"}
#: For a model with no template: the turns' text, with the end token after each answer.
PLAIN = (
    "{% for m in messages %}{{ m.content }}"
    "{% if m.role == 'assistant' %}{{ eos_token }}"
    "{% elif m.content[-1:] | trim and (loop.last or loop.nextitem.content[:1] | trim) %}"
    "{{ '\\n' }}{% endif %}{% endfor %}"
)
_ROLES = ("system", "developer", "user", "assistant", "tool")
_REMEDY = "Give a --model or a --chat-template that keeps it"
_THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
#: The variables with which templates are told that this conversation has reasoning.
_THINKING_ON = {"enable_thinking": True, "thinking": True}


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    #: For each message, whether the loss covers it.
    learnt: Sequence[bool]
    #: What the template gets beside the messages, such as ``tools``.
    variables: Mapping[str, Any] = field(default_factory=dict)


def no_place_for(what: str, remedy: str = _REMEDY) -> Skip:
    return Skip(f"has {what} that the chat template drops", remedy, strict=True)


@functools.cache
def _with_fixed_date(template: str) -> str:
    """Some templates print today's date. A run that resumes tomorrow must get the same tokens.

    ``transformers`` hands a template no function of ours, so a macro hides its ``strftime_now``.
    """
    if "strftime_now" not in template:
        return template
    codes = (f"%{letter}" for letter in ("-d", *"aAbBdeFHIjmMpSyY"))
    filled = "".join(f" | replace('{code}', '{date(2025, 1, 1):{code}}')" for code in codes)
    return "{% macro strftime_now(layout) %}{{ layout" + filled + " }}{% endmacro %}" + template


def render(
    tokenizer: Any, messages: Sequence[Message], variables: Mapping[str, Any], prompt: bool = False
) -> str:
    """With ``prompt``, the text ends where the model would begin its next answer."""
    template = tokenizer.get_chat_template(tools=variables.get("tools"))
    return tokenizer.apply_chat_template(
        list(messages),
        tokenize=False,
        add_generation_prompt=prompt,
        chat_template=_with_fixed_date(template),
        **variables,
    )


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._reasoning_field, self._reasoning_variables = self._find_reasoning_field()
        self._call_form = self._find_call_form()
        #: Whether its syntax for a call is the function's name alone.
        self.calls_by_name = bool(self._call_form) and "sesame" not in self._try_call(
            self._call_form
        )

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], prompt: bool = False
    ) -> str:
        """Raises ``Skip`` for a conversation that the template refuses."""
        try:
            return render(self.tokenizer, messages, variables, prompt)
        except Exception as error:  # a template is a program, and can raise anything
            reason = huggingface.first_line(error)[:200]
            why = f"is refused by the chat template ({reason})"
            raise Skip(why, "Change the rows, or give a --chat-template") from None

    def _try_answer(self, answer: Message, variables: Mapping[str, Any]) -> str:
        """A question with this answer, or no text if the template refuses it."""
        try:
            return self.render([QUESTION, {"role": "assistant", **answer}], variables)
        except Skip:
            return ""

    def _find_reasoning_field(self) -> tuple[str | None, Mapping[str, Any]]:
        for variables, name in itertools.product(({}, _THINKING_ON), REASONING):
            if MARKER in self._try_answer({"content": "So.", name: MARKER}, variables):
                return name, variables
        return None, {}

    def _find_call_form(self) -> Callable[[Message], Message] | None:
        """Most templates want a call's arguments as an object, and some as JSON text."""
        for form in (dict, _with_arguments_as_text):
            text = self._try_call(form)
            if "look_up" in text and "{'word': 'sesame'}" not in text:  # as Python prints them
                return form
        return None

    def _try_call(self, form: Any) -> str:
        function = {"name": "look_up", "arguments": {"word": "sesame"}}
        call = {"id": "123456789", "type": "function", "function": function}
        return self._try_answer(form({"content": "", "tool_calls": [call]}), {})

    def _require_known(self, role: str) -> None:
        """Most templates print any role, so a misspelt assistant would pass for context."""
        source = str(self.tokenizer.chat_template)
        if role not in _ROLES and f"'{role}'" not in source and f'"{role}"' not in source:
            remedy = f"Use the roles {', '.join(_ROLES)}"
            raise Skip(f"has a turn of {role!r:.40}, an unknown role", remedy, strict=True)

    def adapt(self, conversation: Conversation) -> Conversation:
        """The same conversation, in this template's own fields."""
        messages, variables = [], dict(conversation.variables)
        for message, learnt in zip(conversation.messages, conversation.learnt, strict=True):
            message, name = dict(message), self._reasoning_field
            self._require_known(message["role"])
            block = message["role"] == "assistant" and _THINK_BLOCK.match(message["content"])
            if name and block and "reasoning_content" not in message:
                message["content"] = message["content"][block.end() :]
                message["reasoning_content"] = block[1].strip()
            if reasoning := message.pop("reasoning_content", None):
                if name:
                    message[name] = reasoning
                    variables = {**self._reasoning_variables, **variables}
                elif learnt:
                    raise no_place_for(
                        "reasoning",
                        f"{_REMEDY} (--columns reasoning=none leaves out a column of it)",
                    )
            if "tool_calls" in message:
                if not self._call_form:
                    raise no_place_for("a tool call")
                message = self._call_form(message)
            messages.append(message)
        return Conversation(messages, conversation.learnt, variables)


def _with_arguments_as_text(message: Message) -> Message:
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}
