"""The reader's folder: writing a puzzle into it, and telling later which puzzle it holds."""

import textwrap
from pathlib import Path

from everyrank.errors import BadInput
from everyrank.tools import arguments
from everyrank.tools.puzzle import catalog
from everyrank.tools.puzzle.catalog import RANKS, SCRIPT, Puzzle

#: It holds the puzzle's name, and nothing else.
MARKER = "puzzle.txt"

_README = """\
# {puzzle.title}

{report}

**Goal.** {puzzle.goal}
Change `{script}` as you like, but keep its model, data, seed, batch size and hyperparameters.
In this folder:

```bash
torchrun --standalone --nproc-per-node 1 {script}  # run it on one rank
torchrun --standalone --nproc-per-node {ranks} {script}  # and on {ranks}
everyrank puzzle --check .  # grade your fix
everyrank puzzle --hint {puzzle.name}  # a hint
everyrank puzzle --solution {puzzle.name}  # the answer
```
"""


def quoted(report: str) -> str:
    return textwrap.indent(report.strip(), "> ", lambda _: True)


def write(puzzle: Puzzle, folder: Path) -> list[Path]:
    readme = _README.format(puzzle=puzzle, report=quoted(puzzle.report), script=SCRIPT, ranks=RANKS)
    files = {
        folder / SCRIPT: puzzle.source().encode(),
        folder / "README.md": readme.encode(),
        folder / MARKER: f"{puzzle.name}\n".encode(),
    }
    arguments.write_new_files(folder, files)
    return list(files)


def read(folder: Path) -> tuple[Puzzle, Path]:
    """The puzzle that was written there, and the reader's script."""
    try:
        name = (folder / MARKER).read_text("utf-8", "replace").strip()
    except OSError as error:
        raise BadInput(
            f"cannot read {folder / MARKER}: {error.strerror}. Give a folder that "
            "`everyrank puzzle NAME DIR` wrote."
        ) from None
    if not (folder / SCRIPT).is_file():
        raise BadInput(f"there is no file {folder / SCRIPT}. Keep your fix under that name.")
    return catalog.find(name), (folder / SCRIPT).absolute()
