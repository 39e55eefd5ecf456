"""Trying a job's trainer on this machine, cut down, before it waits in a queue."""

import importlib.util
import json
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from everyrank import training
from everyrank.recipes.workload import Workload, files_under
from everyrank.runtime.checks import max_difference
from everyrank.runtime.run import Run

_FOLDER, _FROM_FILE, _DIRECT = "rehearsals", "from-file", "direct"


def reserve_rehearsals(run: Run) -> None:
    """Refuse now if their folders hold files, and no rehearsal has been recorded there."""
    for folder in (f"{_FOLDER}/{_FROM_FILE}", f"{_FOLDER}/{_DIRECT}"):
        if folder not in run.files.recorded().values():
            names = [f"{folder}/{name}" for name in files_under(run.out / folder)]
            run.files.reserve([f"{folder}/run.json", *names], group=folder)


def _rehearse(
    run: Run, trainer: Workload, arguments: Sequence[str], name: str
) -> dict[str, Tensor]:
    """The weights after a few steps of the trainer's own ``main``, in ``--out``/rehearsals/name.

    Its ``smoke_run`` cuts the model down and picks a sample of data. The other flags apply as they
    are. The trainer also compares itself with one process, and raises if it differs.
    """
    folder = f"{_FOLDER}/{name}"
    run.out.mkdir(parents=True, exist_ok=True)
    # In a new folder, or the trainer would resume an earlier rehearsal.
    with tempfile.TemporaryDirectory(prefix=".rehearsal-", dir=run.out) as scratch:
        staging = Path(scratch, "results")
        try:
            _train(run, trainer, arguments, staging / folder, cache=Path(scratch, "cache"))
        finally:  # the output of a failed one says why it failed
            run.files.move_in(staging, group=folder)
    out = run.out / folder
    run_json = json.loads((out / "run.json").read_bytes())
    run.adopt(run_json)
    print(
        f"{name}: {run_json['program']}, cut down, took {len(_losses(run, name))} steps on "
        f"{run_json['world_size']} ranks and passed its {len(run_json['checks'])} checks"
    )
    return load_file(out / "model.safetensors")


def _losses(run: Run, name: str) -> list[float]:
    return [row["loss"] for row in training.read_metrics(run.out / _FOLDER / name)]


def _train(run: Run, trainer: Workload, arguments: Sequence[str], out: Path, cache: Path) -> None:
    out.mkdir(parents=True)
    with trainer.imported("main") as program:
        config = replace(
            program.settings.parse(["--seed", str(run.seed), *arguments]),
            steps=8,
            warmup=2,
            eval_every=0,
            checkpoint_every=8,
            compile=False,
            prove=True,
            tracker=None,
            tensorboard=False,
            synced_out=False,
            val_data=None,
            columns="",
            dry_run=False,
            out=out,
            cache=cache,
            nproc=2,
            device=run.device_type,
            share_gpus=run.flags.share_gpus,
            timeout=run.timeout.total_seconds(),
        )
        can_shard = run.device_type == "cpu" or run.backend == "nccl"
        with (out / "output.txt").open("w", encoding="utf-8") as log, redirect_stdout(log):
            program.main(program.settings.smoke_run(config, can_shard))


def compare_rehearsals(
    run: Run, named: tuple[Workload, Sequence[str]], written: tuple[Workload, Sequence[str]]
) -> bool:
    """Check that the job's files lead to the code that was named, and rehearse both.

    Each pair is some code and its flags: as you named them, and as the written files have them.
    Returns whether they were rehearsed, and says why if not.
    """
    same_code = named[0].is_copied_to(written[0].entry)
    run.check("the job runs the code that was named", same_code, equals=True)
    run.metrics["rehearsed"] = named[0].is_trainer
    if not named[0].is_trainer:
        print(
            f"{named[0].name} was NOT rehearsed with true numbers: it has no smoke run. The checks "
            "here cover the job's files only. Try it under torchrun first."
        )
        return False
    from_file = _rehearse(run, *written, _FROM_FILE)
    direct = _rehearse(run, *named, _DIRECT)
    limit = 0.0 if run.device_type == "cpu" else 1e-3  # GPUs add in no fixed order
    run.check("weights match a direct run", max_difference(from_file, direct), at_most=limit)
    if not written[0].is_installed:
        _remove_compiled(written[0].entry.parent, named[0])
    return True


def _remove_compiled(program: Path, workload: Workload) -> None:
    """Importing the job's copy has left these, which would go to the cluster with it."""
    for name in workload.project.files:
        if name.endswith(".py"):
            compiled = Path(importlib.util.cache_from_source(program / name))
            compiled.unlink(missing_ok=True)
            with suppress(OSError):  # it holds others
                compiled.parent.rmdir()


def show_losses(run: Run, label: str) -> None:
    """Both rehearsals' loss curves. ``label`` names the file, as in "from job.sbatch"."""
    from everyrank import plots

    figure, axes = plots.subplots()
    direct, from_file = _losses(run, _DIRECT), _losses(run, _FROM_FILE)
    steps = range(1, len(direct) + 1)
    axes.plot(steps, direct, color=plots.SERIES_COLORS[0], label="run directly")
    axes.plot(steps, from_file, "o", color=plots.SERIES_COLORS[2], label=label)
    axes.set(xlabel="step", ylabel="training loss (nats)")
    axes.legend()
    run.show(figure, "rehearsal", f"The losses {label} lie on the curve of a direct run.")
