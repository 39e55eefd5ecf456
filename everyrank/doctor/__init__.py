"""``everyrank doctor``: check the machines and the network of a job before it trains.

The calling process only supervises. A probe, in a process of its own, does the work of each rank,
so that a call that never returns can be ended, and the caller's state is left alone.
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from everyrank import flags
from everyrank.doctor import jobs
from everyrank.doctor.supervisor import Probe
from everyrank.errors import BadInput

__all__ = ["main"]


def main(argv: list[str]) -> int:
    """Run the checks and print the report. In a job, call it on every rank.

    Returns 0 if no check failed, 1 if one did, and 2 for bad flags or variables.
    """
    try:
        args = _parse(argv)
        job = jobs.from_environment(os.environ, args)
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        return error.status
    return _examine(job, args.json)


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = flags.Parser(
        prog="everyrank doctor",
        description="Check a job's machines and network. Run it alone, or under torchrun or srun.",
    )
    add = parser.add_argument
    add("--shared", type=flags.path, metavar="DIR", help="a folder that all nodes must share")
    add(
        "--timeout",
        type=flags.number(float, 1, 3600),
        default=60.0,
        metavar="S",
        help="seconds that each stage may take (default: %(default)g)",
    )
    flags.add_device(parser, "auto uses GPUs if there are any; cuda fails without them")
    add(
        "--nproc",
        type=flags.number(int, 1, 64),
        metavar="N",
        help="ranks to start when it runs alone (default: one for each GPU, or 2 without GPUs)",
    )
    add(
        "--min-bandwidth",
        type=flags.number(float, 0, 100_000),
        default=0.0,
        metavar="GBIT",
        help="fail if an all-reduce is slower than this many Gbit/s",
    )
    add("--json", action="store_true", help="print the report as one line of JSON")
    return parser.parse_args(argv)


def _examine(job: jobs.RankInfo, as_json: bool) -> int:
    began = time.monotonic()
    with ExitStack() as cleanup:
        ranks = [job]
        if job.launcher == "alone":
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="everyrank-doctor-"))
            job = replace(job, store_file=str(Path(folder, "store")))
            ranks = [replace(job, rank=i, local_rank=i) for i in range(job.world_size)]
        pool = cleanup.enter_context(ThreadPoolExecutor(len(ranks)))
        probes = [cleanup.enter_context(Probe(rank)) for rank in ranks]
        report, *others = pool.map(Probe.report, probes)
        for other in others:
            report.findings += [f for f in other.findings if f not in report.findings]
        report.seconds = round(time.monotonic() - began, 1)
        if job.rank == 0 or not report.agreed:
            print(report.as_json() if as_json else report.as_text(), flush=True)
        elif job.local_rank <= 0 and not report.passed:
            message = f"doctor: {report.verdict()} Rank 0 prints the report."
            print(message, file=sys.stderr, flush=True)
        # Only now may any rank exit: a launcher ends all of them when the first one fails.
        list(pool.map(Probe.dismiss, probes))
    return int(not report.passed)
