"""Saves what can be reached from some values, and writes it back in place."""

import enum
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from halay.torch import _C
from halay.torch._transfer import Room, is_ordinary

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
CONTAINERS = dict, list, set, deque, bytearray
_NOT_DATA = type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum
_PICKLING = "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__"


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def is_record(value: Any) -> bool:
    """Whether the object is nothing but its attributes, as one of a dataclass is."""
    kind: Any = type(value)
    if isinstance(value, _NOT_DATA) or type(getattr(value, "__dict__", None)) is not dict:
        return False
    if kind is types.SimpleNamespace:
        return True
    return kind.__new__ is object.__new__ and all(
        getattr(kind, name, None) is getattr(object, name, None) for name in _PICKLING
    )


def content_of(container: Any) -> list[Any]:
    """A dict gives its keys and values in turns."""
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


def refill(container: Any, content: list[Any]) -> None:
    if isinstance(container, dict):
        container.clear()
        for key, value in zip(content[::2], content[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.clear()
        container.update(content)
    else:
        container.clear()
        container.extend(content)


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, Module):
        caches = value._non_persistent_buffers_set
        buffers = (buffer for name, buffer in value._buffers.items() if name not in caches)
        return *value._parameters.values(), *buffers, *value._modules.values()
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | deque):
        return value
    return [vars(value)] if is_record(value) else ()


def reachable(root: Any, is_end: Callable[[Any], bool]) -> Iterator[Any]:
    """Each object once, but no scalars. It does not look into those for which `is_end` holds."""
    seen = set()
    unvisited = [root]
    while unvisited:
        value = unvisited.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if not isinstance(value, Tensor) and not is_end(value):
            unvisited += [part for part in _parts_of(value) if type(part) not in SCALARS]


def write_tensor(tensor: Tensor, values: Tensor) -> None:
    """In place, also if autograd, inference mode or expand() would refuse that."""
    if tensor.shape != values.shape or tensor.dtype != values.dtype:
        tensor.data = values.clone()
        return
    with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
        if is_ordinary(tensor) and 0 in tensor.stride():
            once = tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())
            tensor, values = tensor[once], values[once]
        tensor.copy_(values)


class Snapshot:
    """Holds the saved objects themselves, beside a copy of what was in each.

    So a restore leaves every alias and every reference from outside intact. Objects that are
    neither tensors, arrays, containers, modules nor records are only referred to.
    """

    def __init__(self) -> None:
        self._roots: list[Any] = []
        self._containers: list[Any] = []
        self._contents: list[list[Any]] = []
        self._tensors: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._others: list[tuple[Any, Any]] = []  # Arrays and unusual tensors, with their copies.
        self._modules: list[Module] = []
        self._can_refresh = False

    def refresh(self, roots: list[Any]) -> bool:
        """Saves, if only scalars and the values of tensors have changed. Else call take()."""
        self._roots[:] = roots
        return (
            self._can_refresh
            and _C.refresh_containers(self._containers, self._contents)
            and _C.copy_tensors(self._copies, self._tensors)
        )

    def take(self, roots: list[Any], leave: Iterable[Any] = ()) -> None:
        """Saves in any case, but not what is inside the objects of `leave`."""
        self._roots[:] = roots
        left = {id(each) for each in leave}
        containers: list[Any] = []
        others: list[Any] = []
        tensors, modules = [], []
        can_refresh = True
        for value in reachable(self._roots, lambda value: id(value) in left):
            if id(value) in left:
                continue
            if isinstance(value, Tensor):
                if torch.nn.parameter.is_lazy(value):
                    can_refresh = False
                elif is_ordinary(value):
                    tensors.append(value)
                else:
                    others.append(value)
            elif isinstance(value, Module):
                modules.append(value)
                tables = value._parameters, value._buffers, value._modules
                containers += [table for table in tables if isinstance(table, dict)]
            elif isinstance(value, CONTAINERS):
                containers.append(value)
                # The order of an OrderedDict is not that of the dict beneath it.
                can_refresh &= not isinstance(value, OrderedDict)
            elif is_array(value) and value.flags.writeable:
                others.append(value)

        self._copies, self._tensors = self._room_for(tensors), tensors
        _C.copy_tensors(self._copies, tensors)
        self._containers, self._contents = containers, [content_of(each) for each in containers]
        self._others = [
            (each, each.copy() if is_array(each) else each.detach().clone()) for each in others
        ]
        self._modules = modules
        self._can_refresh = can_refresh and not others

    def save(self, roots: list[Any], leave: Iterable[Any] = ()) -> None:
        if not self.refresh(roots):
            self.take(roots, leave)

    def restore(self) -> list[Any]:
        """Returns the roots."""
        # A buffer that no checkpoint has is a cache, which plain attributes may describe.
        caches = [
            (module._buffers, name, module._buffers[name])
            for module in self._modules
            for name in module._non_persistent_buffers_set
            if name in module._buffers
        ]
        for container, content in zip(self._containers, self._contents, strict=True):
            refill(container, content)
        for buffers, name, cache in caches:
            buffers[name] = cache
        for tensor, copy in zip(self._tensors, self._copies, strict=True):
            write_tensor(tensor, copy)
        for value, copy in self._others:
            if is_array(value):
                value[...] = copy
            else:
                write_tensor(value, copy)
        return list(self._roots)

    def gpu(self) -> torch.device | None:
        return next((tensor.device for tensor in self._tensors if not tensor.is_cpu), None)

    def _room_for(self, tensors: list[Tensor]) -> list[Tensor]:
        """A tensor gets any copy of its kind, since a script may replace it at each step."""
        spare = defaultdict(list)
        for copy in reversed(self._copies):
            spare[copy.shape, copy.dtype, copy.device].append(copy)
        copies = []
        for tensor in tensors:
            fitting = spare.get((tensor.shape, tensor.dtype, tensor.device))
            copies.append(fitting.pop() if fitting else Room.like(tensor).allocate(tensor.device))
        return copies
