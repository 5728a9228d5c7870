"""DistributedOptimizer. The hooks, the fusion and the waiting are those of the C++ class."""

import contextlib
import functools
import gc
import numbers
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
from halay.torch.mpi_ops import Adasum, Average, Max, allreduce_
from halay.torch.process_sets import ProcessSet, global_process_set, id_of


class _DistributedOptimizer(Optimizer):
    """Comes before the wrapped optimizer's class, and has that very object's attributes.

    So the two never differ in their state, and a scheduler may be made for either.
    """

    _inner: Optimizer
    _averager: _C.Averager | CompressingAverager
    _synchronized: bool
    _skips: bool
    op: int
    process_set: ProcessSet

    def __init__(
        self, inner: Optimizer, averager: _C.Averager | CompressingAverager, **options: Any
    ) -> None:
        self.__dict__.update(options, _inner=inner, _averager=averager)
        self.__dict__.update(_synchronized=False, _skips=False)
        self.set_backward_passes_per_step(options["backward_passes_per_step"])

    def __getattribute__(self, name: str) -> Any:
        shared = _home_of(self, name)
        return shared[name] if name in shared else object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if _home_of(self, name) is self.__dict__:
            self.__dict__[name] = value
        else:
            setattr(self._inner, name, value)

    def __delattr__(self, name: str) -> None:
        del _home_of(self, name)[name]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is of the wrapped optimizer."""
        return object.__new__, (type(self._inner),), self._inner.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._inner.__setstate__(state)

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
        self._averager.set_passes(None if passes == 1 else int(passes))
        self.backward_passes_per_step = passes

    def synchronize(self) -> None:
        """Replaces each gradient by the average. Call it on all ranks before you edit any."""
        self._averager.synchronize(_parameters_of(self._inner), True)
        self._synchronized = self.op != Adasum

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside it, step() takes the gradients as they are, and involves no other rank."""
        if self.op == Adasum and size() > 1:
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
        rest = (closure, *args) if args or closure is not None else ()
        closure = closure if callable(closure) else None  # It may be the loss, as in step(loss).
        step: Callable[..., Any] = self._inner.step
        results: list[Any] = []
        losses: list[Any] = []

        def own_loss() -> Tensor | None:
            losses[:] = [loss := closure() if closure else None]
            if isinstance(loss, numbers.Real):
                return torch.tensor(float(loss), dtype=torch.float64)
            if not isinstance(loss, Tensor):
                return None
            return loss.detach().sum() / max(loss.numel(), 1)  # The ranks' shapes may differ.

        def update(average: Callable[[], Tensor | None] | None) -> None:
            def joint_loss() -> Any:
                loss = average() if average else None
                own = losses[0]
                is_alone = self._skips or size() == 1
                if loss is None or is_alone or (isinstance(own, Tensor) and own.numel() != 1):
                    return own
                return loss.reshape(own.shape) if isinstance(own, Tensor) else loss.item()

            if closure:
                results.append(step(joint_loss, *args, **kwargs))
            else:
                results.append(step(*rest, **kwargs))

        parameters = _parameters_of(self._inner)
        self._averager.step(parameters, update, own_loss if closure else None, self._skips)
        return results[0]


def _home_of(wrapper: _DistributedOptimizer, name: str) -> dict[str, Any]:
    """The wrapper keeps its own methods also when they are replaced, as schedulers do with step."""
    own: dict[str, Any] = object.__getattribute__(wrapper, "__dict__")
    is_own = name in own or name == "__dict__" or name in vars(_DistributedOptimizer)
    return own if is_own else vars(own["_inner"])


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
        if not isinstance(optimizer, _DistributedOptimizer) or optimizer._skips:
            return unscale(scaler, optimizer, *args, **kwargs)
        optimizer._averager.synchronize(_parameters_of(optimizer), False)
        overflows = unscale(scaler, optimizer, *args, **kwargs)
        if optimizer.op == Adasum and optimizer.process_set.included():  # Each has its own.
            for overflow in overflows.values():
                allreduce_(overflow, op=Max, process_set=optimizer.process_set)
        return overflows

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
    wrapper = _class_for(inner_class)(
        optimizer,
        averager,
        op=op,
        backward_passes_per_step=backward_passes_per_step,
        gradient_predivide_factor=gradient_predivide_factor,
        sparse_as_dense=sparse_as_dense,
        process_set=process_set,
    )
    _living.add(wrapper)
    return wrapper
