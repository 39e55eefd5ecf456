"""Whether a folder is one and the same on every node."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from everyrank.common.files import replacing
from everyrank.doctor.rendezvous import polling


class StorageProbe:
    """Each node writes a small file, as a checkpoint would, and looks for those of the others."""

    def __init__(self, folder: str, rendezvous: str) -> None:
        self.folder, self.token = Path(folder), rendezvous.rpartition("/")[2]

    def path(self, rank: int) -> Path:
        return self.folder / f".everyrank-doctor-{self.token}-{rank}"

    def write(self, rank: int) -> int:
        """Returns the free bytes."""
        try:
            with replacing(self.path(rank)) as partial, partial.open("w", encoding="utf-8") as file:
                file.write(self.token)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OSError(f"cannot write in {self.folder}: {error.strerror}") from None
        return shutil.disk_usage(self.folder).free

    def missing(self, ranks: list[int], timeout: float) -> list[int]:
        for _ in polling(timeout):
            with suppress(OSError), os.scandir(self.folder):
                pass  # opening the folder makes NFS refresh what it has cached of it
            if not (ranks := [rank for rank in ranks if not self._visible(rank)]):
                break
        return ranks

    def remove(self, rank: int) -> None:
        with suppress(OSError):
            self.path(rank).unlink()

    def _visible(self, rank: int) -> bool:
        try:
            return self.path(rank).read_bytes() == self.token.encode()
        except OSError:
            return False
