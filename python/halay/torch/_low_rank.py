"""Puts the state of PowerSGD into an optimizer's checkpoints."""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from halay.torch import _C

# In the checkpoint's "state". A plain optimizer keeps such an entry, so it may load one before it
# is wrapped.
_KEY = "power_sgd"

# By the id of the optimizer whose checkpoints have it.
_states: weakref.WeakValueDictionary[int, _C.LowRankState] = weakref.WeakValueDictionary()
# The optimizer whose parameters give it its positions.
_outermost: weakref.WeakKeyDictionary[_C.LowRankState, weakref.ref[Optimizer]]
_outermost = weakref.WeakKeyDictionary()
_is_left_out = contextvars.ContextVar("is_left_out", default=False)


def low_rank_state_of(optimizer: Optimizer) -> _C.LowRankState | None:
    return _states.get(id(optimizer))


@contextlib.contextmanager
def without_low_rank() -> Iterator[None]:
    """Inside it, checkpoints ignore that state. A broadcast has a cheaper way."""
    token = _is_left_out.set(True)
    try:
        yield
    finally:
        _is_left_out.reset(token)


def save_low_rank(optimizer: Optimizer, checkpoint: dict[str, Any]) -> None:
    state = low_rank_state_of(optimizer)
    if not state or _is_left_out.get():
        return
    groups = (_outermost[state]() or optimizer).param_groups
    if saved := state.save([parameter for group in groups for parameter in group["params"]]):
        checkpoint["state"][_KEY] = saved


def with_low_rank(optimizer: Optimizer, attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes for a copy, as if that had loaded a checkpoint."""
    if not low_rank_state_of(optimizer) or "state" not in attributes:
        return attributes
    attributes = attributes | {"state": attributes["state"].copy()}
    save_low_rank(optimizer, attributes)
    return attributes


def _load(optimizer: Optimizer) -> None:
    state = low_rank_state_of(optimizer)
    if not state or _is_left_out.get():
        return
    saved = optimizer.state.pop(_KEY, {})  # type: ignore[call-overload]
    if not isinstance(saved, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in saved.items()
    ):
        raise ValueError("the checkpoint of PowerSGD is damaged: it must map names to tensors")
    state.load(saved)


def attach_low_rank(state: _C.LowRankState | None, nested: list[Optimizer]) -> None:
    """`nested` is an optimizer and those inside it. It must outlive `state`."""
    for each in nested:
        _states.pop(id(each), None)
    if state is None:
        return
    # One with a state_dict() of its own often returns that of the optimizer inside.
    ordinary = (each for each in nested if type(each).state_dict is Optimizer.state_dict)
    optimizer = next(ordinary, nested[0])
    hooks = getattr(optimizer, "_optimizer_state_dict_post_hooks", None)
    if hooks is None:
        raise ValueError(
            f"Compression.power_sgd cannot add its state to the checkpoints of "
            f"{type(optimizer).__name__}, which has not called Optimizer.__init__()"
        )
    if save_low_rank not in hooks.values():
        optimizer.register_state_dict_post_hook(save_low_rank, prepend=True)
        optimizer.register_load_state_dict_post_hook(_load, prepend=True)
    _states[id(optimizer)], _outermost[state] = state, weakref.ref(nested[0])
    if _KEY in optimizer.state:
        _load(optimizer)
