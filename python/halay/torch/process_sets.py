"""Groups of ranks that run collectives among themselves."""

import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

from halay.torch import _C
from halay.torch._job import job, place


class ProcessSet:
    """Made from ranks, or from a communicator of mpi4py. init() or add_process_set() registers it.

    Until then its id, size and rank are None.
    """

    def __init__(self, ranks_or_comm: Any) -> None:
        self.process_set_id: int | None = None
        self.mpi_comm: Any = ranks_or_comm if hasattr(ranks_or_comm, "py2f") else None
        self.ranks: list[int] | None = None
        if self.mpi_comm is None:
            try:
                self.ranks = sorted(map(operator.index, ranks_or_comm))
            except TypeError as error:
                raise ValueError("a ProcessSet takes a list of ranks, or a communicator") from error

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self.ranks or ())

    def included(self) -> bool | None:
        return None if self.ranks is None else place().rank in self.ranks

    def rank(self) -> int | None:
        """This rank's position in the set. Raises ValueError if it is no member."""
        if self.process_set_id is None:
            return None
        if not self.ranks or not self.included():
            raise ValueError(f"rank {place().rank} is not in {self}")
        return self.ranks.index(place().rank)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # A copy of the global set would keep the ranks of another job, as after halay.run().
        if self is global_process_set:
            return "global_process_set"
        return super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        fields = f"process_set_id={self.process_set_id}, ranks={self.ranks}"
        return f"ProcessSet({fields}, mpi_comm={self.mpi_comm})"


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0
_registered = {0: global_process_set}
# The ids of sets that were added by a call which an exception then kept from returning.
_unclaimed: dict[tuple[int, ...], int] = {}


def _add(ranks: tuple[int, ...]) -> int:
    if ranks not in _unclaimed:
        # No bytecode runs between the call and the store, so no signal handler does.
        _unclaimed.update(zip([ranks], map(_C.add_process_set, [ranks]), strict=True))
    return _unclaimed.pop(ranks)


def _add_parts(communicator: Any) -> tuple[int, list[int]]:
    """Each part of a split becomes a set. Gives this rank's own, or if it has none the first."""
    if job.communicator is None:
        raise ValueError("a ProcessSet of a communicator needs init(comm=COMMUNICATOR)")
    own: tuple[int, ...] = ()
    if communicator:
        group = job.communicator.group
        own = tuple(sorted(communicator.group.Translate_ranks(range(communicator.size), group)))
    parts = sorted(set(job.communicator.allgather(own)) - {()}) or [()]
    ids = {part: _add(part) for part in parts}
    return ids[own or parts[0]], list(own or parts[0])


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """All ranks must call it, also those outside the set, and in the same order."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.process_set_id is not None:
        raise ValueError(f"{process_set} is registered already")
    if process_set.mpi_comm is None:
        process_set.process_set_id = _add(tuple(process_set.ranks or ()))
    else:
        process_set.process_set_id, process_set.ranks = _add_parts(process_set.mpi_comm)
    _registered[process_set.process_set_id] = process_set
    return process_set


def add_initial_sets() -> None:
    """Those that init() was given. An elastic job may shrink to one of them, or below it."""
    is_elastic = _C.is_elastic_job()
    for process_set in job.initial_sets:
        if is_elastic and process_set.ranks == global_process_set.ranks:
            process_set.process_set_id = 0
        elif not is_elastic or all(rank < place().size for rank in process_set.ranks or ()):
            add_process_set(process_set)


def remove_process_set(process_set: ProcessSet) -> bool:
    """All ranks must call it. False for the global set, and for one that is not registered."""
    set_id = process_set.process_set_id
    if not set_id:
        return False
    try:
        return _C.remove_process_set(set_id)
    finally:
        # A removal that has begun goes on, also after a KeyboardInterrupt.
        if not _C.has_process_set(set_id):
            process_set.process_set_id = None
            del _registered[set_id]


def id_of(process_set: ProcessSet) -> int:
    if process_set.process_set_id is None:
        raise ValueError(f"{process_set} is not registered; call add_process_set() on all ranks")
    return process_set.process_set_id


def size_of(set_id: int) -> int:
    return len(_registered[set_id].ranks or ())


def register_global_set() -> None:
    global_process_set.ranks = list(range(place().size))
    global_process_set.mpi_comm = job.communicator


def forget_sets() -> None:
    _unclaimed.clear()
    for process_set in job.initial_sets:
        process_set.process_set_id = None
    for set_id in list(_registered)[1:]:
        _registered.pop(set_id).process_set_id = None
