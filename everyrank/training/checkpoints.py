"""Checkpoints that survive a kill, a full disk and a flipped byte.

A folder gets its ``step-N`` name only when it is whole, and loses it before it is deleted. It holds
safetensors and JSON, so loading one runs no code. guides/trainers.md has the format.

With ``--synced-out``, a service copies each node's files to one store, late and in any order, and
copies them all back before the next start. No file has two writers. A rename means nothing to such
a store, so a folder is written under its final name, and only the hashes say whether it is whole.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from everyrank.common.files import sha256_of
from everyrank.errors import BadInput, Stopped
from everyrank.runtime.ownership import OwnFiles
from everyrank.training.folder import is_writer
from everyrank.training.history import LOG
from everyrank.training.transfers import local_shard

FORMAT = 1
SUMS, STATE, EXPORT = "SHA256SUMS", "state.json", "model.safetensors"
INDEX = f"{EXPORT}.index.json"
#: The folder in ``checkpoints`` where a checkpoint or an export is put together.
SCRATCH = ".everyrank-partial"
_FILE_BYTES, _MAX_FILES = 2**27, 16
#: Where the name begins in a line of ``SHA256SUMS``: after the hash and two spaces.
_NAME_AT = 66


def sum_line(path: Path) -> str:
    return f"{sha256_of(path)}  {path.name}\n"


def saved_steps(root: Path) -> list[int]:
    names = (re.fullmatch(r"step-([1-9]\d*)", path.name) for path in root.glob("step-*"))
    return sorted(int(name[1]) for name in names if name)


def read_state(folder: Path) -> dict[str, Any]:
    """A checkpoint's ``state.json``. It is empty if the file is missing or something else."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        state = json.loads((folder / STATE).read_bytes())
        if "format" in state and "program" in state["identity"]:
            return state
    return {}


def checkpoint_files(folder: Path) -> list[Path]:
    """Those that ``SHA256SUMS`` lists, and not what a file browser or a person may have added."""
    return sorted([*folder.glob("shard-*.safetensors"), *folder.glob(LOG), folder / STATE])


def delete_from_store(folder: Path) -> None:
    """A synced checkpoint has no list of its files on most nodes. Other files in it stay."""
    for path in (*checkpoint_files(folder), folder / SUMS):
        path.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@dataclass
class Checkpoints:
    """A run's checkpoints. ``step`` is that of the newest whole one, or 0."""

    root: Path
    #: The record of the files in ``--out``.
    files: OwnFiles
    #: What each ``state.json`` says of the run: its ``identity``, ``settings`` and ``notes``.
    about: dict[str, Any]
    keep: int
    step: int
    synced: bool = False
    #: The run's own checkpoints by their steps, each with its held-out loss if that is known.
    kept: dict[int, float | None] = field(default_factory=dict)

    @property
    def best(self) -> int | None:
        """The step with the lowest held-out loss. ``--keep`` never deletes its checkpoint."""
        scored = [(loss, step) for step, loss in self.kept.items() if loss is not None]
        return min(scored)[1] if scored else None

    def would_be_best(self, val_loss: float) -> bool:
        return all(val_loss < loss for loss in self.kept.values() if loss is not None)

    def stop(self, reason: str, status: int = 1) -> Stopped:
        """The error that ends the run, and says what is safe."""
        safe = f"The checkpoint of step {self.step} is whole: the same --out resumes from it."
        return Stopped(f"{reason} {safe if self.step else 'There is no checkpoint yet.'}", status)

    def load(self, tensors: Mapping[str, Tensor], step: int | None = None) -> dict[str, Any]:
        """From the newest checkpoint, or that of ``step``. Returns the scaler's state."""
        folder = self.root / f"step-{step or self.step}"
        load_tensors(folder, tensors)
        return read_state(folder)["scaler"]

    def save(
        self,
        step: int,
        tensors: Mapping[str, Tensor],
        scaler: dict[str, Any],
        val_loss: float | None = None,
    ) -> None:
        """Every rank calls it, and every rank raises if any of them fails.

        Of a tensor that several ranks pass, one copy is saved, and the ranks split that work.
        """
        import torch.distributed.checkpoint as dcp

        # A new name each time: over NFS, other nodes remember for a while what a name led to.
        partial, rank = self.root / SCRATCH / f"step-{step}", dist.get_rank()
        if self.synced:
            partial = self.root / f"step-{step}"
        writer, log = is_writer(self.synced), self.root.parent / LOG
        state = {"format": FORMAT, "step": step, "scaler": scaler, "val_loss": val_loss}
        state |= self.about

        def begin() -> None:
            self._empty_scratch()
            partial.mkdir(parents=True, exist_ok=self.synced)
            if rank == 0:
                (partial / STATE).write_text(json.dumps(state, indent=2), encoding="utf-8")
                # Keep a copy of the log, which can be lost or, in a synced store, lag behind. Skip
                # one that is larger than the tensors: checkpoints would get ever slower.
                max_bytes = max(2**20, sum(tensor.nbytes for tensor in tensors.values()))
                if self.synced or log.stat().st_size <= max_bytes:
                    shutil.copyfile(log, partial / LOG)

        def own_files() -> list[Path]:
            first = [*partial.glob(LOG), partial / STATE] if rank == 0 else []
            return [*partial.glob(f"shard-{rank + 1:05}-*"), *first]

        def commit() -> None:
            lines = sorted(
                (line for part in sums for line in part), key=lambda line: line[_NAME_AT:]
            )
            (partial / SUMS).write_text("".join(lines), encoding="utf-8")
            for path in (*partial.glob(LOG), partial / STATE, partial / SUMS, partial):
                _fsync(path)
            if not self.synced:
                partial.rename(self.root / f"step-{step}")
                _fsync(self.root)

        def abandon() -> None:
            if self.synced:
                delete_from_store(partial)
            self._empty_scratch()

        try:
            _on_all_ranks(lambda: begin() if writer else None)
            files = dcp.HuggingFaceStorageWriter(
                str(partial), fqn_to_index_mapping=_file_numbers(tensors), save_distributed=True
            )
            dcp.save({name: t.contiguous() for name, t in tensors.items()}, storage_writer=files)
            # Each rank hashes its own files, which other nodes may not see yet.
            sums = _on_all_ranks(lambda: [sum_line(path) for path in own_files()])
            _on_all_ranks(lambda: commit() if rank == 0 else None)
        except (OSError, dcp.CheckpointException) as error:
            cause = error if isinstance(error, OSError) else next(iter(error.failures.values()))[0]
            _on_all_ranks(lambda: abandon() if writer else None)
            raise self.stop(f"could not save step {step}: {cause}.") from None
        self.step, self.kept[step] = step, val_loss
        for old in sorted(self.kept)[: -self.keep]:
            if old != self.best:
                del self.kept[old]
                if writer:
                    with suppress(OSError):  # someone has moved it
                        self._delete(self.root / f"step-{old}")

    def _delete(self, folder: Path) -> None:
        if self.synced:
            delete_from_store(folder)
            return
        listed = {
            line[_NAME_AT:] for line in (folder / SUMS).read_text("utf-8", "replace").splitlines()
        }
        if added := sorted({path.name for path in folder.iterdir()} - listed - {SUMS}):
            print(f"{folder} is not deleted, since someone has put {added[0]} in it", flush=True)
        else:
            shutil.rmtree(folder.rename(self.root / SCRATCH / f"old-{folder.name}"))

    def _empty_scratch(self) -> None:
        for left in (self.root / SCRATCH).glob("*"):
            shutil.rmtree(left, ignore_errors=True)

    def export(self, model: nn.Module, save_config: Callable[[Path], None] | None = None) -> None:
        """Write the weights, unsharded, as ``model.safetensors``. Every rank calls it.

        ``save_config(folder)`` writes the files that it takes to load them. Those reach ``--out``
        first, and each file whole, so wherever the weights are, the export is complete.
        """
        weights = {}
        for name, tensor in model.state_dict().items():
            whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
            if dist.get_rank() == 0:  # a copy, since safetensors refuses tied weights
                weights[name] = whole.to("cpu", copy=True).contiguous()
        if dist.get_rank() != 0:
            return
        with self.exporting() as staging:
            if save_config:
                save_config(staging)
            save_file(weights, staging / EXPORT, metadata={"format": "pt"})

    def exporting(self) -> AbstractContextManager[Path]:
        """:func:`staged_export`, whose error says which checkpoint is safe."""
        return staged_export(self.files, self.root / SCRATCH, self.stop)


@contextmanager
def staged_export(
    files: OwnFiles, scratch: Path, stop: Callable[[str], Stopped] = Stopped
) -> Iterator[Path]:
    """A folder for one rank to write an export in. Its files then move to ``--out``.

    ``model.safetensors``, or the index of its shards, moves last. An earlier export's goes first,
    so that no index ever names a mix of old and new shards.
    """
    staging = scratch / "export"
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        yield staging
        for path in staging.rglob("*"):
            _fsync(path)
        files.move_in(staging, "export", last=(EXPORT, INDEX))
    except BadInput as error:  # the file has appeared since the start
        raise stop(str(error)) from None
    except (OSError, SafetensorError) as error:
        raise stop(f"could not write {EXPORT}: {error}.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def load_tensors(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Fill ``tensors`` in place from a checkpoint, however they are sharded now."""
    import torch.distributed.checkpoint as dcp

    dcp.load(dict(tensors), storage_reader=dcp.HuggingFaceStorageReader(str(folder)))


def _file_numbers(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Which of a rank's files each tensor goes to. Rank 0's answer counts for all ranks.

    A file is copied twice in memory as it is written, so a large state goes into several.
    """
    sizes = [local_shard(tensor).nbytes for tensor in tensors.values()]
    file_bytes = max(_FILE_BYTES, sum(sizes) // _MAX_FILES + 1)
    starts = accumulate(sizes, initial=0)
    return {name: 1 + start // file_bytes for name, start in zip(tensors, starts, strict=False)}


def _on_all_ranks(action: Callable[[], Any]) -> list[Any]:
    """Each rank's result of ``action``. One rank's ``OSError`` is raised on all."""
    try:
        mine = action()
    except OSError as error:
        mine = error
    results: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(results, mine)
    for result in results:
        if isinstance(result, OSError):
            raise result
    return results
