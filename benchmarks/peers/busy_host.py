"""Times sums beside Gloo's while other processes compete for each rank's cores, as loaders do.

    halayrun -np 2 python benchmarks/peers/busy_host.py

The two take turns. A figure is the median of the turns, in microseconds for one sum. A turn has
one sum, or a series of them, in which the time that a rank is kept from its core shows too. It
counts from the last rank's start, since ranks may leave the barrier a whole time slice apart.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

import halay.torch as hvd

# The floats in a sum, the sums in a turn, and the turns.
WORKLOADS = {
    "64 KiB, one": (16_384, 1, 101),
    "64 KiB, series": (16_384, 50, 7),
    "64 MB": (16_000_000, 1, 9),
}


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    """They inherit this rank's cores, and end with it."""
    spin = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: pass"
    command = [sys.executable, "-c", spin]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(count)]
    try:
        for process in processes:
            assert process.stdout and process.stdout.readline()
        yield
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def time_turn(op: Callable[[], object], sums: int) -> tuple[float, float]:
    """Its start and its end, on the clock that the ranks of a host share."""
    dist.barrier()
    begin = time.perf_counter()
    for _ in range(sums):
        op()
    return begin, time.perf_counter()


def compare(floats: int, sums: int, turns: int) -> list[float]:
    """The times of Halay and of Gloo."""
    values = torch.zeros(floats)
    ops = [lambda: hvd.allreduce_(values, op=hvd.Sum), lambda: dist.all_reduce(values)]
    own = [[time_turn(op, sums) for op in ops] for _ in range(turns)]
    last = hvd.allreduce(torch.tensor(own, dtype=torch.float64), op=hvd.Max)
    times = (last[..., 1] - last[..., 0]) / sums * 1e6
    return [statistics.median(each) for each in times.T.tolist()]


def main() -> None:
    hvd.init()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    address = f"tcp://127.0.0.1:{os.environ.get('MASTER_PORT', '29517')}"
    dist.init_process_group("gloo", address, rank=hvd.rank(), world_size=hvd.size())
    for count in (0, 1, 4):
        with busy_processes(count):
            for name, workload in WORKLOADS.items():
                halay, gloo = compare(*workload)
                if hvd.rank() == 0:
                    times = f"Halay {halay:9,.0f}  Gloo {gloo:9,.0f}"
                    print(f"{count} busy  {name:15} {times}  {gloo / halay:6.1f}x", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
