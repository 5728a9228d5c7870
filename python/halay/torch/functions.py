"""Giving all ranks the same objects, parameters and optimizer state. All must make each call."""

import dataclasses
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.utils._pytree import (
    keystr,
    tree_leaves,
    tree_leaves_with_path,
    tree_map,
    tree_map_with_path,
)

from halay.torch import _C
from halay.torch.basics import rank
from halay.torch.mpi_ops import broadcast_async_, synchronize
from halay.torch.process_sets import ProcessSet, global_process_set, id_of


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The root's object. What the other ranks pass does not matter."""
    is_root = rank() == root_rank
    data = cloudpickle.dumps(obj) if is_root else b""
    name = f"broadcast_object.{name}" if name else ""
    data = _C.broadcast_bytes(data, root_rank, name, id_of(process_set))
    return obj if is_root else pickle.loads(data)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """The objects of all ranks, in their order. A rank that has joined gives None."""
    parts = _C.allgather_bytes(cloudpickle.dumps(obj), f"allgather_object.{name}" if name else "")
    return [pickle.loads(part) if part else None for part in parts]


def broadcast_parameters(
    params: Mapping[str, Tensor] | Iterable[Tensor | tuple[str, Tensor]], root_rank: int
) -> None:
    """In place. Takes a state_dict(), or any series of tensors or of (name, tensor) pairs."""
    if isinstance(params, Tensor) or not isinstance(params, Iterable):
        raise ValueError(f"params must be a dict or a series of tensors, not {type(params)}")
    items = params.items() if isinstance(params, Mapping) else params
    pairs = [item if isinstance(item, tuple) else (None, item) for item in items]
    for name, tensor in pairs:
        if not isinstance(tensor, Tensor):
            raise ValueError(f"the parameter {name!r} is no tensor, but {type(tensor)}")
    handles = [broadcast_async_(tensor, root_rank, name) for name, tensor in pairs]
    errors = []
    for handle in handles:  # All of them, so that no name stays in use.
        try:
            synchronize(handle)
        except _C.HorovodInternalError as error:
            errors.append(error)
    if errors:
        raise errors[0]


@dataclasses.dataclass
class _Room:
    """Stands for a tensor in a pickle, so that its values can travel in place."""

    shape: torch.Size
    dtype: torch.dtype
    on_cpu: bool


def _travels_alone(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _room_for(tensor: Tensor) -> _Room:
    return _Room(tensor.shape, tensor.dtype, tensor.is_cpu)


def _tensors_in(tree: Any) -> dict[int, Tensor]:
    """Each one once, by its id. Groups often share one learning rate."""
    return {id(leaf): leaf for leaf in tree_leaves(tree) if _travels_alone(leaf)}


def _outline(tree: Any) -> Any:
    rooms = {key: _room_for(tensor) for key, tensor in _tensors_in(tree).items()}
    return tree_map(lambda leaf: rooms.get(id(leaf), leaf), tree)


def _filled(outline: Any, own: Any, gpu: torch.device) -> Any:
    """With one tensor for each _Room: the one that `own` has in that place, if it fits."""
    known = {keystr(path): leaf for path, leaf in tree_leaves_with_path(own)}
    unused = _tensors_in(own)
    tensors: dict[int, Tensor] = {}

    def fill(path: Any, room: Any) -> Any:
        if not isinstance(room, _Room):
            return room
        if id(room) not in tensors:
            old = unused.pop(id(known.get(keystr(path))), None)
            if old is None or _room_for(old) != room:
                old = torch.empty(
                    room.shape, dtype=room.dtype, device="cpu" if room.on_cpu else gpu
                )
            tensors[id(room)] = old
        return tensors[id(room)]

    return tree_map_with_path(fill, outline)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Gives every rank the root's state and options. It takes no step, so it needs no `model`."""
    groups = optimizer.param_groups
    layouts = allgather_object([[p.shape for p in group["params"]] for group in groups])
    for other, layout in enumerate(layouts):
        if layout != layouts[0]:
            raise _C.HorovodInternalError(
                f"halay: broadcast_optimizer_state: the optimizers of ranks 0 and {other} differ "
                "in their groups, or in the shapes of their parameters"
            )
    parameters = [parameter for group in groups for parameter in group["params"]]
    positions = {id(parameter): i for i, parameter in enumerate(parameters)}
    # Some optimizers keep state under other keys than parameters.
    places: dict[tuple[int | None, Any], Any] = {
        (positions[id(key)], None) if id(key) in positions else (None, key): value
        for key, value in optimizer.state.items()
    }
    options = [{key: value for key, value in group.items() if key != "params"} for group in groups]
    is_root = rank() == root_rank
    outline = broadcast_object(_outline((options, places)) if is_root else None, root_rank)
    if not is_root:
        # What the root has on a GPU belongs on this rank's. load_state_dict() would change dtypes.
        gpu = next((p.device for p in parameters if p.device.type != "cpu"), torch.device("cpu"))
        options, places = _filled(outline, (options, places), gpu)
    broadcast_parameters(_tensors_in((options, places)).values(), root_rank)
    if is_root:
        return
    for group, values in zip(groups, options, strict=True):
        group.update(values)
    optimizer.state.clear()
    for (position, key), value in places.items():
        optimizer.state[key if position is None else parameters[position]] = value
