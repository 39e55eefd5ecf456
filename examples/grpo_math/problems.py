"""Your problems and their answers, from rows in any format that ``everyrank.data`` reads."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import answers
from everyrank import BadInput
from everyrank.common.wording import counted
from everyrank.data import columns, examples, formats, messages, rows, splits
from everyrank.data.columns import Columns, ColumnsByRole
from everyrank.data.messages import Turn
from everyrank.data.summary import Summary, file_names, shortened

HELP = "a JSON, CSV or Parquet file with a question and an answer in each row, or a folder of them"
MAX_BYTES = 2**28
MAX_HELD_OUT = 500
#: In characters. An answer may be a whole solution, and every sample is compared with it.
MAX_ANSWER = 2**20
#: More reference answers than this fraction with a flaw point to a wrong column.
MAX_FLAWED = 0.05
#: The names that each of the two columns may have. Where a file has several, the first wins.
QUESTION = ("question", "problem", "prompt", *examples.MESSAGES, "instruction", "query")
ANSWER = ("final_answer", "answer", "ground_truth", "reward_model.ground_truth", "solution")
#: Says why no sample could earn a reference answer, or gives ``None``.
Flaw = Callable[[str], str | None]


@dataclass(frozen=True)
class Problem:
    question: str
    answer: str
    #: What is said before the question, such as a system prompt.
    turns: tuple[Turn, ...] = ()
    #: Other answers that are right too.
    alternatives: tuple[str, ...] = ()
    place: str = field(default="", compare=False)


@dataclass(frozen=True)
class Problems:
    train: list[Problem]
    held_out: list[Problem]
    fingerprint: str
    summary: Summary = field(default_factory=Summary, compare=False)


def read(
    path: Path,
    options: rows.Options = rows.DEFAULTS,
    answer_list: str | None = None,
    flaw: Flaw | None = None,
) -> Problems:
    """A problem whose answer has a ``flaw`` is left out."""
    asked = columns.parse(options.columns, ("question", "answer"))
    build = partial(_problem, answer_list=answer_list, guessed="question" not in asked)
    reader = rows.Reader(_choose, build, asked, options.max_skipped)
    found = splits.find(path, options.val_data, formats.SUFFIXES, reader.usable)
    if sum(file.stat().st_size for file in found.train + found.held_out) > MAX_BYTES:
        raise _too_large(path)
    summary, roots = Summary(), (path, options.val_data)
    train, held_out = (list(_problems(reader, files)) for files in (found.train, found.held_out))
    summary.add("columns", *reader.columns())
    summary.add("unused", file_names(found.unused, roots, most=6), *reader.unused_columns())
    summary.add("skipped", *reader.skipped())
    if flaw:
        flaw, most = cache(flaw), max(MAX_FLAWED, options.max_skipped)
        train, held_out = (_earnable(some, flaw, most, summary) for some in (train, held_out))

    contents = [[_content(problem) for problem in some] for some in (train, held_out)]
    fingerprint = json.dumps(contents if found.held_out else contents[0])
    if found.held_out and not held_out:
        raise BadInput(f"{found.held_out[0]} has no problem to hold out.")
    held = {problem.question for problem in held_out} or _a_tenth(train, path)
    others = train if found.held_out else [p for p in train if p.question not in held]
    held_plain = set(map(_plain, held))
    kept = [problem for problem in others if _plain(problem.question) not in held_plain]
    if len(kept) < len(others):
        summary.add("skipped", f"{counted(len(others) - len(kept), 'training row')}: also held out")
    if not kept:
        raise BadInput(f"{path} has no problem to train on that is not also held out.")
    held_out = [problem for problem in dict.fromkeys(held_out or train) if problem.question in held]
    source = file_names(found.held_out, roots) or "the same rows"
    summary.add(
        "training", f"{counted(len(kept), 'problem')}, from {file_names(found.train, roots)}"
    )
    summary.add("held out", f"{counted(len(held_out), 'problem')}, from {source}")
    return Problems(kept, held_out, hashlib.sha256(fingerprint.encode()).hexdigest()[:16], summary)


def _plain(question: str) -> str:
    """The same for two copies of a question that differ in case, spacing or Unicode's forms."""
    return re.sub(r"\s+", " ", unicodedata.normalize("NFC", question)).casefold()


def _too_large(path: Path) -> BadInput:
    return BadInput(f"{path} has more problems than the limit of {MAX_BYTES >> 20} MiB.")


def _problems(reader: rows.Reader[Problem], files: Sequence[Path]) -> Iterator[Problem]:
    size = 0
    for file in files:
        for problem in reader.read(file):
            size += len(problem.question) + len(problem.answer)
            if size > MAX_BYTES:  # once it is unpacked
                raise _too_large(file)
            yield problem


def _content(problem: Problem) -> list[Any]:
    turns = [[turn.role, turn.text] for turn in problem.turns]
    return [problem.question, problem.answer, *turns, *problem.alternatives]


def _a_tenth(problems: list[Problem], path: Path) -> set[str]:
    """The questions to hold out, 500 at most. Their text alone decides which."""
    questions = {problem.question for problem in problems}
    if len(questions) < 2:
        raise BadInput(
            f"{path} needs a header row or keys, and two different questions or more: "
            "one is held out."
        )
    shuffled = sorted(questions, key=lambda question: hashlib.sha256(question.encode()).digest())
    return set(shuffled[: min(max(len(questions) // 10, 1), MAX_HELD_OUT)])


def _earnable(problems: list[Problem], flaw: Flaw, most: float, summary: Summary) -> list[Problem]:
    kept, reports = [], []
    for problem in problems:
        if why := flaw(problem.answer):
            answer = shortened(problem.answer, 60)
            reports.append(f"{problem.place}: the answer {answer!r} {why}")
        else:
            kept.append(problem)
        if len(reports) > max(1, most * len(problems)):
            raise BadInput(
                f"more than {most * 100:g}% of the {len(problems):,} answers cannot be earned. "
                "Name another column with --columns answer=NAME, give a --reward of your own, or "
                "leave them out with a larger --max-skipped.\n" + "\n".join(reports[:3])
            )
    if reports:
        summary.add("skipped", f"{counted(len(reports), 'answer')} that cannot be earned:")
        summary.add("skipped", *reports[:5])
    return kept


def _choose(found: Columns) -> ColumnsByRole:
    question, answer = found.given("question"), found.given("answer") or found.among(*ANSWER)[:1]
    if not question and (question := found.among(*QUESTION)[:1]):
        after = found.among("input", "options", "choices")
        question = (*found.among(*columns.FACTS), *question, *after)
    if not (question and answer):
        lacking = "answer" if question else "question"
        raise found.missing(f"has no {lacking}", "question=NAME,answer=NAME")
    return {"question": question, "answer": answer}


def _problem(cells: rows.Cells, answer_list: str | None, guessed: bool) -> Problem:
    answer, *alternatives = _answers(cells, answer_list)
    parts: list[str] = []
    turns: list[Turn] = []
    asks = False
    for name, cell in cells.values("question"):
        value = rows.nested(cell)
        if columns.spelling(name) in ("options", "choices") and isinstance(value, list | dict):
            parts.append(_choices(name, value, answer, guessed))
            continue
        if messages.is_messages(value):
            turns = messages.turns_in(name, value)
            while turns and turns[-1].role != "user":  # the model is to give the reply itself
                turns.pop()
            text = turns.pop().content if turns else ""
        else:
            text = rows.as_text(name, cell)
        if not guessed or columns.spelling(name) in QUESTION:
            asks = asks or bool(text.strip())
            if guessed:
                _refuse_a_rival(cells, name, text)
        parts.append(text.strip())
    if not asks:
        raise rows.Skip("has an empty question")
    question = "\n".join(dict.fromkeys(filter(None, parts)))
    return Problem(question, answer, tuple(turns), tuple(alternatives), cells.place)


def _refuse_a_rival(cells: rows.Cells, chosen: str, text: str) -> None:
    """Two columns may have the same question, or one may have it inside a template."""
    for name in Columns(list(cells.row.fields), {}).among(*QUESTION[:3]):
        other = cells.row.fields[name]
        is_sentence = isinstance(other, str) and len(other.split()) > 3
        if is_sentence and text.strip() not in other and other.strip() not in text:
            raise columns.undecided("question", (chosen, name, f"{name}+{chosen}"))


def _choices(column: str, choices: list[Any] | dict[str, Any], answer: str, guessed: bool) -> str:
    """A line for each, with its letter if the answer is one."""
    if isinstance(choices, dict):
        return "\n".join(f"{key}. {rows.as_text(column, text)}" for key, text in choices.items())
    texts = [rows.as_text(column, text) for text in choices]
    if guessed and answer.isdecimal() and int(answer) <= len(texts):
        raise BadInput(
            f"has the answer {answer}, which may be a value or a place in {column}. If it is a "
            f"value, say so with --columns question=NAME+{column}. Or else write it as a letter."
        )
    if re.fullmatch("[A-Z]", answer) and texts and not re.match(r"\(?A[).:]", texts[0]):
        texts = [f"{chr(ord('A') + i)}. {text}" for i, text in enumerate(texts)]
    return "\n".join(texts)


def _answers(cells: rows.Cells, answer_list: str | None) -> list[str]:
    texts = []
    for name, cell in cells.values("answer"):
        items = value if isinstance(value := rows.nested(cell), list) else [cell]
        for text in (rows.as_text(name, item) for item in items if item is not None):
            final = re.split(r"(?m)(?:^|\s)####(?=[^\n]*\s*\Z)", text)[-1]  # GSM8K's last line
            texts.append(final.strip())
    texts = list(dict.fromkeys(filter(None, texts)))
    if not texts:
        raise rows.Skip("has an empty answer")
    if max(map(len, texts)) > MAX_ANSWER:
        raise rows.Skip(f"has an answer of more than {MAX_ANSWER:,} characters")
    if len(texts) > 1 and not answer_list:
        raise BadInput(
            f"has {len(texts)} answers. With --answer-list any, each one is right. "
            "With --answer-list all, a sample must give them all."
        )
    comma = cells.row.separator and re.fullmatch(r"-?\d+,\d+", texts[0])
    if comma and (cells.row.separator == ";" or not answers.quantity(texts[0])):
        raise BadInput(
            f"has the answer {texts[0]}, whose comma may be a decimal mark. Write decimals with a "
            "point, thousands with no separator, and a list with a space after each comma."
        )
    return [", ".join(texts)] if answer_list == "all" else texts
