"""PowerSGD keeps its errors unscaled, so it must know what the gradients are multiplied by."""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.utils._pytree import tree_leaves

from halay.torch import _C

_scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()
# Autograd's numbers for the latest backward passes through a scaled loss.
_scaled_passes: collections.deque[tuple[int, weakref.ref[GradScaler]]]
_scaled_passes = collections.deque(maxlen=256)


def _iteration_of(scaler: GradScaler) -> object:
    return scaler._per_optimizer_states  # Each update() makes a new one.


def _has_scaled(scaler: GradScaler) -> bool:
    return getattr(scaler, "_halay_scaled_in", None) is _iteration_of(scaler)


def _note_pass(scaler: weakref.ref[GradScaler], _: Tensor) -> None:
    _scaled_passes.append((torch._C._current_graph_task_id(), scaler))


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

    def __init__(self, state: _C.LowRankState) -> None:
        _watch_scalers()
        self._state = state
        self._scaler: Callable[[], GradScaler | None] = lambda: None
        self._unscaled_in: object = None
        self._used_pass = -1
        self._synchronized_pass: int | None = None
        self._took_for_unscaled = self._has_hidden_passes = False

    def _guess(self) -> GradScaler | None:
        scaler = self._scaler()
        if scaler is None and self._state.was_scaled():
            return min(filter(_has_scaled, _scalers), key=GradScaler.get_scale, default=None)
        return scaler

    def before_synchronize(self) -> None:
        scaler = self._scaler()
        last = self._state.last_backward()
        is_new = last not in (-1, self._used_pass)
        if scaler and self._unscaled_in is _iteration_of(scaler) and not is_new:
            self._state.set_loss_scale(scaler._scale, False)
            return
        self._synchronized_pass = last
        passes = {number: each() for number, each in _scaled_passes}
        self._took_for_unscaled = False
        if is_new and (scaler := passes.get(last)):
            self._state.set_loss_scale(scaler._scale, True)
            return
        scaler = self._guess()
        if scaler and scaler in passes.values():  # The passes of a compiled scale() never show.
            self._took_for_unscaled = is_new and not self._has_hidden_passes
        is_scaled = bool(scaler and _has_scaled(scaler)) and not self._took_for_unscaled
        self._state.set_loss_scale(scaler and scaler._scale, is_scaled)

    def before_unscale(self, scaler: GradScaler) -> None:
        assert scaler._scale is not None
        if self._synchronized_pass == self._state.last_backward():
            self._state.reveal_loss_scale(scaler._scale)
            self._has_hidden_passes |= self._took_for_unscaled
        self._state.set_loss_scale(scaler._scale, self._unscaled_in is not _iteration_of(scaler))
        self._scaler, self._unscaled_in = weakref.ref(scaler), _iteration_of(scaler)
        self._used_pass, self._synchronized_pass = self._state.last_backward(), None

    def before_step(self) -> None:
        scaler = self._scaler()
        self._state.set_loss_scale(scaler and scaler._scale, False)
        if scaler and _has_scaled(scaler) and self._unscaled_in is not _iteration_of(scaler):
            self._scaler = lambda: None  # It serves only other optimizers now.
        self._used_pass, self._synchronized_pass = self._state.last_backward(), None
