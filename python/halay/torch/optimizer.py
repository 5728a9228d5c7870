"""DistributedOptimizer. The hooks, the fusion and the waiting are those of the C++ class."""

import contextlib
import functools
import gc
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halay.torch import _C
from halay.torch._grad_scaler import average_before_unscaling
from halay.torch._job import job
from halay.torch._local import LocalOptimizer, parameters_of
from halay.torch._low_rank import with_low_rank
from halay.torch._sharded import Sharding
from halay.torch.basics import size
from halay.torch.compression import Compression, Compressor, PowerSGDCompressor
from halay.torch.mpi_ops import Adasum, Average
from halay.torch.process_sets import ProcessSet, global_process_set, id_of


def _of_inner(name: str) -> Any:
    return property(
        lambda self: getattr(self._halay.inner, name),
        lambda self, value: setattr(self._halay.inner, name, value),
    )


class _DistributedOptimizer(Optimizer):
    """Comes before the wrapped optimizer's class, and has that very object's attributes.

    So the two never differ in their state, and a scheduler may be made for either. Lightning
    derives a class from this one and copies the attributes, so all that changes is in `_halay`.
    """

    _halay: LocalOptimizer

    # A runtime Protocol looks for these without __getattribute__.
    param_groups = _of_inner("param_groups")
    defaults = _of_inner("defaults")
    state = _of_inner("state")

    def __init__(self, local: LocalOptimizer, **options: Any) -> None:
        self.__dict__.update(options, _halay=local)
        self.set_backward_passes_per_step(options["backward_passes_per_step"])

    def __getattribute__(self, name: str) -> Any:
        shared = _home_of(self, name)
        return shared[name] if name in shared else object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if _home_of(self, name) is self.__dict__:
            object.__setattr__(self, name, value)
        else:
            setattr(self._halay.inner, name, value)

    def __delattr__(self, name: str) -> None:
        del _home_of(self, name)[name]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is of the wrapped optimizer."""
        inner = self._halay.inner
        return object.__new__, (type(inner),), with_low_rank(inner, inner.__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._halay.inner.__setstate__(state)

    def state_dict(self) -> dict[str, Any]:
        return self._halay.inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._halay.inner.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._halay.inner.add_param_group(param_group)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Clears the gradients, also those that are on their way."""
        local = self._halay
        local.averager.forget()
        local.synchronized = local.unscaled = False
        if local.sharding:
            local.sharding.loss_scale = None
        if local.loss_scale:
            local.loss_scale.forget()
        local.inner.zero_grad(*args, **kwargs)

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Gradients leave during that pass. Any number of passes is right, and none divides."""
        self._halay.averager.set_passes(None if passes == 1 else int(passes))
        self.backward_passes_per_step = passes

    def synchronize(self) -> None:
        """Replaces each gradient by the average. Call it on all ranks before you edit any."""
        local = self._halay
        if local.loss_scale:
            local.loss_scale.before_synchronize()
        local.averager.synchronize(True)
        local.synchronized, local.unscaled = local.op != Adasum, False

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside it, step() takes the gradients as they are, and averages nothing."""
        if self._halay.op == Adasum and size() > 1:
            raise AssertionError("Adasum combines the steps themselves, so none can skip that")
        self._halay.skips = True
        try:
            yield
        finally:
            self._halay.skips = False

    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Averages the gradients and steps. A closure's loss and gradients are averaged too."""
        local = self._halay
        if local.synchronized and not local.skips:
            warnings.warn(
                "optimizer.step() was called without skip_synchronize() after synchronize(). The "
                "gradients are not reduced twice, but the ranks wait for each other once more.",
                stacklevel=2,
            )
        if local.loss_scale:
            local.loss_scale.before_step()
        if local.sharding is None:
            return _step(local, local.skips, local.inner.step, closure, *args, **kwargs)
        # Hooks may read or edit the gradients. It is the step's one vote, as on a rank without any.
        votes_first = local.sharding.has_step_hooks() and not (local.skips or callable(closure))
        if votes_first:
            local.averager.synchronize(False)
        run = functools.partial(_step, local, local.skips or votes_first)
        return local.sharding.step(run, closure, *args, **kwargs)


def _step(
    local: LocalOptimizer,
    skips: bool,
    step: Callable[..., Any],
    closure: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    local.synchronized = local.unscaled = False
    rest = (closure, *args) if args or closure is not None else ()
    closure = closure if callable(closure) else None  # It may be the loss, as in step(loss).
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
            is_alone = skips or size() == 1
            if loss is None or is_alone or (isinstance(own, Tensor) and own.numel() != 1):
                return own
            return loss.reshape(own.shape) if isinstance(own, Tensor) else loss.item()

        if closure:
            results.append(step(joint_loss, *args, **kwargs))
        else:
            results.append(step(*rest, **kwargs))

    local.averager.step(update, own_loss if closure else None, skips)
    local.synchronized = local.unscaled = False  # A closure may have set them.
    return results[0]


def _home_of(wrapper: _DistributedOptimizer, name: str) -> dict[str, Any]:
    """The wrapper keeps its own methods also when they are replaced, as schedulers do with step."""
    own: dict[str, Any] = object.__getattribute__(wrapper, "__dict__")
    is_own = name in own or name == "__dict__" or name in _OWN_NAMES or "_halay" not in own
    return own if is_own else vars(own["_halay"].inner)


_OWN_NAMES = frozenset(vars(_DistributedOptimizer))


@functools.cache
def _class_for(inner: type) -> type[_DistributedOptimizer]:
    bases = (_DistributedOptimizer,) if inner is Optimizer else (_DistributedOptimizer, inner)
    return type(inner.__name__, bases, {})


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


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: type[Compressor] | Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Iterable[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    check_replicas: bool = True,
    name: str = "",
    sharded: bool = False,
) -> Any:
    """An optimizer of the same class and state, which steps with all ranks' average gradient.

    All ranks must make theirs in the same order. It broadcasts no weights. The result is untyped
    since its class is made here; it has synchronize() and skip_synchronize().

    With `check_replicas`, steps raise if the ranks' weights have parted by more than rounding
    explains, and join() brings the ranks that joined early up to date.

    `name` tells it from other optimizers in errors, the timeline and halay-report. All ranks must
    give the same.

    With `sharded`, each rank updates only its share of the weights, and keeps only that share's
    state. state_dict() is still the whole, also if only one rank calls it.
    """
    size()
    if not isinstance(name, str):
        raise ValueError(f"name must be a string, not {name!r}")
    if isinstance(optimizer, _DistributedOptimizer):
        optimizer = optimizer._halay.inner
    parameters = parameters_of(optimizer)
    named = [] if named_parameters is None else _checked_names(named_parameters, parameters)
    count, lists = _checked_groups(groups, num_groups)
    if backward_passes_per_step < 1:
        raise ValueError("backward_passes_per_step must be at least 1")
    if gradient_predivide_factor != 1 and op != Average:
        raise ValueError("only an Average has a gradient_predivide_factor")
    # An optimizer that shares parameters with a living one shares its names for them too, so a dead
    # one must be gone on all ranks, whenever their collectors would have run.
    if job.optimizers:
        gc.collect()

    kind = compression if isinstance(compression, type) else type(compression)
    encodes = kind not in (Compression.none, Compression.fp16, Compression.power_sgd)
    power_sgd = None
    if isinstance(compression, PowerSGDCompressor):
        power_sgd = compression.rank, compression.warm_up_steps
    elif kind is Compression.power_sgd:
        raise ValueError("Compression.power_sgd needs a rank, as in Compression.power_sgd(4)")
    if encodes and op == Adasum:
        raise ValueError("Adasum takes only Compression.none and Compression.fp16")
    if encodes and sharded:
        raise ValueError("a sharded optimizer takes only Compression.none and Compression.fp16")
    local = LocalOptimizer(optimizer, named, compression, op, process_set)
    if sharded:
        local.sharding = Sharding(optimizer)
    local.start(
        _C.Averager(
            local,
            op,
            kind is Compression.fp16,
            encodes,
            power_sgd,
            gradient_predivide_factor,
            count,
            lists,
            sparse_as_dense,
            id_of(process_set),
            check_replicas,
            name,
            bool(sharded),
        )
    )
    average_before_unscaling()
    inner_class: type = type(optimizer)
    return _class_for(inner_class)(
        local,
        op=op,
        backward_passes_per_step=backward_passes_per_step,
        gradient_predivide_factor=gradient_predivide_factor,
        sparse_as_dense=sparse_as_dense,
        process_set=process_set,
    )
