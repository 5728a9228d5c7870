"""Whose gradients a commit can keep, and how a rollback clears them."""

import collections
import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from halay.torch import _C
from halay.torch._job import job
from halay.torch._local import LocalOptimizer, parameters_of
from halay.torch.elastic._sync import gather
from halay.torch.process_sets import global_process_set


def parameters_in(parts: Iterable[Any]) -> list[Tensor]:
    """Those of the models and optimizers among them, each once."""
    found: list[Tensor] = []
    for part in parts:
        if isinstance(part, Module):
            found += part.parameters()
        elif isinstance(part, Optimizer):
            found += parameters_of(part)
    return _each_once(found)


def _each_once(parameters: list[Tensor]) -> list[Tensor]:
    return list({id(parameter): parameter for parameter in parameters}.values())


def _parts_of(state: Any) -> dict[str, Any]:
    return getattr(state, "_parts", dict)()


def _hash_of_shapes(parameters: list[Tensor]) -> int:
    return hash(tuple(tuple(parameter.size()) for parameter in parameters))


class SharedParameters:
    """Lists the same parameters on all ranks, although some may have a model that others lack.

    A state may also keep a model in a way that Halay cannot see. So the parameters of a distributed
    optimizer count too, unless they belong to another state.
    """

    def __init__(self) -> None:
        self._of_states: weakref.WeakSet[LocalOptimizer] = weakref.WeakSet()
        self._state: Any = None
        self._shared: set[str] = set()
        self._unseen: list[Tensor] = []

    def agree(self, state: Any) -> None:
        """A collective, after the sync."""
        parts = {name: parameters_in([part]) for name, part in _parts_of(state).items()}
        unseen = self._find_unseen({id(each) for part in parts.values() for each in part})
        own = {(key, _hash_of_shapes(each)) for key, each in (parts | unseen).items() if each}
        shared = {key for key, _ in set.intersection(*gather(own))}
        self._state, self._shared = state, shared
        self._unseen = [each for key in sorted(unseen.keys() & shared) for each in unseen[key]]

    def forget(self) -> None:
        self._state, self._unseen = None, []

    def of(self, state: Any) -> list[Tensor]:
        """`state` is the one that commits, which need not be that of run()."""
        parts = _parts_of(state)
        if state is not self._state:
            return parameters_in(parts.values())
        shared = (part for name, part in parts.items() if name in self._shared)
        return _each_once(parameters_in(shared) + self._unseen)

    def _find_unseen(self, seen: set[int]) -> dict[str, list[Tensor]]:
        """By shapes, since a survivor may still have optimizers that a newcomer has never made."""
        unseen: dict[str, list[Tensor]] = collections.defaultdict(list)
        for local in list(job.optimizers.values()):
            parameters = parameters_of(local.inner)
            if all(id(each) in seen for each in parameters):
                self._of_states.add(local)
            elif local not in self._of_states and local.process_set is global_process_set:
                unseen[str(_hash_of_shapes(parameters))] += parameters
        return unseen


shared_parameters = SharedParameters()


@contextlib.contextmanager
def dropping_gradients(state: Any) -> Iterator[None]:
    """For a rollback, whose zero_grad() would take from a CUDA graph the memory that it writes."""
    optimizers = [local.inner for local in list(job.optimizers.values())]
    parameters = parameters_in([*_parts_of(state).values(), *optimizers])
    _C.drop_all_gradients(parameters)  # Before any zero_grad(), which would pass for a habit.
    zeros = [(each, each.grad) for each in parameters if each.is_leaf and each.grad is not None]
    yield
    for optimizer in optimizers:
        optimizer.zero_grad()
    for parameter, gradient in zeros:
        with contextlib.suppress(RuntimeError):  # The parameter has gone back to another shape.
            parameter.grad = gradient
