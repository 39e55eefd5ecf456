"""Small values between the few ranks that are simulated, through files."""

import os
import pickle
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from everyrank.common.files import replacing
from everyrank.simulator.hollow.recording import Ending

#: The most ranks that one pipeline may bring into a simulation.
MAX_RANKS = 16


class Peers:
    def __init__(
        self,
        folder: Path,
        rank: int,
        ranks: Sequence[int],
        may_ask: bool,
        leave: Callable[[Ending, Sequence[int]], NoReturn],
        while_waiting: Callable[[], None],
    ) -> None:
        """With ``may_ask``, the job can be started again with the ranks that this one needs."""
        self.rank, self.ranks = rank, ranks
        self._folder, self._may_ask = folder, may_ask
        self._leave, self._while_waiting = leave, while_waiting

    def ask_for(self, ranks: Sequence[int]) -> None:
        """End this rank, if some of those are not simulated and a new start could have them."""
        if self._may_ask and len(ranks) <= MAX_RANKS and not set(ranks) <= set(self.ranks):
            self._leave("needs ranks", ranks)

    def announce(self, ending: Ending) -> None:
        self._write(f"ended.{self.rank}", ending)

    def send(self, key: str, signature: str, payload: Any) -> None:
        self._write(f"{key}.{self.rank}", (signature, payload))

    def receive(self, key: str, signature: str, sender: int) -> Any:
        """What that rank sent, or None if it has taken its steps and was stopped before this call.

        If it made another call, or will make none, this rank ends: the job would hang.
        """
        name = f"{key}.{sender}"
        if not self._exists(name):
            self._write(f"waiting.{self.rank}", (name, sender))
        while not self._exists(name):
            if (ending := self._read(f"ended.{sender}")) and not self._exists(name):
                return None if ending == "stopped" else self._leave("waiting", ())
            if (waits := self._all_waiting()) and waits == self._all_waiting():
                self._leave("waiting", ())
            self._while_waiting()
            time.sleep(0.005)
        theirs, payload = self._read(name)
        return payload if theirs == signature else self._leave("waiting", ())

    def _all_waiting(self) -> list[str] | None:
        """What each rank waits for, if none of them can go on."""
        names = []
        for rank in self.ranks:
            if not self._exists(f"ended.{rank}"):
                name, sender = self._read(f"waiting.{rank}") or (None, None)
                if not name or self._exists(name) or self._exists(f"ended.{sender}"):
                    return None
                names.append(name)
        return names

    def _exists(self, name: str) -> bool:
        return os.path.exists(self._folder / name)

    def _read(self, name: str) -> Any:
        return pickle.loads((self._folder / name).read_bytes()) if self._exists(name) else None

    def _write(self, name: str, value: Any) -> None:
        with replacing(self._folder / name) as partial:
            partial.write_bytes(pickle.dumps(value))
