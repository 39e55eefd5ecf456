"""From a run's recordings to what would happen on the cluster."""

import re
from dataclasses import dataclass, field
from typing import Literal

from everyrank.errors import BadInput
from everyrank.gpus.speed import Speed, constants_of
from everyrank.plan import Cluster
from everyrank.simulator.hollow.recording import Recording
from everyrank.tools.simulate import hangs, steps, timeline
from everyrank.tools.simulate.ranks import Run
from everyrank.tools.simulate.steps import Step
from everyrank.tools.simulate.timeline import Timeline

_LINES_SHOWN = 10


@dataclass(frozen=True)
class Outcome:
    verdict: Literal["fits", "out of memory", "hangs", "fails"]
    #: The rank that failed, or else the one with the most memory.
    recording: Recording
    #: The traceback, or the ranks' calls.
    evidence: list[str] = field(default_factory=list)
    timelines: list[Timeline] = field(default_factory=list)
    step: Step | None = None


def speed_of(cluster: Cluster) -> Speed:
    return Speed(cluster.gpu, cluster.gpus_per_node, cluster.network, constants_of(cluster.gpu))


def judge(run: Run, cluster: Cluster) -> Outcome:
    """Raises :class:`BadInput` where the simulation has shown nothing about the real job."""
    recordings = run.recordings
    fullest = max(recordings, key=lambda recording: recording.memory.peak_reserved)
    if calls := hangs.mismatch(recordings):  # any failure after it may come from it
        return Outcome("hangs", fullest, calls)
    for recording in recordings:
        if recording.error:
            return _failure(recording, run.outputs[recording.rank])
    if duplicate := _duplicate_gpu(recordings, cluster):
        return duplicate
    timelines = timeline.play(recordings, speed_of(cluster))
    if calls := hangs.deadlock(timelines):
        return Outcome("hangs", fullest, calls, timelines)
    for recording in recordings:
        if recording.ending == "waiting":
            raise BadInput(
                f"not simulated: rank {recording.rank} needs the result of its asynchronous call "
                f"at {recording.calls[-1].place} before the other ranks can make theirs."
            )
    if not fullest.kernels:
        last = _last_lines(run.outputs[fullest.rank])
        raise BadInput(f"the script put no work on a GPU, so there is nothing to simulate.{last}")
    step = steps.last_step(timelines, speed_of(cluster), cluster.gpus)
    return Outcome("fits", fullest, [], timelines, step)


def _failure(recording: Recording, output: str) -> Outcome:
    if recording.ending == "not simulated":
        reason = re.findall(r"(?:NotSimulated: |CUDA error: ).*", recording.error)[-1]
        reason = reason.removeprefix("NotSimulated: ")
        raise BadInput(
            f"a real GPU may run this, but the simulator cannot: {reason}.\n\n{recording.error}"
        )
    if recording.ending == "out of memory":
        return Outcome("out of memory", recording, [recording.error])
    if re.search(r"^SystemExit: 2\Z", recording.error, re.M):  # as argparse does
        raise BadInput(f"the script refused its flags.{_last_lines(output)}")
    exited = re.search(r"^SystemExit: .*\Z", recording.error, re.M)
    return Outcome("fails", recording, [recording.error + (_last_lines(output) if exited else "")])


def _last_lines(output: str) -> str:
    lines = "\n".join(output.splitlines()[-_LINES_SHOWN:])
    return f"\n\nIts last output:\n{lines}" if lines else ""


def _duplicate_gpu(recordings: list[Recording], cluster: Cluster) -> Outcome | None:
    """Every node runs the same script, so two local ranks that pick one GPU do so on each."""
    users: dict[str, int] = {}
    for recording in (each for each in recordings if each.nccl_gpu):
        local_rank = recording.rank % cluster.gpus_per_node
        if (other := users.setdefault(str(recording.nccl_gpu), local_rank)) != local_rank:
            place = next(call.place for call in recording.calls if call.on_gpu)
            message = (
                f"Duplicate GPU detected: the local ranks {other} and {local_rank} both call NCCL "
                f"on GPU {recording.nccl_gpu}, first at {place}. Before that, call "
                'torch.cuda.set_device(int(os.environ["LOCAL_RANK"])).'
            )
            return Outcome("fails", recording, [message])
    return None
