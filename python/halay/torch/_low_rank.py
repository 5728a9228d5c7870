"""Puts the state of PowerSGD into an optimizer's checkpoints, and tells it the loss scale."""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from halay.torch import _C

# In the checkpoint's "state". A plain optimizer keeps such an entry, so it may load one before it
# is wrapped.
_KEY = "power_sgd"

# By the id of the optimizer whose checkpoints have it.
_states: weakref.WeakValueDictionary[int, _C.LowRankState] = weakref.WeakValueDictionary()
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
    if state and not _is_left_out.get() and (saved := state.save()):
        checkpoint["state"][_KEY] = saved


def _load(optimizer: Optimizer) -> None:
    state = low_rank_state_of(optimizer)
    if state and not _is_left_out.get():
        state.load(optimizer.state.pop(_KEY, {}))  # type: ignore[call-overload]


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
    _states[id(optimizer)] = state
    if _KEY in optimizer.state:
        _load(optimizer)


class LossScale:
    """The errors are kept unscaled, so PowerSGD must know what the gradients are multiplied by."""

    def __init__(self, state: _C.LowRankState) -> None:
        self._state = state
        self._scale: Tensor | None = None  # The scaler changes it in place.
        self._scaler: Callable[[], GradScaler | None] = lambda: None
        self._is_in_use = False  # Since the last step().

    def is_of(self, scaler: GradScaler) -> bool:
        return self._scale is scaler._scale

    def take_from(self, scaler: GradScaler) -> None:
        self._scaler, self._is_in_use = weakref.ref(scaler), True
        self._set(scaler._scale)

    def awaits_update(self) -> bool:
        """Whether the scaler has unscaled gradients in this iteration."""
        scaler = self._scaler()
        return scaler is not None and bool(scaler._per_optimizer_states)

    def before_synchronize(self) -> None:
        if (scaler := self._scaler()) is None or not scaler.is_enabled():
            self._set(None)

    def before_step(self) -> None:
        if not self._is_in_use:
            self._set(None)
        self._is_in_use = False

    def _set(self, scale: Tensor | None) -> None:
        if scale is not self._scale:
            self._state.set_loss_scale(scale)
            self._scale = scale
