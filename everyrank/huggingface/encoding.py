"""From a row to tokens, and which of those the loss covers."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from everyrank import huggingface
from everyrank.data import examples, messages, rows
from everyrank.errors import BadInput
from everyrank.huggingface import template
from everyrank.huggingface.answers import Span, texts_with_answers
from everyrank.huggingface.pretrained import Pretrained
from everyrank.huggingface.template import ChatTemplate, Conversation

#: Tokenising takes some 200 bytes of memory for each character, so a text is read this far, or as
#: far as the context needs.
_ENOUGH_CHARACTERS = 2**18


@dataclass(frozen=True)
class Example:
    tokens: np.ndarray
    #: Whether the loss covers each token. The first has nothing to be predicted from.
    labelled: np.ndarray


def count_labels(batch: Iterable[Example]) -> int:
    return sum(int(example.labelled.sum()) for example in batch)


@dataclass(frozen=True)
class Encoded(Example):
    """A row before it is cut to the context. Its answers and their end tokens are labelled."""

    #: The tokens up to the last answer's end. If that is far past the context, it is an estimate,
    #: and ``tokens`` stops short of it.
    length: int


class Encoder:
    def __init__(self, source: Pretrained, chat_template: str | None = None) -> None:
        self.tokenizer = tokenizer = load_tokenizer(source)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise BadInput(f"--model {source.name} needs a tokenizer.json, for its tokens' places.")
        if tokenizer.eos_token_id is None:
            raise BadInput(
                f"--model {source.name}: its tokenizer has no eos_token to end a text with."
            )
        #: What the tokenizer puts before a plain text.
        self.start = [t for t in tokenizer.encode("a")[:1] if t == tokenizer.bos_token_id]
        plain = ("{{ bos_token }}" if self.start else "") + template.PLAIN
        #: The template in use, if it is not the model's own. The export needs it too.
        self.added_template = chat_template or (None if tokenizer.chat_template else plain)
        self.is_plain = self.added_template == plain
        tokenizer.chat_template = self.added_template or tokenizer.chat_template
        self.template = ChatTemplate(tokenizer)
        self.special = {i for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        self.special.add(tokenizer.eos_token_id)
        self._stops = {tokenizer.eos_token_id, *source.stop_tokens}
        #: The tokens that have ended an example. The export's ``generate`` stops at them.
        self.ends: set[int] = set()

        tokens = [tokenizer.eos_token_id]
        with suppress(rows.Skip):  # a template that refuses this will refuse the rows, with why
            chat = [template.QUESTION, {"role": "assistant", "content": "So."}]
            tokens = self._encode(Conversation(chat, [False, True]), 2**10)[0].tokens.tolist()
        self._stops.add(tokens[-1])
        #: What ends an answer, and the other special tokens of the template, as text.
        self._endings = tokenizer.convert_ids_to_tokens([tokens[-1], tokenizer.eos_token_id])
        used = tokenizer.convert_ids_to_tokens(sorted(self.special.intersection(tokens)))
        self._control = [token for token in used if "think" not in token]

    @property
    def definition(self) -> str:
        """All that decides the tokens, this folder's code included: the key for their cache."""
        own = self.tokenizer
        special = [own.eos_token_id, own.bos_token_id, sorted(self._stops)]
        code = [path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))]
        return json.dumps([own.backend_tokenizer.to_str(), own.chat_template, special, code])

    def plain(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def document(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """Its tokens, a piece at a time. It starts and ends with one special token, even if the
        text has them already."""
        eos, last = self.tokenizer.eos_token_id, None
        for number, piece in enumerate(filter(None, pieces)):
            tokens = self.plain(piece)
            if number == 0 and tokens[: len(self.start)] != self.start:
                tokens = self.start + tokens
            last = next(filter(self._is_visible, reversed(tokens)), last or -1)
            yield tokens
        if last not in (None, eos):
            yield [eos]

    def row(self, row: examples.Example, context: int) -> list[Encoded]:
        """A conversation, or a prompt with its completion."""
        if not row.is_chat and len(row.turns) == 2 and self._control_in(row.turns[0].content):
            return [self._already_rendered(row.turns[0].content, row.turns[1].content, context)]
        learnt = [turn.is_learnt and i >= row.prompt_turns for i, turn in enumerate(row.turns)]
        # Finding an answer renders the whole conversation, so skip those far past the context.
        starts = [0, *accumulate(len(turn.content) + 32 for turn in row.turns)]
        answers = [i for i in range(len(learnt)) if learnt[i]]
        near = [i for i in answers if starts[i] < 32 * context + 1000] or answers[:1]
        count = len(learnt) if near == answers else near[-1] + 1
        found = [self._without_control_tokens(turn.message()) for turn in row.turns[:count]]
        *encoded, last = self._encode(Conversation(found, learnt[:count], _variables(row)), context)
        if near != answers:
            last = replace(last, length=last.length * starts[answers[-1] + 1] // starts[count])
        return [*encoded, last]

    def _control_in(self, text: str) -> str | None:
        return next((token for token in self._control if token in text), None)

    def _without_control_tokens(self, message: template.Message) -> template.Message:
        """The template adds the end token, so an answer that brings its own would have two."""
        content = message["content"]
        for ending in self._endings:
            if content.rstrip().endswith(ending):
                content = content.rstrip().removesuffix(ending)
        if token := self._control_in(content):
            why = f"has the chat template's own {token} inside a message"
            raise rows.Skip(why, "Give rendered conversations as a text column")
        return message | {"content": content}

    def _already_rendered(self, prompt: str, completion: str, context: int) -> Encoded:
        bos = self.tokenizer.bos_token if self.start else ""
        prompt = bos + prompt.removeprefix(bos)
        answer = self._without_control_tokens({"content": completion})["content"]
        span = Span(len(prompt), len(prompt + answer))
        return self._label(prompt + answer + self._endings[0], [span], context)

    def _encode(self, conversation: Conversation, context: int) -> list[Encoded]:
        texts = texts_with_answers(self.template, self.template.adapt(conversation))
        return [self._label(text, spans, context) for text, spans in texts]

    def _label(self, text: str, spans: Sequence[Span], context: int) -> Encoded:
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        read = max(_ENOUGH_CHARACTERS, 8 * context)
        encoded = self.tokenizer(text[:read], **options)  # the template has the special tokens
        while read < len(text) and len(encoded["input_ids"]) < context + 64:
            encoded = self.tokenizer(text[: (read := 2 * read)], **options)
        tokens, (starts, ends) = encoded["input_ids"], np.array(encoded["offset_mapping"]).T
        labelled = np.zeros(len(tokens) + 1, bool)
        for span in spans:
            first = int(np.searchsorted(ends, span.start, "right"))
            last, closed = np.searchsorted(starts, [span.end, span.closed_at or span.end]).tolist()
            stop = self._end_token(tokens, last, closed)
            if span is spans[-1] and read >= len(text):
                if stop is None:  # the template has none, and the model must learn to stop
                    stop = self._after_last_visible(tokens, last, closed)
                    tokens = [*tokens[:stop], self.tokenizer.eos_token_id]
                self.ends.add(tokens[stop])
            end = self._after_last_visible(tokens, last, closed) if stop is None else stop + 1
            labelled[first:end] = True
        labelled[0] = False  # it has nothing to be predicted from
        length = end if read >= len(text) else len(tokens) * len(text) // read
        return Encoded(np.array(tokens[:length]), labelled[: min(length, len(tokens))], length)

    def _end_token(self, tokens: list[int], last: int, closed: int) -> int | None:
        """The place of the token that ends an answer whose own tokens stop before ``last``.

        Those from ``last`` to ``closed`` close a tool call.
        """
        if stops := [place for place in range(last, closed) if tokens[place] in self._stops]:
            return stops[0]
        following = (p for p in range(closed, len(tokens)) if self._is_visible(tokens[p]))
        place, then = next(following, None), next(following, None)
        if closed > last:
            if place is not None and tokens[place] in self._stops:
                return place
            final = self._after_last_visible(tokens, last, closed) - 1
            return final if tokens[final] in self.special else None
        if place is None or tokens[place] not in self.special:
            return None
        # Some templates close the answer with one token, and then the turn with another.
        closes_twice = then == place + 1 and tokens[then] in self._stops
        return then if closes_twice and tokens[place] not in self._stops else place

    def _after_last_visible(self, tokens: list[int], last: int, closed: int) -> int:
        visible = (place for place in range(last, closed) if self._is_visible(tokens[place]))
        return max(visible, default=last - 1) + 1

    def _is_visible(self, token: int) -> bool:
        return token in self.special or bool(self.tokenizer.decode([token]).strip())

    def show(self, tokens: np.ndarray, labelled: np.ndarray) -> str:
        """The text, with the tokens that the loss covers in [[brackets]]."""
        cuts = np.flatnonzero(np.diff(labelled)) + 1
        runs = zip(np.split(tokens, cuts), np.split(labelled, cuts), strict=True)
        texts = ((self.tokenizer.decode(run.tolist()), counts[0]) for run, counts in runs)
        return "".join(f"[[{text}]]" if counts else text for text, counts in texts)


def _variables(row: examples.Example) -> dict[str, Any]:
    is_padded = any(turn.is_padded for turn in row.turns)
    variables: dict[str, Any] = {}
    for given in messages.objects_in(row.extras.get("variables"), "chat_template_kwargs"):
        variables |= {name: value for name, value in given.items() if value is not None}
    if tools := messages.tools_in(row.extras.get("tools"), is_padded):
        variables["tools"] = tools
    return variables


def read_template(file: Path | None) -> str | None:
    try:
        return file.read_text(encoding="utf-8-sig") if file else None
    except (OSError, UnicodeDecodeError) as error:
        raise BadInput(f"--chat-template: {error}") from None


def has_tokenizer(source: Pretrained) -> bool:
    return any(source.folder.glob("tokenizer*")) or any(source.folder.glob("vocab*"))


def load_tokenizer(source: Pretrained) -> Any:
    auto = huggingface.require("transformers").AutoTokenizer
    if not has_tokenizer(source):
        raise BadInput(f"--model {source.name} has no tokenizer.")
    try:
        return auto.from_pretrained(source.folder, trust_remote_code=False)
    except Exception as error:  # each kind of tokenizer has errors of its own
        reason = huggingface.first_line(error)
        raise BadInput(f"--model {source.name}: its tokenizer does not load: {reason}") from None
