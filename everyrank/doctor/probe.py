"""The life of a probe: the process that does one rank's checks for its supervisor."""

import faulthandler
import json
import os
import signal
import threading
from dataclasses import asdict
from typing import Any

from everyrank.doctor.jobs import RankInfo
from everyrank.doctor.supervisor import GRACE, MARK, STARTUP
from everyrank.launch.server import NO_GPUS


def main(job_json: str) -> None:
    job = RankInfo(**json.loads(job_json))
    events = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # NCCL logs to standard output
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor ends this process
    dismissed = threading.Event()

    def watch_supervisor() -> None:
        while os.read(0, 1):
            dismissed.set()
        os._exit(1)  # the supervisor is gone

    def emit(**event: Any) -> None:
        if "stage" in event:  # for a probe that is both orphaned and stuck with the GIL
            faulthandler.dump_traceback_later(event["stage"][1] + 2 * GRACE, exit=True)
        print(MARK + json.dumps(event, default=asdict), file=events, flush=True)

    threading.Thread(target=watch_supervisor, daemon=True).start()
    emit(stage=("start", job.timeout + STARTUP))
    if job.device == "cpu":
        os.environ.update(NO_GPUS)
    from everyrank.doctor import rendezvous, stages  # they import torch

    ranks = rendezvous.Rendezvous(job, emit)
    try:
        stages.examine(ranks)
    except rendezvous.Ended as end:
        emit(findings=end.findings, agreed=end.agreed)
    else:
        emit(agreed=True)
    dismissed.wait()
    ranks.leave()
    os._exit(0)  # an orderly exit would wait for any thread that is stuck
