"""Gives every rank a value of rank 0, and puts it in the place of the rank's own."""

import io
import pickle
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from halay.torch import _C
from halay.torch._job import job, place
from halay.torch._local import parameters_of
from halay.torch._transfer import Room, Unpickler, broadcast_among, is_ordinary
from halay.torch.elastic._snapshot import (
    CONTAINERS,
    SCALARS,
    content_of,
    is_array,
    is_record,
    refill,
    write_tensor,
)
from halay.torch.process_sets import global_process_set, id_of


class Scope:
    """Who takes part in a sync. It is other than this only for the state of an earlier call."""

    is_earlier = False
    root = 0
    ranks = global_process_set
    is_behind = False  # This rank has never had the job's value.


scope = Scope()


def gather(own: Any) -> list[Any]:
    parts = _C.allgather_bytes(pickle.dumps(own), "", id_of(scope.ranks))
    return [pickle.loads(part) for part in parts]


def _dump(value: Any, shared: Sequence[Any]) -> tuple[bytes, list[Tensor]]:
    """The pickle has neither the tensors, nor what every rank has its own instance of."""
    keys: dict[int, tuple[str, Any]] = {id(each): ("shared", i) for i, each in enumerate(shared)}
    tensors: list[Tensor] = []

    def key_of(part: Any) -> tuple[str, Any] | None:
        if id(part) not in keys and type(part) is Tensor and is_ordinary(part):
            keys[id(part)] = "tensor", len(tensors)
            tensors.append(part)
        # cloudpickle would send the script's class itself, and the receiver would have two.
        name = part.__name__ if isinstance(part, type) else None
        if name and vars(sys.modules["__main__"]).get(name) is part:
            return "class", name
        return keys.get(id(part))

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: Any) -> tuple[str, Any] | None:
            return key_of(part)

    stream = io.BytesIO()
    Pickler(stream).dump(value)
    return stream.getvalue(), tensors


class _Loader(Unpickler):
    def __init__(self, data: bytes, shared: Sequence[Any], tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tables: dict[str, Any] = {
            "shared": shared,
            "tensor": tensors,
            "class": vars(sys.modules["__main__"]),
        }

    def persistent_load(self, key: tuple[str, Any]) -> Any:
        return self._tables[key[0]][key[1]]


def own_gpu() -> torch.device:
    """The current device may be GPU 0, on which this rank should have no context."""
    for local in list(job.optimizers.values()):
        for parameter in parameters_of(local.inner):
            if not parameter.is_cpu:
                return parameter.device
    return _C.device()


def value_of_root(
    make: Callable[[], Any], what: str, gpu: torch.device | None, shared: Sequence[Any] = ()
) -> Any:
    """What `make` returns on rank 0. If that cannot be pickled, all ranks raise ValueError.

    Its tensors travel as tensors, and those on a GPU land on `gpu`. Where it refers to one of the
    objects in `shared`, each rank gets its own.
    """
    is_root = place().rank == scope.root
    value, message = None, b""
    tensors: list[Tensor] = []
    if is_root:
        value = make()
        try:
            data, tensors = _dump(value, shared)
            rooms = [(Room.like(tensor), tensor.requires_grad) for tensor in tensors]
            message = pickle.dumps((None, data, rooms))
        except Exception as error:
            message = pickle.dumps((f"{type(error).__name__}: {error}", b"", []))
    failure, data, rooms = pickle.loads(
        _C.broadcast_bytes(message, scope.root, "", id_of(scope.ranks))
    )
    if failure:
        raise ValueError(f"halay: {what} cannot be sent to other ranks: {failure}")
    if is_root:  # Which may hold a view that cannot be written, as of expand().
        tensors = [tensor.detach().contiguous() for tensor in tensors]
    elif rooms:
        needs_gpu = gpu is None and not all(room.on_cpu for room, _ in rooms)
        device = own_gpu() if needs_gpu else gpu or torch.device("cpu")
        tensors = [room.allocate(device).requires_grad_(learns) for room, learns in rooms]
    broadcast_among(scope.ranks, tensors, scope.root)
    return value if is_root else _Loader(data, shared, tensors).load()


class Merger:
    """Writes a received value into this rank's own, wherever the two have the same form."""

    def __init__(self) -> None:
        # By the id of what was received, which is kept so that no other object gets that id.
        self._results: dict[int, tuple[Any, Any]] = {}
        self._written: set[int] = set()

    def merge(self, own: Any, received: Any) -> Any:
        """Returns the object that now has the received value."""
        if own is received or type(received) in SCALARS:
            return received
        if id(received) in self._results:
            return self._results[id(received)][1]
        fits = id(own) not in self._written and _has_same_form(own, received)
        result = own if fits else received
        self._results[id(received)] = received, result
        self._written.add(id(result))
        if isinstance(received, CONTAINERS):
            refill(result, self._merged_content(own if fits else None, received))
        elif isinstance(received, tuple):
            parts = self._merged_content(own if fits else None, received)
            result = _tuple_like(received, parts)
            self._results[id(received)] = received, result
        elif is_record(received):
            self.merge(vars(own) if fits else None, vars(received))
        elif fits and isinstance(received, Tensor):
            write_tensor(own, received)
        elif fits:
            own[...] = received
        return result

    def _merged_content(self, own: Any, received: Any) -> list[Any]:
        content = content_of(received)
        if isinstance(received, dict):
            for i in range(1, len(content), 2):
                content[i] = self.merge((own or {}).get(content[i - 1]), content[i])
        elif isinstance(received, list | tuple | deque):
            own_parts = iter(own or ())
            content = [self.merge(next(own_parts, None), part) for part in content]
        return content


def _has_same_form(own: Any, received: Any) -> bool:
    if isinstance(received, Tensor):
        return is_ordinary(own) and is_ordinary(received) and Room.like(own) == Room.like(received)
    if type(own) is not type(received):
        return False
    if is_array(received):
        return own.flags.writeable and (own.shape, own.dtype) == (received.shape, received.dtype)
    if isinstance(received, deque):
        return bool(own.maxlen == received.maxlen)
    return isinstance(received, (*CONTAINERS, tuple)) or is_record(received)


def _tuple_like(model: tuple[Any, ...], parts: list[Any]) -> tuple[Any, ...]:
    if all(part is old for part, old in zip(parts, model, strict=True)):
        return model
    make: Callable[[list[Any]], tuple[Any, ...]] = getattr(model, "_make", type(model))
    return make(parts)
