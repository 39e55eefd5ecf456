"""What a rank tries on the real backend: each collective, a timed all-reduce, timed arithmetic."""

import time
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from everyrank import compat
from everyrank.doctor.jobs import RankInfo


class BackendTrials:
    def __init__(self, job: RankInfo, backend: str, gpu: int | None) -> None:
        self.job, self.backend = job, backend
        self.device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        #: Where the tensors of collectives live. gloo has only some of them for CUDA.
        self.comm_device = self.device if backend == "nccl" else torch.device("cpu")
        #: The call in progress, to name in an error.
        self.call = "init_process_group"

    def collectives(self, store: dist.Store) -> dict[str, bool]:
        """Whether each one gave the right result."""
        self._use_device()
        # Longer than the stage's own limit, or NCCL would abort the probe before it can report.
        timeout = timedelta(seconds=3 * self.job.timeout + 60)
        rank, world_size = self.job.rank, self.job.world_size
        dist.init_process_group(
            self.backend, store=store, rank=rank, world_size=world_size, timeout=timeout
        )
        results = {}
        for got, right in self._calls(rank, world_size):
            results[self.call] = torch.equal(got, right)
        return results

    def _calls(self, rank: int, n: int) -> Iterator[tuple[Tensor, Tensor]]:
        # Row r is what rank r puts in. Sums of these whole numbers are exact in any order.
        width = max(1, 2**16 // n)
        values = torch.arange(1, n * width + 1, dtype=torch.float64, device=self.comm_device)
        rows = values.view(n, width)

        self.call, got = "all_reduce", rows[rank].clone()
        dist.all_reduce(got)
        yield got, rows.sum(0)

        self.call, got = "broadcast", rows[rank].clone()
        dist.broadcast(got, src=n - 1)
        yield got, rows[n - 1]

        self.call, got = "all_gather", torch.zeros_like(rows).flatten()
        compat.all_gather_single(got, rows[rank].clone())
        yield got, rows.flatten()

        self.call, got = "reduce_scatter", torch.zeros_like(rows[0])
        compat.reduce_scatter_single(got, rows.flatten() * (rank + 1))
        yield got, rows[rank] * (n * (n + 1) // 2)

        self.call, got = "all_to_all", torch.zeros_like(rows)
        dist.all_to_all_single(got, rows + rank * rows.numel())
        yield got, rows[rank] + torch.arange(n, device=self.comm_device)[:, None] * rows.numel()

        if n > 1:
            self.call, got = "send/recv", torch.zeros_like(rows[0])
            send = dist.P2POp(dist.isend, rows[rank].clone(), (rank + 1) % n)
            receive = dist.P2POp(dist.irecv, got, (rank - 1) % n)
            for request in dist.batch_isend_irecv([send, receive]):
                request.wait()
            yield got, rows[rank - 1]

    def bandwidth(self) -> tuple[int, float]:
        """The bytes of an all-reduce, and its best time. They grow until that time is long."""
        self._use_device()
        self.call = "all_reduce"
        largest = 2**28 if self.backend == "nccl" else 2**24
        nbytes = 2**18
        while True:
            tensor = torch.zeros(nbytes // 4, device=self.comm_device)
            seconds = min(self._time_all_reduce(tensor) for _ in range(3))
            if seconds > 0.05 or nbytes >= largest:
                return nbytes, seconds
            nbytes *= 4

    def _time_all_reduce(self, tensor: Tensor) -> float:
        began = self._now()
        dist.all_reduce(tensor)
        # The slowest rank's time, so that all agree on when to stop. It lines them up, too.
        seconds = torch.tensor(self._now() - began, device=self.comm_device)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item()

    def speed(self) -> tuple[float, float]:
        """GFLOP/s of a matrix product: in its best try, and over all tries.

        A try is so short that some run undisturbed on the busiest machine. So the best one
        measures the hardware, and the mean also what else is running on it.
        """
        self._use_device()
        self.call = "mm"
        torch.set_num_threads(1)
        matrix = self._matrix()
        n, product = len(matrix), torch.mm(matrix, matrix)
        times = [self._now()]
        while len(times) <= 20 or times[-1] - times[0] < 0.3:
            torch.mm(matrix, matrix, out=product)
            times.append(self._now())
        tries = torch.tensor(times, dtype=torch.float64).diff()
        return 2e-9 * n**3 / tries.min().item(), 2e-9 * n**3 / tries.mean().item()

    def _matrix(self) -> Tensor:
        """Any sound GPU gets the largest. One that crawls is then called slow, and not dead."""
        if self.device.type != "cuda":
            return torch.randn(192, 192)
        for n in (512, 1024, 2048, 4096):
            matrix = torch.randn(n, n, dtype=torch.float16, device=self.device)
            torch.mm(matrix, matrix)  # the first call loads the kernel
            began = self._now()
            torch.mm(matrix, matrix)
            if self._now() - began > 0.02:
                break
        return matrix

    def _use_device(self) -> None:
        if self.device.type == "cuda":  # each stage has a thread, and each thread a current GPU
            torch.cuda.set_device(self.device)

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()
