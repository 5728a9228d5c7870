"""Lets a new world start on the port of the last.

Rank 0 closes its TCP store with the world, and by then a faster rank may have connected to it for
the next one. So the store of a world on Halay stays open until the next world has it.
"""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any


class _Stores:
    def __init__(self) -> None:
        self.offered: tuple[Any, int, int] | None = None  # While init_process_group() runs.
        self.is_among_job = False  # The same, if the launcher's ranks have met without an address.
        self.kept: Any = None
        self.worlds: Counter[int] = Counter()  # Those on Halay, by port.


# By process, since a fork cannot close its parent's store.
_stores: dict[int, _Stores] = {}


def _own() -> _Stores:
    return _stores.setdefault(os.getpid(), _Stores())


def offer(store: Any, rank: int, size: int) -> Iterator[tuple[Any, int, int]]:
    """The end of a rendezvous that has opened a TCP store."""
    from torch._C._distributed_c10d import PrefixStore

    own = _own()
    own.kept, own.offered = None, (store, rank, size)
    # Gloo and NCCL would take the keys of an earlier world for their own.
    earlier = own.worlds[store.port]
    try:
        yield PrefixStore(f"world {earlier}", store) if earlier else store, rank, size
    finally:
        own.offered = None


def offer_among_job(store: Any, rank: int, size: int) -> Iterator[tuple[Any, int, int]]:
    """The end of a rendezvous for which Halay has chosen the store."""
    own = _own()
    own.is_among_job = True
    try:
        yield store, rank, size
    finally:
        own.is_among_job = False


def is_among_job() -> bool:
    return _own().is_among_job


def claim() -> Any:
    """The store that is on offer, or None. It has no prefix, which a new process would not know."""
    own = _own()
    if own.offered is None or own.offered[2] == 1:
        return None
    store, rank, _ = own.offered
    own.worlds[store.port] += 1
    own.kept = store if rank == 0 else None
    return store
