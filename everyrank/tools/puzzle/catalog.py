"""The puzzles. Each is a folder with a faulty ``train.py`` and a ``puzzle.toml``."""

import difflib
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from everyrank.errors import BadInput

FOLDER = Path(__file__).parent / "puzzles"
SCRIPT = "train.py"
RANKS = 4


@dataclass(frozen=True)
class Rules:
    """What a fix must meet, besides the weights of one process and a share of its arithmetic."""

    #: The script's flags for each job, if it is stopped and resumed. The jobs are equally long.
    jobs: Sequence[Sequence[str]] = ((),)
    #: Whether it must print the numbers that one process prints.
    same_output: bool = False
    #: Whether each rank must hold only a part of the weights.
    sharded: bool = False
    #: Parameters that are plain tensors with a part on each rank, so not comparable one to one.
    split_by_hand: Sequence[str] = ()
    #: What a rank may send in a step, in multiples of the model's size.
    max_traffic: float | None = None
    #: How many samples may be between their forward and backward passes on a rank.
    max_samples_in_flight: int | None = None
    #: How many micro-batches must be, on some rank.
    min_micro_batches_in_flight: int | None = None


@dataclass(frozen=True)
class Puzzle:
    """Its prose is Markdown."""

    name: str
    number: int
    title: str
    level: str
    symptom: str
    #: The names of the lessons that teach what it needs.
    lessons: Sequence[str]
    report: str
    goal: str
    hints: Sequence[str]
    explanation: str
    #: The solution, as each ``old`` text of the script with its ``new`` one.
    fix: Sequence[dict[str, str]]
    rules: Rules

    @property
    def script(self) -> Path:
        return FOLDER / self.name / SCRIPT

    def source(self) -> str:
        return self.script.read_text(encoding="utf-8")

    def solution(self) -> str:
        return edited(self.source(), ((edit["old"], edit["new"]) for edit in self.fix))

    def diff(self) -> str:
        lines = self.source().splitlines(), self.solution().splitlines()
        return "\n".join(difflib.unified_diff(*lines, SCRIPT, SCRIPT, n=2, lineterm=""))


def edited(source: str, edits: Iterable[tuple[str, str]]) -> str:
    for old, new in edits:
        if source.count(old) != 1:
            raise ValueError(f"the script has this {source.count(old)} times, not once: {old!r}")
        source = source.replace(old, new)
    return source


def _read(path: Path) -> Puzzle:
    fields = tomllib.loads(path.read_text(encoding="utf-8"))
    rules = Rules(**fields.pop("rules", {}))
    return Puzzle(name=path.parent.name, rules=rules, **fields)


def puzzles() -> list[Puzzle]:
    """From the easiest to the hardest."""
    return sorted(map(_read, FOLDER.glob("*/puzzle.toml")), key=lambda puzzle: puzzle.number)


def find(name: str) -> Puzzle:
    """The puzzle of that name or number. Letter case and dashes do not matter."""
    known = puzzles()
    for puzzle in known:
        if name.lower().replace("-", "_") in (puzzle.name, str(puzzle.number)):
            return puzzle
    names = ", ".join(puzzle.name for puzzle in known)
    raise BadInput(f"there is no puzzle {name!r}. There are: {names}.")
