"""Copies an optimizer's state from one rank to the others, without a step."""

import dataclasses
import functools
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import (
    keystr,
    tree_leaves,
    tree_leaves_with_path,
    tree_map,
    tree_map_with_path,
)

from halay.torch import _C
from halay.torch._low_rank import low_rank_state_of, save_low_rank, without_low_rank
from halay.torch._sharded import gather_checkpoint, is_sharded, make_whole
from halay.torch._transfer import Room, broadcast_among, is_ordinary, named_tensors, unpickle
from halay.torch.basics import rank
from halay.torch.process_sets import ProcessSet, id_of


def _tensors_in(tree: Any) -> dict[int, Tensor]:
    """Each one once, by its id. Groups often share one learning rate."""
    return {id(leaf): leaf for leaf in tree_leaves(tree) if is_ordinary(leaf)}


def _outline(tree: Any) -> Any:
    named_tensors(leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))  # It may refuse.
    rooms = {key: Room.like(tensor) for key, tensor in _tensors_in(tree).items()}
    return tree_map(lambda leaf: rooms.get(id(leaf), leaf), tree)


def _filled(outline: Any, own: Any, gpu: torch.device) -> Any:
    """With one tensor for each Room: the one that `own` has in that place, if it fits."""
    known = {keystr(path): leaf for path, leaf in tree_leaves_with_path(own)}
    unused = _tensors_in(own)
    tensors: dict[int, Tensor] = {}

    def fill(path: Any, room: Any) -> Any:
        if not isinstance(room, Room):
            return room
        if id(room) not in tensors:
            old = unused.pop(id(known.get(keystr(path))), None)
            if old is None or Room.like(old) != room:
                old = room.allocate(gpu)
            tensors[id(room)] = old
        return tensors[id(room)]

    return tree_map_with_path(fill, outline)


@dataclasses.dataclass
class _Broadcast:
    root: int
    process_set: ProcessSet
    gpu: torch.device  # What the root has on a GPU belongs on this one.

    def tree(self, of_root: Callable[[], Any], own: Any = None) -> Any:
        """The root's. If it cannot make or pickle that, all ranks raise ValueError."""
        tree, data = None, b""
        if rank() == self.root:
            try:
                tree = of_root()
                data = cloudpickle.dumps((None, _outline(tree)))
            except Exception as error:
                data = pickle.dumps((f"{type(error).__name__}: {error}", None))
        failure, outline = unpickle(
            _C.broadcast_bytes(data, self.root, "", id_of(self.process_set))
        )
        if failure:
            raise ValueError(
                f"broadcast_optimizer_state: the root's optimizer cannot be saved: {failure}"
            )
        if rank() != self.root:
            tree = _filled(outline, own, self.gpu)
        tensors = list(_tensors_in(tree).values())
        if rank() == self.root:  # Which may hold a view that cannot be written, as of expand().
            tensors = [tensor.contiguous() for tensor in tensors]
        broadcast_among(self.process_set, tensors, self.root)
        return tree


def has_own_checkpoint(optimizer: Optimizer) -> bool:
    """Then its state_dict() may show more than its `state` and its groups."""
    hooks = getattr(optimizer, "_optimizer_state_dict_post_hooks", {}).values()
    return (
        type(optimizer).state_dict is not Optimizer.state_dict
        or "state_dict" in vars(optimizer)
        or any(hook not in (save_low_rank, gather_checkpoint) for hook in hooks)
    )


def with_nested(optimizer: Optimizer, found: list[Optimizer]) -> list[Optimizer]:
    """SAM and Lookahead, for instance, keep the optimizer that has the moments as an attribute."""
    if local := vars(optimizer).get("_halay"):
        optimizer = local.inner
    if all(optimizer is not known for known in found):
        found.append(optimizer)
        for value in vars(optimizer).values():
            if isinstance(value, Optimizer):
                with_nested(value, found)
    return found


def _require_same(optimizers: list[Optimizer], process_set: ProcessSet) -> None:
    layout = [
        (
            has_own_checkpoint(each),
            bool(low_rank_state_of(each)),
            is_sharded(each),
            [[p.shape for p in g["params"]] for g in each.param_groups],
        )
        for each in optimizers
    ]
    layouts = _C.allgather_bytes(repr(layout).encode(), "", id_of(process_set))
    present = [pair for pair in zip(process_set.ranks or (), layouts, strict=True) if pair[1]]
    for other, text in present:
        if text != present[0][1]:
            raise _C.HorovodInternalError(
                f"halay: broadcast_optimizer_state: the optimizers of ranks {present[0][0]} and "
                f"{other} differ in their kind, their compression, their groups or the shapes of "
                "their parameters"
            )


def _copy_attributes(optimizer: Optimizer, broadcast: _Broadcast, keeps_state: bool) -> None:
    """In place where the tensors fit. load_state_dict() would change their dtypes."""
    groups, state = optimizer.param_groups, getattr(optimizer, "state", {})
    parameters = [parameter for group in groups for parameter in group["params"]]
    positions = {id(parameter): i for i, parameter in enumerate(parameters)}
    # Some optimizers keep state under other keys than parameters.
    places: dict[tuple[int | None, Any], Any] = {
        (positions[id(key)], None) if id(key) in positions else (None, key): value
        for key, value in state.items()
    }
    options = [{key: value for key, value in g.items() if key != "params"} for g in groups]
    own = options, places
    # Every rank takes part in a broadcast, so even one that keeps its state needs room for another.
    options, places = broadcast.tree(lambda: own, (options, {}) if keeps_state else own)
    if rank() == broadcast.root:
        return
    for group, values in zip(groups, options, strict=True):
        group.update(values)
    if keeps_state:
        return
    state.clear()
    for (position, key), value in places.items():
        state[key if position is None else parameters[position]] = value


@torch.inference_mode(False)
@without_low_rank()
def copy_state(
    optimizer: Optimizer, root: int, process_set: ProcessSet, keeps_state: bool = False
) -> None:
    """All members call it. One that `keeps_state` takes only the options of the groups."""
    optimizers = with_nested(optimizer, [])
    _require_same(optimizers, process_set)
    devices = (p.device for group in optimizer.param_groups for p in group["params"])
    gpu = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
    broadcast = _Broadcast(root, process_set, gpu)
    for each in optimizers:
        if is_sharded(each):  # The root's state becomes whole, as it will be on the other ranks.
            broadcast.tree(functools.partial(make_whole, each))
        if has_own_checkpoint(each):
            checkpoint = broadcast.tree(each.state_dict)
            if rank() != root and not keeps_state:
                each.load_state_dict(checkpoint)
    for each in optimizers:
        _copy_attributes(each, broadcast, keeps_state)
        if low_rank := low_rank_state_of(each):
            low_rank.broadcast(root, id_of(process_set))
