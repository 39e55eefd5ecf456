"""Which column plays which role: a guess from the names, or what ``--columns`` says."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from everyrank.errors import BadInput

#: For each role, such as ``question``, the columns that are joined to fill it.
ColumnsByRole = dict[str, tuple[str, ...]]
#: Columns that hold what a question is about. They go before it.
FACTS = (
    "body",
    "context",
    "passage",
    "story",
    "background",
    "scenario",
    "premise",
    "facts",
    "table",
)


class Missing(BadInput):
    """A row lacks the columns that are needed."""


def parse(text: str, roles: Sequence[str]) -> dict[str, str]:
    """``question=Body+Question,answer=gt``, by role."""
    asked = {}
    for part in re.split(r",(?=[^,=]*=)", text) if text else ():
        role, _, name = (side.strip() for side in part.partition("="))
        if role.lower() not in roles or not name or role.lower() in asked:
            raise BadInput(
                f"--columns takes ROLE=COLUMN, such as {roles[0]}=body, and not {part!r}. Put "
                f"commas between several, and name each role once. They are: {', '.join(roles)}."
            )
        asked[role.lower()] = name
    return asked


def spelling(name: str) -> str:
    """``final_answer`` for ``Final Answer``."""
    return "_".join(name.lower().replace("-", " ").split())


@dataclass(frozen=True)
class Columns:
    """A row's columns, to be looked up in any spelling."""

    names: Sequence[str]
    #: What ``--columns`` says.
    asked: Mapping[str, str]

    def among(self, *candidates: str) -> tuple[str, ...]:
        """Those that are there, in the order of the candidates."""
        found = []
        for candidate in candidates:
            like = [name for name in self.names if spelling(name) == spelling(candidate)]
            found += [candidate] if candidate in like else like[:1]
        return tuple(found)

    def given(self, role: str) -> tuple[str, ...]:
        """The columns that ``--columns`` names for the role, if it does."""
        if (text := self.asked.get(role)) is None:
            return ()
        parts = [text] if self.among(text) else text.split("+")
        if absent := [part for part in parts if not self.among(part)]:
            raise self.missing(f"has no column {absent[0]!r}", f"{role}=NAME")
        return self.among(*parts)

    def missing(self, fault: str, example: str) -> Missing:
        shown = ", ".join(name[:40] for name in self.names if name)[:300] or "none"
        return Missing(f"{fault}. Its columns are: {shown}. Name them with --columns {example}.")


def undecided(role: str, names: Sequence[str]) -> BadInput:
    choices = " or ".join(f"--columns {role}={name}" for name in names)
    return BadInput(f"could have its {role} in {' or in '.join(names)}. Say which: {choices}.")
