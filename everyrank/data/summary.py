"""What a trainer understood of its data, in the few lines that it prints before it trains."""

import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from everyrank.common.wording import listed
from everyrank.errors import printable

#: How many examples ``--dry-run`` shows.
EXAMPLES = 5
_HEADINGS = ("training", "held out", "classes", "columns", "unused", "skipped")


@dataclass
class Summary:
    #: By their headings, such as ``held out``.
    facts: dict[str, list[str]] = field(default_factory=dict)
    #: As the model will see them.
    examples: list[str] = field(default_factory=list)

    def add(self, heading: str, *facts: str) -> None:
        self.facts.setdefault(heading, []).extend(filter(None, facts))

    def show(self, in_full: bool = False) -> None:
        for heading in dict.fromkeys([*_HEADINGS, *self.facts]):
            for fact in self.facts.get(heading, ()):
                print(shown(f"{heading:<11}{fact}"))
        for example in self.examples[: EXAMPLES if in_full else 1]:
            print(shown(f"{'example':<11}{shortened(example, 2000 if in_full else 240)}"))


def shown(text: str) -> str:
    """Data as one line that any terminal can print, and none will obey."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2 - 2]} … {text[1 - most // 2 :]}"


def file_names(paths: Collection[Path], roots: Iterable[Path | None], most: int = 3) -> str:
    """Each from the first of ``roots`` that it lies under."""
    folders = [root for root in roots if root]

    def name(path: Path) -> str:
        under = (f for f in folders if path != f and path.is_relative_to(f))
        return str(path.relative_to(next(under, path.parent)))

    first = [name(path) for path in islice(paths, most + 1)]
    return listed(first + [""] * (len(paths) - len(first)), most)
