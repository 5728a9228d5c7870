"""Gives torch.distributed what torchrun would, under halayrun, mpirun and srun.

It imports torch only in functions, so that a script can still set its variables before that.
"""

import fcntl
import importlib
import json
import os
import re
import socket
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlparse

from halay import _stores

_LOOPBACK = "127.0.0.1"
_ANY_PORT = "0"  # As MASTER_PORT: the ranks learn the store's address through Halay.
_SET_FOR = (
    "_HALAY_VARIABLES_SET_FOR"  # Tells a rank's children whose variables they have inherited.
)
_SIOCGIFADDR = 0x8915

_Handler = Callable[..., Iterator[Any]]


class _Job(NamedTuple):
    rank: str
    size: str
    local_rank: str | None
    local_size: str | None
    can_meet: bool = True  # Over MPI or through halayrun, and so without an address.


def _slurm_local_size() -> str | None:
    """Slurm folds repeats: "4(x2),3"."""
    node = int(os.environ.get("SLURM_NODEID", "0"))
    counts = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts):
        node -= int(nodes or 1)
        if node < 0:
            return str(tasks)
    return None


def _pmix_variable(name: str) -> str:
    """Open MPI 4 also sets PMIx's variables when it starts without a launcher."""
    env = os.environ
    is_singleton = env.get("OMPI_MCA_ess") == "singleton" and not env.get("OMPI_COMM_WORLD_SIZE")
    return "" if is_singleton else env.get(name, "")


def is_in_direct_job() -> bool:
    """Whether halayrun has started this rank without MPI. The runtime has the same rule."""
    env = os.environ
    has_nearer_launcher = env.get("SLURM_STEP_NUM_TASKS", "1") not in ("", "1") or any(
        (_pmix_variable("PMIX_NAMESPACE"), env.get("PMI_FD"), env.get("PMI_PORT"))
    )
    return bool(env.get("HALAYRUN_JOB")) and not has_nearer_launcher


def _job_in(prefix: str) -> _Job:
    names = "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"
    rank, size, local_rank, local_size = (os.environ[prefix + name] for name in names)
    return _Job(rank, size, local_rank, local_size)


def _find_job() -> _Job | None:
    """In the order of detect_job() in the runtime."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        return None
    if is_in_direct_job():
        return _job_in("HALAYRUN_")
    if "OMPI_COMM_WORLD_SIZE" in env:
        return _job_in("OMPI_COMM_WORLD_")
    if "MPI_LOCALNRANKS" in env:
        return _Job(
            env["PMI_RANK"], env["PMI_SIZE"], env["MPI_LOCALRANKID"], env["MPI_LOCALNRANKS"]
        )
    if "SLURM_STEP_NUM_TASKS" in env:
        rank, size = env["SLURM_PROCID"], env["SLURM_STEP_NUM_TASKS"]
        can_meet = bool(_pmix_variable("PMIX_RANK"))
        return _Job(rank, size, env.get("SLURM_LOCALID"), _slurm_local_size(), can_meet)
    return None


def _slurm_store(job: _Job) -> tuple[str, str]:
    """The step's first host, and a port other than those of the steps and jobs next to it."""
    hosts = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ["SLURM_STEP_NODELIST"])
    number = 97 * int(os.environ["SLURM_JOB_ID"]) + int(os.environ["SLURM_STEP_ID"])
    return _LOOPBACK if job.local_size == job.size else hosts.split(",")[0], str(
        20000 + number % 9000
    )


def _default_store(job: _Job) -> tuple[str, str]:
    if not job.can_meet:
        return _slurm_store(job)
    if job.size != "1" or (is_in_direct_job() and "HALAYRUN_WORKER" in os.environ):  # It may grow.
        return _LOOPBACK, _ANY_PORT
    # The only rank may start ranks of its own, which have no job to learn a port in.
    with socket.create_server((_LOOPBACK, 0)) as probe:
        return _LOOPBACK, str(probe.getsockname()[1])


def set_variables(*, is_needed: bool = False) -> None:
    """Sets RANK, WORLD_SIZE and the rest from the launcher's, unless they are set."""
    job = _find_job()
    # Such as the shell of `srun --pty bash`, whose scripts may start ranks by themselves.
    is_meant = is_needed or is_in_direct_job() or "OMPI_COMM_WORLD_SIZE" in os.environ
    if job is None or (job.size == "1" and not is_meant):
        return
    values = {
        "RANK": job.rank,
        "WORLD_SIZE": job.size,
        "LOCAL_RANK": job.local_rank,
        "LOCAL_WORLD_SIZE": job.local_size,
    }
    # Containers often come with a world of one, in which each rank would train alone. But a script
    # that sets one, for itself or for a process that it starts, means it.
    place = f"{job.rank} of {job.size}"
    is_stale = (
        os.environ.get("WORLD_SIZE") == "1"
        and job.size != "1"
        and os.environ.get(_SET_FOR) != place
    )
    os.environ[_SET_FOR] = place
    for name, value in values.items():
        if value is not None and (is_stale or not os.environ.get(name)):
            os.environ[name] = value
    for name, value in zip(("MASTER_ADDR", "MASTER_PORT"), _default_store(job), strict=True):
        os.environ[name] = os.environ.get(name) or value


def _own_addresses() -> list[str]:
    addresses = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            try:
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, os.fsencode(name).ljust(40, b"\0"))
            except OSError:  # It has no IPv4 address.
                continue
            addresses.append(socket.inet_ntoa(answer[20:24]))
    return [address for address in addresses if not address.startswith("127.")]


def _first_reachable(addresses: list[str], port: int) -> str:
    for address in addresses:
        try:
            socket.create_connection((address, port), timeout=3).close()
        except OSError:
            continue
        return address
    raise RuntimeError(
        f"halay: {socket.gethostname()} cannot reach port {port} of rank 0, whose addresses are "
        f"{addresses}. Set MASTER_ADDR and MASTER_PORT to an address and a port that it can reach."
    )


def _meet_in_job(job: _Job, timeout: timedelta) -> Any:
    """Rank 0 starts a store on a free port, and tells the others where."""
    from torch._C._distributed_c10d import TCPStore

    from halay._halayrun_store import HalayrunStore, open_store
    from halay.torch import _C

    if _C.is_elastic_job():  # Where rank 0 may die, and a newcomer could not ask it.
        if (lasting := open_store(HalayrunStore, "torch/", timeout)) is None:
            raise RuntimeError("halay: this worker of an elastic job cannot reach halayrun")
        return lasting
    rank, size = int(job.rank), int(job.size)
    is_one_host = job.local_size == job.size
    store, own = None, ""
    if rank == 0:
        listener = socket.create_server((_LOOPBACK if is_one_host else "", 0))
        port = listener.getsockname()[1]
        store = TCPStore(
            _LOOPBACK, port, size, True, timeout, False, master_listen_fd=listener.detach()
        )
        own = json.dumps([[_LOOPBACK] if is_one_host else _own_addresses(), port])
    answers = _C.allgather_in_job(own) if size > 1 else [own]
    if len(answers) != size:
        raise RuntimeError(
            "halay: a process that a rank has started needs a MASTER_PORT of its own"
        )
    addresses, port = json.loads(answers[0])
    os.environ["MASTER_ADDR"] = _LOOPBACK if is_one_host else _first_reachable(addresses, port)
    return store or TCPStore(os.environ["MASTER_ADDR"], port, size, False, timeout, False)


def _needs_job_to_meet(
    job: _Job, rank: str | None, size: str | None, host: str | None, port: str
) -> bool:
    if job.can_meet and (rank, size) == (job.rank, job.size):
        return port == _ANY_PORT or (
            host in (_LOOPBACK, "localhost") and job.local_size != job.size
        )
    if port == _ANY_PORT and size != "1":
        raise ValueError(
            f"halay: rank {rank} of {size} is not the one that the launcher has started here, "
            "so it needs MASTER_ADDR and MASTER_PORT"
        )
    return False


def _extended(meet_as_torch_does: _Handler) -> _Handler:
    def meet(url: str, timeout: timedelta = timedelta(minutes=30), **rest: Any) -> Iterator[Any]:
        job, parts = _find_job(), urlparse(url)
        given = {name: values[0] for name, values in parse_qs(parts.query).items()}
        host, port = parts.hostname, parts.netloc.rpartition(":")[2]
        if parts.scheme == "env":
            set_variables(is_needed=True)
            host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT", "")
        rank = given.get("rank", os.environ.get("RANK"))
        size = given.get("world_size", os.environ.get("WORLD_SIZE"))
        if job is not None and _needs_job_to_meet(job, rank, size, host, port):
            store = _meet_in_job(job, timeout)
            yield from _stores.offer_among_job(store, int(job.rank), int(job.size))
        else:
            yield from _stores.offer(*next(meet_as_torch_does(url, timeout=timeout, **rest)))

    return meet


def extend_rendezvous() -> None:
    """Makes init_process_group() work without MASTER_ADDR and MASTER_PORT in such a job."""
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    for scheme in "env", "tcp":  # Scripts also put a tcp:// address together from those variables.
        if handlers[scheme].__module__ != __name__:
            handlers[scheme] = _extended(handlers[scheme])
