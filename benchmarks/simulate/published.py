"""LLM Foundry's published runs, and one simulated rank of each."""

import csv
import hashlib
import pickle
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import outside_file
from everyrank import catalog, plan
from everyrank.gpus import GPUS
from everyrank.gpus.speed import Constants, Speed
from everyrank.simulator.hollow.recording import Recording
from everyrank.tools.simulate import steps, timeline
from everyrank.tools.simulate.ranks import Script

SCRIPTS = Path(__file__).parent / "scripts"
SOURCE = "mosaicml/llm-foundry at 8c8dd48, scripts/train/benchmarking/README.md (Apache-2.0)"
FITTED_MODELS = ("125m", "760m", "7b", "70b")
_FLAGS = (
    *("hidden_size", "heads", "layers", "sequence_length", "micro_batch", "accumulation"),
    *("mixed_precision", "sharding", "activation_checkpointing"),
)
#: Gbit/s for a node. The source gives the A100s'. For the H100s we assume the table's.
_NETWORK = {"A100-40GB": 1600, "A100-80GB": 1600}
_CACHE = catalog.ROOT / "_build" / "simulate"


@dataclass(frozen=True)
class PublishedRun:
    row: dict[str, str]

    @property
    def is_fitted(self) -> bool:
        return self.row["model"] in FITTED_MODELS

    @property
    def cluster(self) -> plan.Cluster:
        """With room to spare, since only its time is compared."""
        gpu = self.row["gpu"]
        return plan.cluster(gpu, int(self.row["gpus"]), memory=200, network=_NETWORK.get(gpu))

    @property
    def tokens(self) -> int:
        """Of one GPU in a step."""
        sizes = (self.row[name] for name in ("sequence_length", "micro_batch", "accumulation"))
        length, micro_batch, accumulation = map(int, sizes)
        return length * micro_batch * accumulation

    @property
    def seconds(self) -> float:
        return self.tokens / float(self.row["tokens_per_second_per_gpu"])

    def record(self) -> Recording:
        """Two steps of rank 0, which is like all the others. It is kept until the code changes."""
        flags = [f"--{name.replace('_', '-')}={self.row[name]}" for name in _FLAGS]
        code = [SCRIPTS / "mpt.py", *sorted((catalog.PACKAGE / "simulator/hollow").glob("*.py"))]
        key = (
            b"".join(path.read_bytes() for path in code) + repr((flags, self.cluster.gpus)).encode()
        )
        file = _CACHE / hashlib.sha256(key).hexdigest()[:16]
        if not file.exists():
            with tempfile.TemporaryDirectory() as scratch:
                script = Script(
                    [str(SCRIPTS / "mpt.py"), *flags], self.cluster, 2, 600, Path(scratch)
                )
                (recording,) = script.run(ranks=[0]).recordings
            if recording.ending != "stopped":
                raise RuntimeError(f"{self.row} did not run:\n{recording.error}")
            _CACHE.mkdir(parents=True, exist_ok=True)
            file.write_bytes(pickle.dumps(recording))
        return pickle.loads(file.read_bytes())

    def share_of_memory(self, recording: Recording) -> float:
        """Of the GPU that it really ran on."""
        needed = recording.memory.peak_allocated + recording.memory.outside_torch
        return needed / (GPUS[self.row["gpu"]]["capacity"] * 2**30)

    def simulated_seconds(self, recording: Recording, constants: Constants) -> float:
        cluster = self.cluster
        speed = Speed(cluster.gpu, cluster.gpus_per_node, cluster.network, constants)
        (played,) = timeline.play([recording], speed)
        return steps.seconds_of(played)

    def planned_seconds(self) -> float:
        """The planner knows only gated MLPs, so it gets one with as many weights."""
        width, heads, layers, context, micro_batch, passes = (int(self.row[n]) for n in _FLAGS[:6])
        sizes = (width, layers, heads, heads, 8 * width // 3, width // heads)
        model, gpus = plan.Model("mpt", 50_368, *sizes, tied=True), self.cluster.gpus
        job = plan.Job(model, "gpu", gpus * micro_batch * passes, context, "adamw", "bf16")
        layout = plan.Layout(
            1, gpus, 1, micro_batch, self.row["activation_checkpointing"] == "true"
        )
        return plan.seconds(job, layout, self.cluster).total


def read() -> list[PublishedRun]:
    path = outside_file("EVERYRANK_TEST_DATA", None, "gpu-runs/llm-foundry.csv", SOURCE)
    with path.open(encoding="utf-8", newline="") as file:
        return [PublishedRun(row) for row in csv.DictReader(file)]
