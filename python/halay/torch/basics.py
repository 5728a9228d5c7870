"""The start and the end of a job, and questions about it."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from halay import _launcher
from halay.torch import _C
from halay.torch._job import Place, job, place
from halay.torch._loader_processes import protect_from_sigterm
from halay.torch.process_sets import ProcessSet, add_initial_sets, forget_sets, register_global_set


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Starts Halay, unless it is running. All ranks must call it. It shuts down at exit.

    `comm` is a list of the job's ranks, or a communicator of mpi4py, for a job of only those.
    """
    if job.place is not None:
        return
    if isinstance(process_sets, str):
        if process_sets.lower() != "dynamic":
            raise ValueError(f'process_sets must be a list or "dynamic", not {process_sets!r}')
        process_sets = None
    is_communicator = hasattr(comm, "py2f")
    if not is_communicator and comm is not None and not isinstance(comm, Sequence):
        raise ValueError("comm must be a list of ranks, or a communicator of mpi4py")
    if is_communicator:
        _C.init([], comm.py2f())
    else:
        _C.init(list(comm or []), None)
    job.place, job.communicator = Place(*_C.place()), comm if is_communicator else None
    register_global_set()
    if _C.is_elastic_job():
        protect_from_sigterm()
    job.initial_sets = tuple(each for each in process_sets or () if each.process_set_id != 0)
    if _C.is_elastic_job() and _C.current_round() == 0:  # On standby, where no op can run.
        return
    try:
        add_initial_sets()
    except (ValueError, _C.HorovodInternalError) as error:
        shutdown()
        raise ValueError(f"init() cannot make the process sets: {error}") from error


def shutdown() -> None:
    """Lets submitted ops finish, and waits until all ranks have called it. init() may follow."""
    if job.is_resetting:
        return
    job.place = job.communicator = None
    forget_sets()
    job.initial_sets = ()
    _C.shutdown()


def is_initialized() -> bool:
    return _C.is_initialized()


def rank() -> int:
    return place().rank


def size() -> int:
    return place().size


def local_rank() -> int:
    """Among the ranks of this host."""
    return place().local_rank


def local_size() -> int:
    return place().local_size


def cross_rank() -> int:
    """Among the ranks with this local rank."""
    return place().cross_rank


def cross_size() -> int:
    return place().cross_size


def is_homogeneous() -> bool:
    """Whether all hosts have equally many ranks."""
    return _C.is_homogeneous()


def device() -> torch.device:
    """This rank's GPU, which it also makes the thread's current one, or else the CPU."""
    chosen = _C.device()
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    return chosen


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Records all ranks in a file on rank 0's host. All must call it. There are no cycles."""
    _C.start_timeline(os.fsencode(file_path))


def stop_timeline() -> None:
    """Returns when the file is complete. All ranks must call it."""
    _C.stop_timeline()


def mpi_threads_supported() -> bool:
    """True, since init() fails otherwise. Raises ValueError if halayrun has not used MPI."""
    place()
    # Scripts ask this before they use mpi4py, which would make each rank a world of one.
    if _launcher.is_in_direct_job():
        raise ValueError("halay: MPI is not enabled in this job; start it with halayrun --mpi")
    return True


def mpi_built() -> bool:
    return True


def mpi_enabled() -> bool:
    """False in a job that runs without MPI, as under halayrun --gloo, torchrun or no launcher."""
    if not _C.is_initialized():
        return not _launcher.is_in_direct_job()
    return _C.transport() == "mpi"


def gloo_built() -> bool:
    """True, since a job can run without MPI, which is what Gloo stands for in Horovod."""
    return True


def gloo_enabled() -> bool:
    """Whether this job runs without MPI. Halay's own transports then take Gloo's place."""
    return not mpi_enabled()


def cuda_built() -> bool:
    return _C.cuda_built()


def nccl_built() -> int:
    """NCCL's version code, or 0."""
    return _C.nccl_version()


def _never() -> bool:
    """Halay has no DDL, oneCCL or ROCm."""
    return False


ddl_built = ccl_built = rocm_built = _never
