"""Reading one log: its errors, whose they are, and what the launcher said of each rank."""

import functools
import re
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from pathlib import Path

from everyrank.diagnose import files, index
from everyrank.diagnose.index import Entry, Role
from everyrank.diagnose.report import Evidence
from everyrank.diagnose.scanning import Line, Scanner, Trigger
from everyrank.launch import waiting

# torch writes "[rank3]: " before an uncaught exception, and "[rank3]:[E…" before a C++ message.
# Our launcher and Slurm script write "[rank 3] ". The numbers in "[default3]:", in srun's "3: "
# and in NCCL's "[Rank 3]" count within a node, tasks, and within a group: none is the job's rank.
_RANK = re.compile(r"\[rank(\d+)\]:(?: |\[[EWIF])|\[rank (\d+)\] ")
_UNCAUGHT = re.compile(r"\[rank\d+\]: (?!\[rank)")
_LOCAL = re.compile(r"\[[A-Za-z_]+\d+\]:")
_EXCEPTION = re.compile(rf"(?:^|\]:? ?|^\s*\d+: |^\S+: |\dZ |\) |^  )({index.EXCEPTION}(?::.*|$))")
_ANY_NAME = re.compile(r"\[rank\d+\]: ((?:\w+\.)*[A-Za-z_]\w*(?:: .*|$))")
_FRAME = re.compile(r'File "([^"]+)", line (\d+),? in ')
_LIBRARY = re.compile(r"(site|dist)-packages|/lib/python3|\"<frozen")
_SOURCE_CODE = re.compile(r"(?:^|\s)(?:raise|except) [\w.(]")
_ABORT = re.compile(r"what\(\):|terminated with exception")
_HOST = re.compile(r"srun: error: ([\w.-]+): task|Node failure on (\S+)|([\w.-]+):\d+:\d+ \[\d+\] ")
_VERDICT = re.compile(
    r"^(?:error: )?rank (\d+) (raised [\w.]+(?::|$)|was killed by signal|kept the others waiting"
    r"|exited with status \d+ before|returned while another)"
)
_PROGRESS = re.compile(
    r"\[PG (?:ID \d+ PG GUID )?([^\]]+?) Rank \d+\].*?"
    r"([Ll]ast enqueued (?:NCCL )?work: (-?\d+),.*?last completed (?:NCCL )?work: (-?\d+))"
)
#: The check with which our recipes begin each start of a job. A requeued job keeps its log.
_NEW_START = r"doctor: [\d,]+ ranks"
#: What to stop at besides the index's texts, with the words that each needs.
_MARKS = {
    r"Error(?<=\wError)(?::|\s*$)": "",
    r"Exception(?::|\s*$)": "",
    r"StopIteration": "StopIteration",
    r"\]: (?:\w+\.)*[A-Za-z_]\w*(?:: |\s*$)": "File line in rank",
    r"what\(\):": "what",
    r"exitcode +: ": "exitcode pid",
    r"ast enqueued ": "enqueued completed work",
    r"Current thread 0x": "Current thread",
    _NEW_START: "doctor ranks",
    r"rank \d+ (?:raised|was killed by|kept the others)": "rank",
}


@dataclass(frozen=True)
class Event:
    entry: Entry
    where: Evidence
    rank: int | None
    #: Whether it is known to have ended its rank. Programs also log errors that they survive.
    fatal: bool
    #: From the exception's name on, if it is one.
    exception: str = ""
    #: Where its traceback left the program's own code.
    frame: Evidence | None = None
    host: str | None = None
    #: The whole line, of which ``where`` has the start.
    text: str = ""


@dataclass(frozen=True)
class Exit:
    """A rank in torchrun's closing summary."""

    rank: int
    host: str
    code: int
    pid: int
    is_first: bool
    evidence: tuple[Evidence, ...]


@dataclass(frozen=True)
class Progress:
    """How far a rank had come in one process group, when NCCL's watchdog looked."""

    enqueued: int
    completed: int
    where: Evidence


@dataclass
class Log:
    path: Path
    #: The rank whose log it is, if it is one rank's.
    rank: int | None = None
    last_line: int = 0
    #: Whether it has earlier starts of the job, which are left out.
    was_restarted: bool = False
    events: list[Event] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    #: The processes that torchrun itself stopped.
    stopped: set[int] = field(default_factory=set)
    #: What our own launcher concluded.
    verdicts: list[Event] = field(default_factory=list)
    progress: dict[tuple[str, int], Progress] = field(default_factory=dict)
    #: A stack dump of each rank, the innermost call first.
    stacks: dict[int | None, list[Evidence]] = field(default_factory=dict)


def place(frame: Evidence | None) -> tuple[str, ...]:
    """The file and line of a traceback's or a stack dump's frame."""
    found = _FRAME.search(frame.text) if frame else None
    return found.groups() if found else ()


def innermost(stack: list[Evidence]) -> list[Evidence]:
    """A stack dump's innermost frame, and its innermost one outside any library."""
    own = next((frame for frame in stack if not _LIBRARY.search(frame.text)), None)
    return [frame for frame in stack if frame is stack[0] or frame is own]


def _rank(text: str) -> int | None:
    found = _RANK.findall(text)
    return int("".join(found[-1])) if found else None


def _unknown(text: str) -> str:
    return "transport" if re.search(index.TRANSPORT, text) or waiting.in_text(text) else "exception"


@functools.cache
def _triggers() -> list[Trigger]:
    known = [Trigger.of(pattern, text) for text, pattern, _ in index.patterns()]
    return known + [Trigger.of(re.compile(mark, re.M), words) for mark, words in _MARKS.items()]


class _Reader:
    def __init__(self, path: Path) -> None:
        self.log = Log(path)
        # A line that repeats a million times is kept once.
        self.events: dict[tuple[object, ...], Event] = {}
        self.raised: dict[int | None, int] = {}  # the line of each rank's uncaught exception
        self.ranks: set[int] = set()
        self.has_summary = False

    def evidence(self, number: int, text: str) -> Evidence:
        text = text.strip()
        return Evidence(str(self.log.path), number, text if len(text) < 300 else f"{text[:299]}…")

    def read(self, line: Line) -> None:
        text, rank = line.text, _rank(line.text)
        self.ranks.update([] if rank is None else [rank])
        if stopped := re.search(r"Sending process (\d+) closing signal", text):
            self.log.stopped.add(int(stopped[1]))
        if rank is not None and (found := _PROGRESS.search(text)):
            where = self.evidence(line.number, f"{text[: found.end(1)]} … {found[2]}")
            self.log.progress.setdefault(
                (found[1], rank), Progress(int(found[3]), int(found[4]), where)
            )
        if "Current thread 0x" in text:
            frames = enumerate(takewhile(_FRAME.search, line.after()), line.number + 1)
            stack = [self.evidence(*frame) for frame in frames if _rank(frame[1]) == rank]
            self.log.stacks.setdefault(rank, stack)
        self.read_summary(line)
        if not _SOURCE_CODE.search(text[:80]) or _EXCEPTION.search(text):
            self.read_error(line, rank)

    def read_summary(self, line: Line) -> None:
        if not (status := re.search(r"exitcode +: (-?\d+) \(pid: (\d+)\)", line.text)):
            return
        self.has_summary = True
        above = [*islice(line.before(), 5), "", ""]
        rank = re.search(r"rank +: (\d+) \(local_rank", above[0])
        host = re.search(r"host +: (\S+)", above[1])
        if rank and host:
            shown = (
                self.evidence(line.number - 1, above[0]),
                self.evidence(line.number, line.text),
            )
            is_first = any("Root Cause" in text for text in above)
            code, pid = map(int, status.groups())
            self.log.exits.append(Exit(int(rank[1]), host[1], code, pid, is_first, shown))

    def traceback(self, line: Line, rank: int | None) -> tuple[Evidence | None, bool]:
        """An exception's innermost frame outside any library, and whether Python ignored it."""
        frame, began = None, False
        for distance, text in enumerate(islice(line.before(), 200), 1):
            if _rank(text) != rank:
                continue
            if began:
                return frame, "Exception ignored" in text
            if _FRAME.search(text):
                if not frame or (_LIBRARY.search(frame.text) and not _LIBRARY.search(text)):
                    frame = self.evidence(line.number - distance, text)
            elif not frame and (distance > 40 or _EXCEPTION.search(text)):
                break
            began = "Traceback (most recent call last)" in text
        return frame, False

    def read_error(self, line: Line, rank: int | None) -> None:
        text, entries = line.text, index.entries()
        known = index.patterns()
        entry = known[i][2] if (i := min(line.triggers)) < len(known) else None
        where = self.evidence(line.number, text)
        if verdict := _VERDICT.search(text):
            usual = "absent-rank" if "kept the others" in verdict[2] else _unknown(text)
            raised = text.partition(" raised ")[2]
            event = Event(entry or entries[usual], where, int(verdict[1]), True, raised)
            self.log.verdicts.append(event)
            return
        uncaught = bool(_UNCAUGHT.search(text))
        exception, frame = _EXCEPTION.search(text), None
        if exception or (uncaught and rank not in self.raised and _ANY_NAME.search(text)):
            frame, ignored = self.traceback(line, rank)
            if ignored:
                return
            exception = exception or (_ANY_NAME.search(text) if frame else None)
        if exception and uncaught:
            self.raised[rank] = line.number
        if not entry and (exception or "what():" in text):
            entry = entries[_unknown(text)]
        if not entry or entry.role is Role.WARNING:
            return
        # An exception's message may go on for several lines.
        fatal = (uncaught and rank in self.raised) or bool(_ABORT.search(text))
        message = exception[1] if exception else ""
        host = "".join(found.groups("")) if (found := _HOST.search(text)) else None
        event = Event(entry, where, rank, fatal, message[:1000], frame, host, text[:2000])
        local = _LOCAL.search(text) if rank is None else None
        key = (rank, local and local[0], entry.id, fatal)
        # Of the errors that a rank may have survived, the last is the likeliest to have ended it.
        if key not in self.events or (not fatal and entry.role <= Role.JOB):
            self.events[key] = event

    def finish(self) -> Log:
        log = self.log
        log.events = sorted(self.events.values(), key=lambda event: event.where.line or 0)
        # torchrun names a rank's folder by its local rank, so only the lines can say whose it is.
        is_torchruns = log.path.parent.parent.name.startswith("attempt_")
        named = files.rank_in_name(log.path)
        owners = self.ranks | ({named} if named is not None else set())
        if len(owners) == 1 and (is_torchruns or named is not None) and not self.has_summary:
            (log.rank,) = owners
            log.events = [replace(event, rank=log.rank) for event in log.events]
            log.stacks = dict(zip(owners, log.stacks.values(), strict=False))
        return log


def read(path: Path) -> Log:
    reader, scanner = _Reader(path), Scanner(path, _triggers())
    for line in scanner:
        if re.search(_NEW_START, line.text) and reader.events:
            reader = _Reader(path)
            reader.log.was_restarted = True
        reader.read(line)
    reader.log.last_line = scanner.last_line
    return reader.finish()
