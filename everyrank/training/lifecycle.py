"""A trainer's run from its start to its end: the device, the lock, signals and the terminal."""

import argparse
import importlib.util
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, Protocol

from everyrank.errors import BadInput, Stopped
from everyrank.launch import output, server
from everyrank.runtime import excepthook, startup
from everyrank.runtime.run import Run
from everyrank.training import folder
from everyrank.training.cache import default_cache
from everyrank.training.config import AnyConfig, Config
from everyrank.training.precision import choose_precision

WORLD_SIZES = range(1, 2**16 + 1)
#: They say where and how a run happens, and leave its result alone.
_LAUNCH_FIELDS = ("out", "nproc", "device", "share_gpus", "seed", "timeout")


class Settings(Protocol[AnyConfig]):
    """What a trainer's ``settings.py`` has. The cluster recipes read it too."""

    @property
    def PRESETS(self) -> Mapping[str, AnyConfig]:
        """The first is the default."""

    def parse(self, argv: Sequence[str]) -> AnyConfig:
        """The config that these flags ask for."""

    def validate(self, config: AnyConfig, world_size: int) -> AnyConfig:
        """Raise ``BadInput`` if it cannot run on that many ranks. Else, fill in what is open."""

    def smoke_run(self, config: AnyConfig, can_shard: bool) -> AnyConfig:
        """``config``, with a model and data for a few seconds on 2 ranks of any machine."""

    def gpu_bytes(self, config: AnyConfig, world_size: int) -> float | None:
        """An estimate of the peak on each GPU, if there is one."""


@contextmanager
def start_run(
    program: str, settings: Settings[AnyConfig], config: AnyConfig | None = None
) -> Iterator[tuple[Run, AnyConfig]]:
    """:func:`everyrank.start` for a trainer. With no ``config``, it reads the command line.

    It yields the run, and the config with nothing left open. Inside, ``--out`` is locked, a closed
    terminal does no harm, and an error or a signal goes into ``run.json``. A dry run leaves
    ``--out`` alone.
    """
    excepthook.install()
    asked = config or settings.parse(startup.command_line())
    if (asked.val_data or asked.columns) and not asked.data:
        raise BadInput("--val-data and --columns need --data.")
    default = next(iter(settings.PRESETS.values()))
    launch = {name: getattr(asked, name) for name in _LAUNCH_FIELDS}
    run = startup.new_run(
        program,
        argparse.Namespace(**vars(asked)),
        nproc=asked.default_ranks(),
        world_sizes=WORLD_SIZES,
        default_steps=settings.PRESETS.get(asked.preset, asked).steps,
        default_training=asked == replace(default, **launch),
        gpu_per_rank=asked.needs_nccl(),
        fills_gpus=asked.can_use,
        path_flags=asked.PATHS,
    )
    precision = choose_precision(asked.precision, run.device)
    config = replace(asked, out=run.out, precision=precision)
    config = settings.validate(config, run.world_size)
    if config.dry_run:
        with tempfile.TemporaryDirectory() as scratch:
            yield run, replace(config, cache=asked.cache or Path(scratch))
        return
    config = replace(config, cache=asked.cache or default_cache())
    with run.held:
        try:
            _guard_the_run(run, config)
            yield run, config
        except BaseException as error:
            run.record_failure(error)
            raise


def _guard_the_run(run: Run, config: Config) -> None:
    """Lock ``--out``, catch signals and survive a closed terminal, until ``run.held`` closes."""
    for name in config.trackers:
        if not importlib.util.find_spec(name):
            raise BadInput(f"--tracker {name} needs a package: pip install {name}")
    with suppress(OSError):  # not a terminal, or one that this user cannot open by its name
        if sys.stderr is sys.__stderr__ and os.access(os.ttyname(2), os.W_OK):
            run.terminal = os.ttyname(2)
    run.graceful_shutdown = True
    run.held.enter_context(redirect_stdout(output.Tolerant(sys.stdout)))
    run.held.enter_context(redirect_stderr(output.Tolerant(sys.stderr)))
    run.held.enter_context(server.on_stop_signals(_stop))
    folder.claim(run, config)
    if run.flags.out is None:
        print(f"To resume this run, add: --out {shlex.quote(str(run.out))}")


def _stop(number: int, _: object) -> NoReturn:
    """Outside the steps there is nothing to save. The steps have a handler of their own."""
    raise Stopped.by_signal(number)
