"""Running the pages: which ones need it, and making sure that a broken one fails the build.

sphinx-gallery does the running. ``conf.py`` hands it ``argv``, ``figures`` and ``after_page``.
"""

import atexit
import os
import platform
import shutil
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.errors import ExtensionError
from sphinx.util import logging

from _ext import layout
from everyrank import catalog
from everyrank.catalog import Program, hashes

logger = logging.getLogger(__name__)
#: A page that runs for longer has hung in a way that no rank's own timeout can see.
PAGE_SECONDS = int(os.environ.get("EVERYRANK_PAGE_SECONDS", 300))


@dataclass
class _Page:
    program: Program
    started: float
    figures_shown: int = 0


_running: list[_Page] = []


def _label(program: Program) -> str:
    return program.main.relative_to(layout.root_of(program)).as_posix()


def _cache_key(program: Program) -> str:
    return f"{hashes.for_build(program)} {torch.__version__} {platform.python_version()}"


def _key_file(program: Program) -> Path:
    return layout.run_folder(program) / "cache-key"


def choose_pages(app: Sphinx, config: Config) -> None:
    """Refuse a folder that would yield no page, and tell sphinx-gallery which pages to run."""
    programs = catalog.programs(Path(app.srcdir))
    for program in programs:
        for needed in (program.main, program.folder / "README.rst"):
            if not needed.is_file():
                raise ExtensionError(f"{needed.relative_to(app.srcdir)} is missing: no page.")
    names = [program.name for program in programs]
    only = os.environ.get("ONLY", "").replace(",", " ").split()
    if unknown := set(only) - set(names):
        raise ExtensionError(f"ONLY names {sorted(unknown)}. The programs are: {', '.join(names)}.")
    chosen = "|".join(p.name for p in programs if p.name in (only or names) and not p.is_template)
    config.sphinx_gallery_conf["filename_pattern"] = rf"[\\/]({chosen})[\\/]main\.py$"


def forget_stale_pages(app: Sphinx) -> None:
    """sphinx-gallery's cache sees only ``main.py``. Ours sees its siblings and the package too."""
    root = Path(app.srcdir)
    fresh = set()
    for program in catalog.programs(root):
        key = _key_file(program)
        if key.exists() and key.read_text(encoding="utf-8") == _cache_key(program):
            fresh |= {layout.page_folder(program), layout.run_folder(program)}
            logger.info("%s is unchanged", _label(program))
    for parent in (*catalog.GALLERIES.values(), "_build/runs"):
        for folder in (root / parent).glob("*/"):
            if folder.is_dir() and folder not in fresh:
                shutil.rmtree(folder)


def argv(gallery_conf: dict[str, Any], script_vars: dict[str, Any]) -> list[str]:
    program = Program(Path(script_vars["src_file"]).parent)
    shutil.rmtree(layout.run_folder(program), ignore_errors=True)
    _running.append(_Page(program, time.monotonic()))
    signal.signal(signal.SIGALRM, _out_of_time)
    signal.alarm(PAGE_SECONDS)
    return ["--device", "cpu", "--out", str(layout.run_folder(program))]


def _out_of_time(*_: object) -> None:
    raise TimeoutError(f"the page ran for more than {PAGE_SECONDS} seconds")


def figures(block: Any, script_vars: dict[str, Any], gallery_conf: dict[str, Any]) -> str:
    """The figures that the cell which just ran gave to ``run.show``."""
    page = _running[-1]
    new = (layout.own_run(page.program) or {}).get("figures", [])[page.figures_shown :]
    page.figures_shown += len(new)
    folder = layout.run_folder(page.program).relative_to(layout.root_of(page.program)).as_posix()
    return "".join(
        f"\n.. run-figure:: /{folder}/{figure['file']}\n\n   {' '.join(figure['alt'].split())}\n\n"
        for figure in new
    )


def after_page(gallery_conf: dict[str, Any], fname: str | None) -> None:
    """Insist on a passed ``run.json``, then let the cache have the page."""
    signal.alarm(0)
    sys.excepthook = sys.__excepthook__
    program = _running[-1].program
    if (layout.own_run(program) or {}).get("status") != "passed":
        raise ExtensionError(f"{_label(program)} did not end with a passed run.finish().")
    program.forget_siblings()
    _key_file(program).write_text(_cache_key(program), encoding="utf-8")
    logger.info("\n%s ran in %.1f s", _label(program), time.monotonic() - _running.pop().started)


@atexit.register
def _fail_if_a_page_ended_the_build() -> None:
    """``sys.exit(0)`` in a page would otherwise end Sphinx with success, and with no site."""
    if _running:
        message = f"\nerror: the page {_label(_running[-1].program)} did not run to its end.\n"
        os.write(2, message.encode())
        os._exit(1)
