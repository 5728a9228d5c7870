"""DistributedOptimizer. The hooks, the fusion and the waiting are those of the C++ class."""

import contextlib
import functools
import gc
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halay.torch import _C
from halay.torch._compressing import CompressingAverager
from halay.torch.basics import size
from halay.torch.compression import Compression, Compressor
from halay.torch.mpi_ops import Adasum, Average
from halay.torch.process_sets import ProcessSet, global_process_set, id_of


class _DistributedOptimizer(Optimizer):
    """Comes before the wrapped optimizer's class, and has that very object's attributes.

    So the two never differ in their state, and a scheduler may be made for either.
    """

    # Schedulers put a step() of their own on the object.
    _OWN = frozenset(
        ["step", "_inner", "_averager", "_synchronized", "_skips", "op", "backward_passes_per_step"]
    )

    def __init__(
        self, inner: Optimizer, averager: _C.Averager | CompressingAverager, op: int, passes: int
    ) -> None:
        self._inner, self._averager, self.op = inner, averager, op
        self._synchronized = self._skips = False
        self.set_backward_passes_per_step(passes)

    def __getattr__(self, name: str) -> Any:
        if name in self._OWN:
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OWN:
            self.__dict__[name] = value
        else:
            setattr(self._inner, name, value)

    def __delattr__(self, name: str) -> None:
        if name in self._OWN:
            del self.__dict__[name]
        else:
            delattr(self._inner, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is of the wrapped optimizer."""
        return object.__new__, (type(self._inner),), self._inner.__getstate__()

    def state_dict(self) -> dict[str, Any]:
        return self._inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._inner.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Clears the gradients, also those that are on their way."""
        self._averager.forget()
        self._synchronized = False
        self._inner.zero_grad(*args, **kwargs)

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Gradients leave during that pass. Any number of passes is right, and none divides."""
        self._averager.set_passes(None if passes == 1 else passes)
        self.backward_passes_per_step = passes

    def synchronize(self) -> None:
        """Replaces each gradient by the average. Call it on all ranks before you edit any."""
        self._averager.synchronize(_parameters_of(self._inner), True)
        self._synchronized = self.op != Adasum

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside it, step() takes the gradients as they are, and involves no other rank."""
        if self.op == Adasum:
            raise AssertionError("Adasum combines the steps themselves, so none can skip that")
        self._skips = True
        try:
            yield
        finally:
            self._skips = False

    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Averages the gradients and steps. A closure's loss and gradients are averaged too."""
        if self._synchronized and not self._skips:
            warnings.warn(
                "optimizer.step() was called without skip_synchronize() after synchronize(). The "
                "gradients are not reduced twice, but the ranks wait for each other once more.",
                stacklevel=2,
            )
        self._synchronized = False
        step: Callable[..., Any] = self._inner.step
        results: list[Any] = []

        def update(averaged: Callable[[], Tensor | None] | None) -> None:
            given = closure if self._skips else averaged
            results.append(step(*([given] if given or args else []), *args, **kwargs))

        def as_tensor() -> Tensor | None:
            loss = closure() if closure else None
            return (
                torch.tensor(loss, dtype=torch.float64) if isinstance(loss, int | float) else loss
            )

        parameters = _parameters_of(self._inner)
        self._averager.step(parameters, update, as_tensor if closure else None, self._skips)
        return results[0]


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@functools.cache
def _class_for(inner: type) -> type[_DistributedOptimizer]:
    bases = (_DistributedOptimizer,) if inner is Optimizer else (_DistributedOptimizer, inner)
    return type(inner.__name__, bases, {})


@functools.cache
def _average_before_unscaling() -> None:
    """A GradScaler edits the gradients before step(), and all ranks must see the same overflow.

    It offers no hook for that, so its one function that reads gradients is wrapped.
    """
    unscale = torch.amp.GradScaler._unscale_grads_

    @functools.wraps(unscale)
    def average_first(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if isinstance(optimizer, _DistributedOptimizer) and not optimizer._skips:
            optimizer._averager.synchronize(_parameters_of(optimizer), False)
        return unscale(scaler, optimizer, *args, **kwargs)

    torch.amp.GradScaler._unscale_grads_ = average_first  # type: ignore[assignment]


def _checked_names(named_parameters: Iterable[Any], parameters: list[Tensor]) -> list[Any]:
    named = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in named):
        raise ValueError(
            "named_parameters must hold (name, parameter) pairs, as a model gives them"
        )
    names: set[str] = set()
    for name, _ in named:
        if name in names:
            raise ValueError(f"named_parameters has the name {name!r} twice")
        names.add(name)
    known = {id(parameter) for _, parameter in named}
    for position, parameter in enumerate(parameters):
        if id(parameter) not in known:
            raise ValueError(
                f"named_parameters has no name for the optimizer's parameter {position}, "
                f"of shape {list(parameter.shape)}"
            )
    return named


def _checked_groups(groups: Any, num_groups: int) -> tuple[int, list[list[Tensor]]]:
    if num_groups != 0:
        warnings.warn("num_groups is deprecated; give groups", DeprecationWarning, stacklevel=3)
        groups = num_groups if groups is None else groups
    if groups is None:
        return 0, []
    if isinstance(groups, int) and groups > 0:
        return groups, []
    if isinstance(groups, Sequence):
        lists = [list(group) for group in groups]
        if all(isinstance(member, Tensor) for group in lists for member in group):
            return 0, lists
    raise ValueError("groups must be a number above 0, or a list of lists of parameters")


_living: weakref.WeakSet[_DistributedOptimizer] = weakref.WeakSet()


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: type[Compressor] = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Iterable[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """An optimizer of the same class and state, which steps with all ranks' average gradient.

    All ranks must make theirs in the same order. It broadcasts no weights. The result is untyped
    since its class is made here; it has synchronize() and skip_synchronize().
    """
    size()
    if isinstance(optimizer, _DistributedOptimizer):
        optimizer = optimizer._inner
    parameters = _parameters_of(optimizer)
    named = [] if named_parameters is None else _checked_names(named_parameters, parameters)
    count, lists = _checked_groups(groups, num_groups)
    if backward_passes_per_step < 1:
        raise ValueError("backward_passes_per_step must be at least 1")
    if gradient_predivide_factor != 1 and op != Average:
        raise ValueError("only an Average has a gradient_predivide_factor")
    # An optimizer that shares parameters with a living one shares its names for them too, so a dead
    # one must be gone on all ranks, whenever their collectors would have run.
    if _living:
        gc.collect()

    averager: _C.Averager | CompressingAverager
    kind = compression if isinstance(compression, type) else type(compression)
    if kind in (Compression.none, Compression.fp16):
        averager = _C.Averager(
            parameters,
            named,
            op,
            kind is Compression.fp16,
            gradient_predivide_factor,
            count,
            lists,
            sparse_as_dense,
            id_of(process_set),
        )
    elif op == Adasum:
        raise ValueError("Adasum takes only Compression.none and Compression.fp16")
    else:
        averager = CompressingAverager(compression, op, gradient_predivide_factor, process_set)
    _average_before_unscaling()
    inner_class: type = type(optimizer)
    wrapper = _class_for(inner_class)(optimizer, averager, op, backward_passes_per_step)
    _living.add(wrapper)
    return wrapper
