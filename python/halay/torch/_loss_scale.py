"""PowerSGD keeps its errors unscaled, so it must know what the gradients are multiplied by."""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.autograd import Variable
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from halay.torch import _C

_scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()
# The gradients' arrivals in each of the latest backward passes through a scaled loss.
_scaled_passes: collections.deque[tuple[range, weakref.ref[GradScaler]]]
_scaled_passes = collections.deque(maxlen=256)


def _iteration_of(scaler: GradScaler) -> object:
    return scaler._per_optimizer_states  # Each update() makes a new one.


def _has_scaled(scaler: GradScaler) -> bool:
    return getattr(scaler, "_halay_scaled_in", None) is _iteration_of(scaler)


def _note_pass(scaler: weakref.ref[GradScaler], _: Tensor) -> None:
    if torch.compiler.is_compiling():
        return
    first = _C.Averager.arrivals() + 1
    Variable._execution_engine.queue_callback(
        lambda: _scaled_passes.append((range(first, _C.Averager.arrivals() + 1), scaler))
    )


@functools.cache
def _watch_scalers() -> None:
    scale = GradScaler.scale

    @functools.wraps(scale)
    def scale_and_note(scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if not scaler.is_enabled():
            return scaled
        scaler._halay_scaled_in = _iteration_of(scaler)
        if not torch.compiler.is_compiling():
            _scalers.add(scaler)
            for loss in tree_leaves(scaled):
                if isinstance(loss, Tensor) and loss.requires_grad:
                    loss.register_hook(functools.partial(_note_pass, weakref.ref(scaler)))
        return scaled

    GradScaler.scale = scale_and_note  # type: ignore[assignment]


class LossScale:
    """unscale_() and step() show the scale. A synchronize() that comes before them has to find it.

    It asks whether the last backward pass came from a scaled loss. Gradients may also be assigned,
    or come from a pass that continues a scaled one. Then it guesses. Too large a guess would
    magnify the errors, so it is 1 unless this optimizer's own scaler has scaled a loss in this
    iteration. After a checkpoint of scaled steps, any scaler counts as that.
    """

    def __init__(self, state: _C.LowRankState, averager: _C.Averager, inner: Optimizer) -> None:
        _watch_scalers()
        self._state, self._averager, self._inner = state, averager, inner
        self._scaler: Callable[[], GradScaler | None] = lambda: None
        self._unscaled_in: object = None
        self._has_decided = self._took_for_unscaled = self._has_hidden_passes = False

    def _set(self, scaler: GradScaler | None, is_in_gradients: bool) -> None:
        self._state.set_loss_scale(scaler._scale if scaler else None, is_in_gradients)

    def _guess(self) -> GradScaler | None:
        scaler = self._scaler()
        if scaler is None and self._state.was_scaled():
            return min(filter(_has_scaled, _scalers), key=GradScaler.get_scale, default=None)
        return scaler

    def _has_gradients(self) -> bool:
        gradients = (each.grad for group in self._inner.param_groups for each in group["params"])
        return any(each is not None and (each.is_sparse or each.any()) for each in gradients)

    def before_synchronize(self) -> None:
        scaler, arrival = self._scaler(), self._averager.last_arrival()
        if not arrival and scaler and self._unscaled_in is _iteration_of(scaler):
            self._set(scaler, False)
            return
        if not arrival and self._has_decided:
            return
        self._has_decided, self._took_for_unscaled = True, False
        passes = [(arrivals, each()) for arrivals, each in list(_scaled_passes)]
        if scaler := next((each for arrivals, each in passes if arrival in arrivals), None):
            self._set(scaler, True)
            return
        scaler = self._guess()
        # The passes of a compiled scale() never show.
        if arrival and scaler and any(each is scaler for _, each in passes):
            self._took_for_unscaled = not self._has_hidden_passes
        may_be_scaled = scaler is not None and _has_scaled(scaler) and not self._took_for_unscaled
        self._set(scaler, may_be_scaled and (arrival > 0 or self._has_gradients()))

    def before_unscale(self, scaler: GradScaler) -> None:
        assert scaler._scale is not None
        if self._has_decided and not self._averager.last_arrival():
            self._state.reveal_loss_scale(scaler._scale)
            self._has_hidden_passes |= self._took_for_unscaled
        self._set(scaler, self._unscaled_in is not _iteration_of(scaler))
        self._scaler, self._unscaled_in = weakref.ref(scaler), _iteration_of(scaler)
        self.forget()

    def before_step(self) -> None:
        scaler = self._scaler()
        self._set(scaler, False)
        if scaler and _has_scaled(scaler) and self._unscaled_in is not _iteration_of(scaler):
            self._scaler = lambda: None  # It serves only other optimizers now.
        self.forget()

    def forget(self) -> None:
        """The gradients of the last synchronize() are used up."""
        self._has_decided = False
