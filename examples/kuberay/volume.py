"""Copying your code from the image to the shared volume, where what it writes outlasts its pod."""

import shutil
import tempfile
from pathlib import Path

from everyrank import recipes
from everyrank.runtime.ownership import OwnFiles


def program_folder(out: Path) -> Path:
    """Beside the results, since you may put data in it."""
    return out.with_name(f"{out.name}.{recipes.PROGRAM}")


def copy_program(image: Path, out: Path) -> None:
    """It replaces an earlier job's code there, and no other file."""
    folder = program_folder(out)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".program-", dir=folder) as scratch:
        compiled, staging = shutil.ignore_patterns("__pycache__"), Path(scratch, "files")
        shutil.copytree(image / recipes.PROGRAM, staging, ignore=compiled)
        OwnFiles(folder, "kuberay").move_in(staging, recipes.PROGRAM)


def copy_of(entry: Path, image: Path, out: Path) -> Path:
    return program_folder(out) / entry.relative_to((image / recipes.PROGRAM).resolve())
