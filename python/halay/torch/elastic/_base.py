"""What all elastic states have in common."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from halay.torch.elastic._rounds import save_after_vote, worker
from halay.torch.elastic._snapshot import Snapshot
from halay.torch.elastic._sync import Merger


class State:
    """What training needs to go on after a change. A subclass has save(), restore() and sync()."""

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], Any]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], Any]]) -> None:
        """Survivors call them in each new round, with the new rank() and size(), before sync()."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Saves the state that a failure goes back to. All ranks must call it, between two steps.

        It then raises HostsUpdatedInterrupt, on all ranks, if ranks are to join or leave.
        """
        save_after_vote(self, only_for_change=False)

    def check_host_updates(self) -> None:
        """A commit() that saves only if ranks are to join or leave. All ranks must call it."""
        save_after_vote(self, only_for_change=True)

    def save(self) -> None:
        """Keeps a copy of the live state. It must involve no other rank."""
        raise NotImplementedError(f"{type(self).__name__} needs a method save()")

    def restore(self) -> None:
        """Makes that copy the live state. It must involve no other rank."""
        raise NotImplementedError(f"{type(self).__name__} needs a method restore()")

    def sync(self) -> None:
        """Gives every rank the live state of rank 0."""
        raise NotImplementedError(f"{type(self).__name__} needs a method sync()")

    def reset(self) -> None:
        """For a subclass. It runs just before the reset callbacks."""

    def _parts(self) -> dict[str, Any]:
        """In the same order on all ranks."""
        return dict(sorted(vars(self).items()))


class ObjectState(State):
    """A state of the values that are given as keywords, which become its attributes.

    Tensors, arrays, containers and plain objects are rolled back even if they were edited in place.
    """

    def __init__(
        self, bcast_object: Callable[..., Any], get_rank: Callable[[], int], **kwargs: Any
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._names = list(kwargs)
        self._snapshot = Snapshot()
        for name, value in kwargs.items():
            if callable(getattr(ObjectState, name, None)):
                raise ValueError(f"a state has a method {name}(), so no value can have that name")
            setattr(self, name, value)
        self._save_values()

    def save(self) -> None:
        self._save_values()

    def restore(self) -> None:
        self._set_values(self._snapshot.restore())

    def sync(self) -> None:
        own = {name: getattr(self, name) for name in self._names}
        received = self._values_of_root(own)
        if received.keys() != own.keys():
            raise ValueError(
                f"halay: this rank's state has the values {sorted(own)}, "
                f"but rank 0's has {sorted(received)}"
            )
        if self._rank() != 0:
            merger = Merger()
            self._set_values([merger.merge(own[name], received[name]) for name in own])
        if not worker.is_in_run:  # Which saves once it knows that all has arrived.
            self.save()

    def _values_of_root(self, own: dict[str, Any]) -> dict[str, Any]:
        return dict(self._bcast_object(own))

    def _handled_objects(self) -> Iterable[Any]:
        """Those that the values may refer to, but that something else saves."""
        return ()

    def _save_values(self) -> None:
        self._snapshot.save([getattr(self, name) for name in self._names], self._handled_objects())

    def _set_values(self, values: list[Any]) -> None:
        for name, value in zip(self._names, values, strict=True):
            setattr(self, name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...
