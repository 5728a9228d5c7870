"""Random generators in a TorchState. The ranks may share one sequence, or each have their own."""

import hashlib
import random
from typing import Any, NamedTuple

import torch

from halay.torch.elastic._handlers import StateHandler
from halay.torch.elastic._rounds import worker
from halay.torch.elastic._sync import gather, scope
from halay.torch.functions import broadcast_object

GENERATORS: list[type] = [torch.Generator, random.Random]
try:
    import numpy.random
except ImportError:
    pass
else:
    GENERATORS += [numpy.random.Generator, numpy.random.RandomState, numpy.random.BitGenerator]


def _get_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "get_state"):
        return generator.get_state()
    return getattr(generator, "bit_generator", generator).state


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def _digest(state: Any) -> bytes:
    return hashlib.sha256(repr(_as_builtins(state)).encode()).digest()


def _as_builtins(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _as_builtins(value) for key, value in state.items()}
    if isinstance(state, tuple):
        return [_as_builtins(value) for value in state]
    return state.tolist() if hasattr(state, "tolist") else state


class _Report(NamedTuple):
    """What a rank tells the others of its generator."""

    is_newcomer: bool
    commit: tuple[int, int]
    now: bytes
    at_commit_before: bytes
    at_first: bytes
    was_shared: bool | None


def _is_shared(holders: list[_Report]) -> bool | None:
    """None if that is unknown. A failure inside a commit leaves some holders one commit behind."""
    root, *others = holders
    if not others:
        return root.was_shared
    return all(
        each.now == root.now or (each.commit < root.commit and each.now == root.at_commit_before)
        for each in others
    )


class GeneratorStateHandler(StateHandler):
    """A generator that is the same on all holders of the state goes to newcomers too.

    Otherwise each rank keeps its own. A job that has only had one holder has nothing to compare,
    and sends the generator to the newcomers that began with the same seed.
    """

    _is_for_generator = True

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._saved = self._saved_before = self._first = _get_state(value)
        self._was_shared: bool | None = None
        self._is_synced = False

    def save(self) -> None:
        if not self._is_synced:  # The save after a sync is of the same step as the last one.
            self._saved_before = self._saved
        self._saved, self._is_synced = _get_state(self.value), False

    def restore(self) -> None:
        _set_state(self.value, self._saved)

    def sync(self) -> None:
        state = _get_state(self.value)
        now, before, first = map(_digest, (state, self._saved_before, self._first))
        is_new = worker.is_newcomer or scope.is_behind
        own = _Report(is_new, worker.commit, now, before, first, self._was_shared)
        holders: list[_Report] = [each for each in gather(own) if not each.is_newcomer]
        self._was_shared = _is_shared(holders)
        self._is_synced = True
        if self._was_shared is False:
            return
        state, state_before = broadcast_object(
            (state, self._saved_before), scope.root, process_set=scope.ranks
        )
        if self._was_shared or own.at_first == holders[0].at_first:
            self._saved_before = state_before
            _set_state(self.value, state)
