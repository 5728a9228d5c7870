"""The objects of a state, one by one. They can be synced for as long as the script has them.

That may be longer than the state lives, as in `train(TorchState(teacher))`. A part keeps neither
alive, so a sweep over many models frees each.
"""

import sys
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from halay.torch._job import place
from halay.torch.elastic._gradients import parameters_in
from halay.torch.elastic._handlers import StateHandler
from halay.torch.elastic._snapshot import CONTAINERS, is_array, is_record, reachable
from halay.torch.elastic._sync import Merger, scope, value_of_root

_Reference = Callable[[], Any]  # It gives None once the object is gone.


def _weak(value: Any) -> _Reference:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: None


def _while_in_use(holder: Any) -> _Reference:
    """For what allows no weak reference. `holder.value` and the argument make two references."""
    return lambda: holder.value if sys.getrefcount(holder.value) > 2 else None


def _has_own_sync(each: Any) -> bool:
    return not getattr(each.sync, "__module__", "").startswith("halay.")


class Part:
    """A whole state that has a sync() of its own. Subclasses are one object of a state."""

    is_custom = True  # Then only rank 0 can send it, and only to all ranks.
    is_generator = False

    def __init__(self, state: Any, name: str, value: _Reference = lambda: None) -> None:
        self.state, self.name, self._value = _weak(state), name, value
        self.text = f"{name!r} of a {type(state).__name__}" if name else f"a {type(state).__name__}"

    def pin(self) -> list[Any]:
        """What it needs, so that no garbage collection takes it during a sync. Empty if gone."""
        return [each for each in (self.state(), self._value()) if each is not None]

    def identities(self) -> set[tuple[int, str]]:
        """Parts that share one of these are the same."""
        state = self.state()
        return {(id(each), self.name if each is state else "") for each in self.pin()}

    def is_like(self, other: "Part") -> bool:
        return self._value() is other._value()

    def needs_holders(self) -> bool:
        """Whether all ranks that have it take part in its sync, and not only one."""
        return self.is_custom or self.is_generator

    def parameters(self) -> list[Tensor]:
        """The same on all ranks, which the attributes of a whole state need not be."""
        return []

    def sync(self) -> None:
        self.state().sync()


class _Handled(Part):
    def __init__(self, state: Any, name: str, handler: StateHandler) -> None:
        self.is_generator = handler._is_for_generator
        # A generator's handler is small, and knows whether the ranks have shared the generator.
        self._handler = (lambda: handler) if self.is_generator else _weak(handler)
        value = _while_in_use(handler) if self.is_generator else _weak(handler.value)
        super().__init__(state, name, value)
        self._class, self.is_custom = type(handler), _has_own_sync(handler)
        # It is its object alone, so one that has made way for another in the state is still sent.
        # A script's own handler may replace its object at any time.
        self._is_object = not (self.is_custom or self.is_generator) and value() is not None

    def pin(self) -> list[Any]:
        return [] if self._is_object and self._value() is None else super().pin()

    def identities(self) -> set[tuple[int, str]]:
        return {each for each in super().identities() if not (self._is_object and each[1])}

    def _own_handler(self) -> StateHandler | None:
        handler = self._handler()
        has_moved_on = handler and self._is_object and handler.value is not self._value()
        return None if has_moved_on else handler

    def parameters(self) -> list[Tensor]:
        handler = self._own_handler()
        return parameters_in([self._value() if handler is None else handler.value])

    def sync(self) -> None:
        if (handler := self._own_handler()) is None:
            is_built_in = self._class.__module__.startswith("halay.")
            handler = (self._class._without_copy if is_built_in else self._class)(self._value())
        handler.sync()
        if hasattr(self.state(), "_follow_handlers"):
            self.state()._follow_handlers()


class _Value(Part):
    is_custom = False

    def __init__(self, state: Any, name: str, handled: set[int]) -> None:
        value = getattr(state, name)
        is_data = isinstance(value, (Tensor, *CONTAINERS)) or is_array(value) or is_record(value)
        parts = reachable(value, lambda part: id(part) in handled)
        if not is_data or any(id(part) in handled for part in parts):
            super().__init__(state, name)  # Only the state can take a new one.
        elif type(value) in (dict, list, bytearray):
            super().__init__(state, name, _while_in_use(SimpleNamespace(value=value)))
        else:
            super().__init__(state, name, _weak(value))

    def sync(self) -> None:
        state = self.state()
        own = self._value() if state is None else getattr(state, self.name)
        shared = [] if state is None else list(state._handled_objects())
        gpus = (each.device for each in reachable(own, lambda _: False) if isinstance(each, Tensor))
        gpu = next((device for device in gpus if device.type != "cpu"), None)
        received = value_of_root(lambda: own, self.text, gpu, shared)
        if place().rank != scope.root:
            merged = Merger().merge(own, received)
            if state is not None:
                setattr(state, self.name, merged)


def parts_of(state: Any) -> dict[str, Part]:
    handlers = dict(getattr(state, "_handlers", {})) if hasattr(state, "_all_handlers") else {}
    for number, handler in enumerate(getattr(state, "_inner_handlers", ())):
        handlers[f"{type(handler.value).__name__} {number}"] = handler
    parts: dict[str, Part] = {name: _Handled(state, name, each) for name, each in handlers.items()}
    if _has_own_sync(state):
        parts[""] = Part(state, "")
    else:
        handled = {id(handler.value) for handler in handlers.values()}
        parts.update({name: _Value(state, name, handled) for name in getattr(state, "_names", ())})
    return parts
