"""``everyrank puzzle``: faulty training scripts to practise on, and a grader for the fixes.

Only grading imports torch.
"""

import argparse
import dataclasses
import importlib
import json
import shlex
import sys
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

from everyrank import flags
from everyrank.errors import BadInput, Failure
from everyrank.launch import environ
from everyrank.tools.puzzle import catalog, folder
from everyrank.tools.puzzle.catalog import RANKS, Puzzle

_USAGE = """\
everyrank puzzle [--json]                  list the puzzles
       everyrank puzzle [--json] NAME DIR         write one into a folder
       everyrank puzzle [--json] --check DIR      grade your fix
       everyrank puzzle [--json] --hint NAME [N]  show the first N hints (default: 1)
       everyrank puzzle [--json] --solution NAME  show the answer"""


class _Answer(NamedTuple):
    text: str
    fields: dict[str, Any]
    status: int = 0


def main(argv: list[str]) -> int:
    """Returns 1 if a fix does not pass, and 2 for bad input."""
    try:
        answer = _answer(_parse(argv))
    except Failure as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        if "--json" in argv:
            print(json.dumps({"error": str(error)}))
        return error.status
    print(json.dumps(answer.fields) if "--json" in argv else answer.text)
    return answer.status


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = flags.Parser(
        prog="everyrank puzzle",
        usage=_USAGE,
        description="Practise on a faulty distributed job, and have your fix graded.",
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--check", action="store_true", help=f"run DIR's script on {RANKS} ranks")
    action.add_argument("--hint", action="store_true", help="each hint says more than the last")
    action.add_argument("--solution", action="store_true", help="the cause, and one right fix")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    args = parser.parse_intermixed_args(argv)
    if "" in args.words:
        parser.error("an argument is empty")
    return args


def _answer(args: argparse.Namespace) -> _Answer:
    match args.words:
        case [path] if args.check:
            return _check(Path(path).expanduser())
        case _ if args.check:
            raise BadInput("--check takes one folder: everyrank puzzle --check DIR")
        case [name] if args.hint:
            return _hints(catalog.find(name), 1)
        case [name, count] if args.hint and count in list("123456789"):
            return _hints(catalog.find(name), int(count))
        case [name] if args.solution:
            return _solution(catalog.find(name))
        case _ if args.hint or args.solution:
            raise BadInput("name one puzzle, as in --hint NAME, --hint NAME 2 or --solution NAME.")
        case []:
            return _list()
        case [name, path]:
            return _write(catalog.find(name), Path(path).expanduser())
    raise BadInput("give a puzzle and a folder to write it into: everyrank puzzle NAME DIR")


def _list() -> _Answer:
    puzzles = catalog.puzzles()
    width = max(len(puzzle.name) for puzzle in puzzles)
    lines = [f"{p.number:2}  {p.name:{width}}  {p.level:6}  {p.title}" for p in puzzles]
    lines += ["", f"Start with: everyrank puzzle {puzzles[0].name} {puzzles[0].name}"]
    keys = ("number", "name", "level", "symptom", "title", "lessons")
    listed = [{key: getattr(puzzle, key) for key in keys} for puzzle in puzzles]
    return _Answer("\n".join(lines), {"puzzles": listed})


def _write(puzzle: Puzzle, path: Path) -> _Answer:
    script, readme, _ = files = folder.write(puzzle, path)
    text = (
        f"{puzzle.title}\n\n{folder.quoted(puzzle.report)}\n\nGoal: {puzzle.goal}\n"
        f"Wrote {script}, and {readme}, which says how to run it.\nTo grade your fix: "
        f"everyrank puzzle --check {shlex.quote(str(path))}"
    )
    return _Answer(text, {"puzzle": puzzle.name, "files": list(map(str, files))})


def _hints(puzzle: Puzzle, count: int) -> _Answer:
    hints = [hint.strip() for hint in puzzle.hints[:count]]
    parts = [f"Hint {number}: {hint}" for number, hint in enumerate(hints, 1)]
    if count < len(puzzle.hints):
        parts.append(f"For another: everyrank puzzle --hint {puzzle.name} {count + 1}")
    return _Answer("\n\n".join(parts), {"puzzle": puzzle.name, "hints": hints})


def _solution(puzzle: Puzzle) -> _Answer:
    fields = {
        "puzzle": puzzle.name,
        "explanation": puzzle.explanation.strip(),
        "diff": puzzle.diff(),
    }
    return _Answer(f"{fields['explanation']}\n\n{fields['diff']}", fields)


def _check(path: Path) -> _Answer:
    puzzle, script = folder.read(path)
    environ.refuse_to_be_a_rank("the grader")
    print(f"Grading {puzzle.name} on {RANKS} ranks, on the CPU.", file=sys.stderr, flush=True)
    importlib.import_module("everyrank.launch.early")  # it imports torch while this process does
    from everyrank.tools.puzzle import grading

    checks = grading.grade(puzzle, script)
    solved = all(check.passed for check in checks)
    lines = []
    for check in checks:
        lines.append(f"{'PASS' if check.passed else 'FAIL'}  {check.name}")
        lines += textwrap.indent(check.detail, " " * 6).splitlines()
    verdict = "Solved." if solved else f"Not yet. For a hint: everyrank puzzle --hint {puzzle.name}"
    fields = {
        "puzzle": puzzle.name,
        "solved": solved,
        "checks": [dataclasses.asdict(check) for check in checks],
    }
    return _Answer("\n".join([*lines, "", verdict]), fields, int(not solved))
