"""Giving all ranks the same objects, parameters and optimizer state. All must make each call."""

from typing import Any

import cloudpickle
import torch

from halay.torch import _C
from halay.torch._optimizer_state import copy_state
from halay.torch._transfer import Parameters, broadcast_among, named_tensors, unpickle
from halay.torch.basics import rank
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
    return obj if is_root else unpickle(data)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """The objects of all ranks, in their order. A rank that has joined gives None."""
    name = f"allgather_object.{name}" if name else ""
    parts = _C.allgather_bytes(cloudpickle.dumps(obj), name, 0)
    return [unpickle(part) if part else None for part in parts]


def broadcast_parameters(params: Parameters, root_rank: int) -> None:
    """In place. Takes a state_dict(), or any series of tensors or of (name, tensor) pairs."""
    broadcast_among(global_process_set, params, root_rank)


def check_replicas(
    params: torch.nn.Module | Parameters,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Raises HorovodInternalError on all ranks unless they have the same bits in each parameter.

    A module's buffers, which may rightly differ, are left out. It waits for a GPU.
    """
    pairs = named_tensors(
        params.named_parameters() if isinstance(params, torch.nn.Module) else params
    )
    named = {key or str(position): tensor for position, (key, tensor) in enumerate(pairs)}
    _C.check_replicas(list(named.items()), name or "", id_of(process_set))


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Gives every rank the root's state and options. It takes no step, so it needs no `model`."""
    copy_state(optimizer, root_rank, global_process_set)
