"""Where this rank stands, as plain values, which torch.compile can read."""

from typing import Any, NamedTuple

from halay.torch import _C


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int


class Job:
    place: Place | None = None
    communicator: Any = None  # The one of mpi4py that init() was given.


job = Job()


def place() -> Place:
    if job.place is None:
        raise _C.UsageError("halay: it is not running; call hvd.init() first")
    return job.place
