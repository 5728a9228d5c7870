"""TorchState, and the registry that chooses a handler for each of its values."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, runtime_checkable

import torch

from halay.torch import _C
from halay.torch.basics import rank
from halay.torch.elastic._base import ObjectState
from halay.torch.elastic._generators import GENERATORS, GeneratorStateHandler
from halay.torch.elastic._handlers import (
    GradScalerStateHandler,
    ModelStateHandler,
    OptimizerStateHandler,
    SamplerStateHandler,
    StateDictHandler,
    StateHandler,
)
from halay.torch.elastic._snapshot import reachable
from halay.torch.elastic._standby import reserve_memory
from halay.torch.elastic._sync import value_of_root
from halay.torch.elastic.sampler import ElasticSampler
from halay.torch.functions import broadcast_object

__all__ = [
    "GeneratorStateHandler",
    "GradScalerStateHandler",
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateDictHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]

_Registry = list[tuple[Any, Callable[[Any], StateHandler]]]


@runtime_checkable
class _HasStateDict(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state_dict: Any, /) -> Any: ...


_registry: _Registry = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]
# They come after the registry, to which a script may add its own handlers for these types.
_FALLBACKS: _Registry = [
    (torch.amp.GradScaler, GradScalerStateHandler),
    (tuple(GENERATORS), GeneratorStateHandler),
    (_HasStateDict, StateDictHandler),
]


def get_handler_registry() -> _Registry:
    """Pairs of a type and a handler's class. A value gets the first whose type it has."""
    return _registry


def set_handler_registry(registry: _Registry) -> None:
    """It counts for the states that are made afterwards."""
    global _registry
    _registry = registry


def _handler_class_for(value: Any) -> Callable[[Any], StateHandler] | None:
    if isinstance(value, type):
        return None
    pairs = *_registry, *_FALLBACKS
    return next((handler for kind, handler in pairs if isinstance(value, kind)), None)


class TorchState(ObjectState):
    """The arguments become attributes. All ranks must give the same keywords.

    Models, optimizers, samplers, schedulers, scalers and random generators have handlers, also
    inside a list or a dict. Assigning to a handled attribute replaces its object and saves that.
    """

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        handlers, values = {}, {}
        for name, value in dict(model=model, optimizer=optimizer, **kwargs).items():
            if handler_class := _handler_class_for(value):
                handlers[name] = handler_class(value)
                setattr(self, name, value)
            else:
                values[name] = value
        known = {id(handler.value) for handler in handlers.values()}
        self._inner_handlers = [
            handler_class(part)
            for part in reachable(values, lambda part: _handler_class_for(part) is not None)
            if id(part) not in known and (handler_class := _handler_class_for(part))
        ]
        self._handlers = handlers
        super().__init__(broadcast_object, rank, **values)

    def save(self) -> None:
        for handler in self._all_handlers():
            handler.save()
        super().save()
        if _C.current_round() == 0:
            handled = self._handled_objects()
            reserve_memory(each for each in handled if isinstance(each, torch.optim.Optimizer))

    def restore(self) -> None:
        for handler in self._all_handlers():
            handler.restore()
        self._follow_handlers()
        super().restore()

    def sync(self) -> None:
        for handler in self._all_handlers():
            handler.sync()
        self._follow_handlers()
        super().sync()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_handlers", ()):
            self._handlers[name].set_value(value)
        super().__setattr__(name, value)

    def _all_handlers(self) -> list[StateHandler]:
        return [*self._handlers.values(), *self._inner_handlers]

    def _follow_handlers(self) -> None:
        """A script's handler may replace its value instead of writing to it."""
        for name, handler in self._handlers.items():
            super().__setattr__(name, handler.value)

    def _handled_objects(self) -> Iterable[Any]:
        return (handler.value for handler in self._all_handlers())

    def _parts(self) -> dict[str, Any]:
        return {str(index): part for index, part in enumerate(self._handled_objects())}

    def _values_of_root(self, own: dict[str, Any]) -> dict[str, Any]:
        shared = list(self._handled_objects())
        return dict(value_of_root(lambda: own, "a value of the state", self._gpu(), shared))

    def _gpu(self) -> torch.device | None:
        models = (each for each in self._handled_objects() if isinstance(each, torch.nn.Module))
        devices = (p.device for model in models for p in model.parameters() if not p.is_cpu)
        return self._snapshot.gpu() or next(devices, None)
