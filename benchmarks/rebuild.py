"""What building the site again costs when nothing has changed."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Result, timed
from everyrank import catalog
from everyrank.runtime.checks import Check


def measure(scratch: Path) -> Iterator[Result]:
    make = ("make", "-C", catalog.ROOT, f"PYTHON={sys.executable}")
    timed(*make, "clean", MAKEFLAGS="")
    (cold, first), (warm, second) = (timed(*make, "html", ONLY="", MAKEFLAGS="") for _ in range(2))
    ran = "main.py ran in"
    check = Check("pages that an unchanged rebuild runs", float(second.count(ran)), "==", 0.0)
    yield Result(check, f"{warm:.0f} s, against {cold:.0f} s to run {first.count(ran)} pages")
