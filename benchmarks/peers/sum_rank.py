"""One rank of one library in the comparison that `strongest` runs: sum_rank.py KIND SOCKET

It sleeps until a request comes over the socket, as a line of JSON, and answers with one.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import json
import os
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

Step = Callable[[], object]
# Values repeat after a prime number of elements, so a chunk in the wrong place shows.
PERIOD = 1021


class Library:
    rank: int
    size: int
    version: str

    def empty(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(count, dtype=dtype)

    def make_sum(self, tensor: torch.Tensor) -> Step | None:
        """The quickest call that sums `tensor` in place, or None if there is none for its dtype."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class Horovod(Library):
    """Or Halay, with the same calls."""

    def __init__(self, package: str) -> None:
        self.hvd = importlib.import_module(f"{package}.torch")
        self.hvd.init()
        self.rank, self.size = self.hvd.rank(), self.hvd.size()
        self.version = f"{package} {importlib.import_module(package).__version__}"

    def make_sum(self, tensor: torch.Tensor) -> Step | None:
        try:
            self.hvd.allreduce_(torch.zeros(1, dtype=tensor.dtype), op=self.hvd.Sum)
        except ValueError as error:
            if "not supported" in str(error):
                return None
            raise
        name = f"{tensor.dtype}.{len(tensor)}"
        return partial(self.hvd.allreduce_, tensor, name=name, op=self.hvd.Sum)

    def close(self) -> None:
        self.hvd.shutdown()


class HalayInSharedMemory(Horovod):
    def empty(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        tensor: torch.Tensor = self.hvd.empty_shared(count, dtype=dtype)
        return tensor


class Gloo(Library):
    def __init__(self, folder: Path) -> None:
        self.rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
        self.size = int(os.environ["OMPI_COMM_WORLD_SIZE"])
        self.version = f"Gloo of PyTorch {torch.__version__}"
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = f"file://{folder}/gloo"
        torch.distributed.init_process_group("gloo", store, rank=self.rank, world_size=self.size)

    def make_sum(self, tensor: torch.Tensor) -> Step | None:
        return partial(torch.distributed.all_reduce, tensor)

    def close(self) -> None:
        torch.distributed.destroy_process_group()


class Mpi(Library):
    # The handles of MPIX_BFLOAT16, from each library's mpi.h. Open MPI 5 has no such type.
    BFLOAT16 = {"Intel(R) MPI": 0x4C000247, "MPICH": 0x4C00024C}

    def __init__(self) -> None:
        os.environ["MPI4PY_RC_THREAD_LEVEL"] = "single"  # Which needs no locks.
        self.mpi = importlib.import_module("mpi4py.MPI")
        self.rank, self.size = self.mpi.COMM_WORLD.rank, self.mpi.COMM_WORLD.size
        self.version = " ".join(
            self.mpi.Get_library_version().splitlines()[0].split(",")[0].split()
        )
        self.types = {torch.float32: self.mpi.FLOAT}
        for name, handle in self.BFLOAT16.items():
            if self.version.startswith(name):
                self.types[torch.bfloat16] = self.mpi.Datatype.fromhandle(handle)

    def make_sum(self, tensor: torch.Tensor) -> Step | None:
        if tensor.dtype not in self.types:
            return None
        message = [tensor.view(torch.uint8).numpy(), len(tensor), self.types[tensor.dtype]]
        return partial(self.mpi.COMM_WORLD.Allreduce, self.mpi.IN_PLACE, message)


class DeepSpeed(Library):
    """Its op alone, since deepspeed.comm takes longer to call and can fall back to Gloo."""

    def __init__(self, folder: Path) -> None:
        self.rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
        self.size = int(os.environ["OMPI_COMM_WORLD_SIZE"])
        self.version = f"DeepSpeed {importlib.metadata.version('deepspeed')}"
        # The address and the port only name its shared memory.
        self.job = folder.name
        os.environ.update(LOCAL_SIZE=str(self.size), MASTER_ADDR=self.job, MASTER_PORT="0")
        sys.path.append(f"{sys.prefix}/deepspeed_shm_comm")
        self.op = importlib.import_module("deepspeed_shm_comm")
        self.op.initialize(self.size, self.rank)

    def make_sum(self, tensor: torch.Tensor) -> Step | None:
        # Its kernels need AVX2 (level 1) for float32 and AVX-512 (level 2) for bfloat16.
        if self.op.vector_kernel_level() < (1 if tensor.dtype == torch.float32 else 2):
            return None
        return partial(torch.ops.deepspeed.inference_all_reduce_.default, tensor)

    def close(self) -> None:
        for path in Path("/dev/shm").glob(f"deepspeed_*_{self.job}_0_{self.rank}"):
            path.unlink()


def period_of(rank: int) -> torch.Tensor:
    """0 to 3, so that bfloat16 holds the sums of 64 ranks exactly."""
    values = torch.randint(4, (PERIOD,), generator=torch.Generator().manual_seed(rank))
    values[0] = rank % 3 + 1  # Also a single number must change when it is summed.
    return values


def in_periods(tensor: torch.Tensor, period: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    """Views that make up `tensor`, each with the values that `period` gives it."""
    whole, period = len(tensor) // PERIOD * PERIOD, period.to(tensor.dtype)
    rows, rest = tensor[:whole].view(-1, PERIOD), tensor[whole:]
    return [(rows, period.expand_as(rows)), (rest, period[: len(rest)])]


class Rank:
    """Its methods are the requests."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self.step: Step | None = None

    def describe(self) -> dict[str, Any]:
        return {"version": self.library.version, "size": self.library.size, "pid": os.getpid()}

    def prepare(self, dtype_name: str, size: int) -> str:
        """Makes a tensor, and says whether its sum is "right", "wrong" or "unsupported"."""
        self.step, dtype = None, getattr(torch, dtype_name)
        tensor = self.library.empty(size // dtype.itemsize, dtype)
        self.step = self.library.make_sum(tensor)
        if self.step is None:
            return "unsupported"
        for view, values in in_periods(tensor, period_of(self.library.rank)):
            view.copy_(values)
        self.step()
        total = torch.stack([period_of(rank) for rank in range(self.library.size)]).sum(0)
        is_right = all(torch.equal(view, values) for view, values in in_periods(tensor, total))
        tensor.zero_()  # Other values would overflow as they are summed again and again.
        return "right" if is_right else "wrong"

    def time(self, calls: int) -> list[float]:
        """The seconds of each call. Some come first that do not count, and warm the caches."""
        step, times = self.step, []
        assert step is not None
        for _ in range(calls + calls // 4 + 1):
            begin = time.perf_counter()
            step()
            times.append(time.perf_counter() - begin)
        return times[-calls:]


def main() -> None:
    kind, address = sys.argv[1], Path(sys.argv[2])
    torch.set_num_threads(1)
    libraries: dict[str, Callable[[], Library]] = {
        "halay": lambda: Horovod("halay"),
        "halay-shared": lambda: HalayInSharedMemory("halay"),
        "horovod": lambda: Horovod("horovod"),
        "gloo": lambda: Gloo(address.parent),
        "mpi": Mpi,
        "deepspeed": lambda: DeepSpeed(address.parent),
    }
    rank = Rank(libraries[kind]())
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(address))
        for line in connection.makefile():
            request, *arguments = json.loads(line)
            connection.sendall(json.dumps(getattr(rank, request)(*arguments)).encode() + b"\n")
    rank.library.close()


if __name__ == "__main__":
    main()
