"""Where this rank stands, as plain values, which torch.compile can read."""

import weakref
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
    # The process sets that init() was given. Each round of an elastic job adds them again.
    initial_sets: tuple[Any, ...] = ()
    # run_fn() is calling its `reset`, for which it has done the shutdown() and init() already.
    is_resetting = False
    # Those that live, as _local.LocalOptimizer, in the order in which they were made.
    optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
    # The plain ones, by their id, whose last DistributedOptimizer uses Adasum. It may be gone.
    under_adasum: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


job = Job()


def place() -> Place:
    if job.place is None:
        raise _C.UsageError("halay: it is not running; call hvd.init() first")
    return job.place
