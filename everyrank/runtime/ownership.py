"""The record of which files in a folder a program wrote, and so may replace or delete."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from everyrank.common.files import replacing
from everyrank.errors import BadInput

RECORD = ".everyrank-files.json"


@dataclass
class OwnFiles:
    """A program's own files in ``folder``, by their paths from there.

    A name is recorded before its file is written, so a kill leaves nothing unrecorded. Each belongs
    to a group, such as the files of one export, which can be replaced together.
    """

    folder: Path
    program: str
    #: Files from a run that kept no record, or whose record was lost. See :meth:`adopt`.
    _adopted: dict[str, str] = field(default_factory=dict)

    def recorded(self) -> dict[str, str]:
        """Each file's group. Another program's files are not ours."""
        record = _read(self.folder / RECORD)
        return self._adopted | (record["files"] if record.get("program") == self.program else {})

    def adopt(self, names: Iterable[str], group: str = "") -> None:
        """Count these as ours if the folder has no record: other evidence shows that they are."""
        if not _read(self.folder / RECORD):
            self._adopted |= {name: group for name in names if (self.folder / name).exists()}

    def reserve(self, names: Iterable[str], group: str = "") -> None:
        """Refuse now if writing one of these would replace a file that is not ours."""
        names = list(names)
        earlier = _read(self.folder / "run.json")
        if earlier.get("program") == self.program and "format" in earlier:
            self.adopt(names, group)
            self.adopt(figure["file"] for figure in earlier.get("figures", ()))
        own = self.recorded()
        for name in names:
            if taken := self._in_the_way(name, own):
                raise BadInput(
                    f"{taken} exists, and {self.program} did not write it. This run would replace "
                    "it: move it away, or change --out."
                )

    def is_free(self, name: str) -> bool:
        return not self._in_the_way(name, self.recorded())

    def _in_the_way(self, name: str, own: dict[str, str]) -> Path | None:
        path = self.folder / name
        if name not in own and os.path.lexists(path):
            is_empty_folder = path.is_dir() and not any(path.iterdir())
            return None if is_empty_folder else path
        parents = (self.folder / parent for parent in PurePosixPath(name).parents[:-1])
        return next((p for p in parents if os.path.lexists(p) and not p.is_dir()), None)

    def claim(self, names: Iterable[str], group: str = "") -> None:
        """:meth:`reserve` the names, and record them. Call it before writing them."""
        self.reserve(names := list(names), group)
        self._write(self.recorded() | dict.fromkeys(names, group))

    def move_in(self, staging: Path, group: str, last: Iterable[str] = ()) -> None:
        """Make the files under ``staging`` the group's files, in place of its earlier ones.

        The names in ``last`` are removed first and moved last, so they mark a group that is whole.
        """
        names = [p.relative_to(staging).as_posix() for p in staging.rglob("*") if not p.is_dir()]
        self.claim(names, group)
        earlier = [name for name, of in self.recorded().items() if of == group]
        marks = [name for name in last if name in earlier]
        for name in marks:
            (self.folder / name).unlink(missing_ok=True)
        self._delete([name for name in earlier if name not in names])
        for name in sorted(names, key=marks.__contains__):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(self.folder / name)
        self.even_out_modes()

    def _delete(self, names: list[str]) -> None:
        """Delete the files, and the folders that this leaves empty."""
        for name in names:
            if not (path := self.folder / name).is_dir():
                path.unlink(missing_ok=True)
            for folder in (PurePosixPath(name), *PurePosixPath(name).parents[:-1]):
                with suppress(OSError):  # it holds other files
                    (self.folder / folder).rmdir()
        self._forget(names)

    def forget_unwritten(self) -> None:
        """Give up names that have no file, so that a file which someone puts there is safe."""
        self._forget([name for name in self.recorded() if not (self.folder / name).exists()])

    def _forget(self, names: list[str]) -> None:
        if gone := set(names):
            self._write({name: of for name, of in self.recorded().items() if name not in gone})

    def even_out_modes(self) -> None:
        """``safetensors`` makes files for their owner alone. Give them the mode of all the rest."""
        usual = (self.folder / RECORD).stat().st_mode & 0o777
        for name in self.recorded():
            for path in (self.folder / name, *(self.folder / name).rglob("*.safetensors")):
                if path.suffix == ".safetensors":
                    with suppress(OSError):  # not written yet, or on a disk that has no modes
                        path.chmod(usual)

    def _write(self, files: dict[str, str]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._adopted = {}
        if (record := {"program": self.program, "files": files}) != _read(self.folder / RECORD):
            with replacing(self.folder / RECORD) as partial:
                partial.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def _read(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if it is missing, cut short or something else."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
