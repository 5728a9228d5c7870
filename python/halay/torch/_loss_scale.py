"""PowerSGD keeps its errors unscaled, so it must know what the gradients are multiplied by."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.amp import GradScaler

from halay.torch import _C

_scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()


def _iteration_of(scaler: GradScaler) -> object:
    return scaler._per_optimizer_states  # Each update() makes a new one.


def _has_scaled(scaler: GradScaler) -> bool:
    return getattr(scaler, "_halay_scaled_in", None) is _iteration_of(scaler)


@functools.cache
def _watch_scalers() -> None:
    scale = GradScaler.scale

    @functools.wraps(scale)
    def scale_and_note(scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled():
            scaler._halay_scaled_in = _iteration_of(scaler)
            if not torch.compiler.is_compiling():
                _scalers.add(scaler)
        return scale(scaler, outputs)

    GradScaler.scale = scale_and_note  # type: ignore[assignment]


class LossScale:
    """unscale_() and step() show the scale. A synchronize() that comes before them has to guess.

    Too large a guess would magnify the errors, so it is 1 unless this optimizer's own scaler has
    scaled a loss in this iteration. After a checkpoint of scaled steps, any scaler counts as that.
    """

    def __init__(self, state: _C.LowRankState) -> None:
        _watch_scalers()
        self._state = state
        self._scaler: Callable[[], GradScaler | None] = lambda: None
        self._unscaled_in: object = None
        self._has_guessed = False

    def before_synchronize(self) -> None:
        scaler = self._scaler()
        if scaler and self._unscaled_in is _iteration_of(scaler):
            self._state.set_loss_scale(scaler._scale, False)
            return
        if scaler is None and self._state.was_scaled():
            scaler = min(filter(_has_scaled, _scalers), key=GradScaler.get_scale, default=None)
        self._state.set_loss_scale(scaler and scaler._scale, bool(scaler and _has_scaled(scaler)))
        self._has_guessed = True

    def before_unscale(self, scaler: GradScaler) -> None:
        assert scaler._scale is not None
        if self._has_guessed:
            self._state.reveal_loss_scale(scaler._scale)
        self._state.set_loss_scale(scaler._scale, self._unscaled_in is not _iteration_of(scaler))
        self._scaler, self._unscaled_in = weakref.ref(scaler), _iteration_of(scaler)
        self._has_guessed = False

    def before_step(self) -> None:
        scaler = self._scaler()
        self._state.set_loss_scale(scaler and scaler._scale, False)
        if scaler and _has_scaled(scaler) and self._unscaled_in is not _iteration_of(scaler):
            self._scaler = lambda: None  # It serves only other optimizers now.
        self._has_guessed = False
