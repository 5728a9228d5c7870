"""Giving all ranks the same objects, parameters and optimizer state. All must make each call."""

import io
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import cloudpickle
import torch
from torch import Tensor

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
    stream = io.BytesIO()
    if rank() == root_rank:
        options = [{key: value for key, value in g.items() if key != "params"} for g in groups]
        # Some optimizers keep state under other keys than parameters.
        state = [
            (positions.get(id(key)), None if id(key) in positions else key, value)
            for key, value in optimizer.state.items()
        ]
        torch.save((options, state), stream, pickle_module=cloudpickle)
    data = _C.broadcast_bytes(stream.getvalue(), root_rank, "", 0)
    if rank() == root_rank:
        return

    # What the root has on its GPU belongs on this rank's. load_state_dict() would change dtypes.
    gpu = next((p.device for p in parameters if p.device.type != "cpu"), torch.device("cpu"))

    def moved(storage: Any, place: str) -> Any:
        return storage if place == "cpu" else storage.to(device=gpu)

    options, state = torch.load(io.BytesIO(data), map_location=moved, weights_only=False)
    for group, values in zip(groups, options, strict=True):
        group.update(values)
    optimizer.state.clear()
    optimizer.state.update(
        {key if at is None else parameters[at]: value for at, key, value in state}
    )
