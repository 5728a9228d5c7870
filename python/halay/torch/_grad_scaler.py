"""A GradScaler edits the gradients before step(), and all ranks must see the same overflow."""

import functools
import weakref
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from halay.torch._job import job
from halay.torch._local import LocalOptimizer, parameters_of
from halay.torch.mpi_ops import Adasum, Max, allreduce_


def _behind(optimizer: Any) -> list[LocalOptimizer]:
    """The distributed optimizers inside any wrappers, which pass on the groups as they are."""
    if isinstance(local := getattr(optimizer, "_halay", None), LocalOptimizer):
        return [local]
    groups = {id(group) for group in optimizer.param_groups}
    found = []
    for local in reversed(list(job.optimizers.values())):  # The latest one for each group.
        if not groups.isdisjoint(own := {id(group) for group in local.inner.param_groups}):
            groups -= own
            found.append(local)
    return found


def _leaves_under(outputs: Any) -> set[int]:
    """The ids of the tensors that a backward pass would give gradients."""
    nodes = [each.grad_fn for each in tree_leaves(outputs) if isinstance(each, torch.Tensor)]
    seen = set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


@functools.cache
def tell_scale_before_backward() -> None:
    """PowerSGD needs the scale in synchronize(), which may come before the scaler has met it."""
    scale = torch.amp.GradScaler.scale

    @functools.wraps(scale)
    def scale_and_tell(scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if torch.compiler.is_compiling() or not scaler.is_enabled():
            return scaled
        for local in list(job.optimizers.values()):
            if local.loss_scale is None or local.loss_scale.is_of(scaler):
                continue
            if not _leaves_under(scaled).isdisjoint(map(id, parameters_of(local.inner))):
                local.loss_scale.take_from(scaler)
        return scaled

    torch.amp.GradScaler.scale = scale_and_tell  # type: ignore[assignment]


@functools.cache
def average_before_unscaling() -> None:
    """GradScaler offers no hook, so its one function that reads gradients is wrapped."""
    unscale = torch.amp.GradScaler._unscale_grads_

    @functools.wraps(unscale)
    def average_first(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        behind = _behind(optimizer)
        for local in behind:
            if local.loss_scale:
                local.loss_scale.take_from(scaler)
        distributed = [local for local in behind if not local.skips]
        for local in distributed:
            # The last step was skipped if it is still set, so these gradients are new ones.
            local.averager.synchronize(local.unscaled)
            local.unscaled, local.scaler = True, weakref.ref(scaler)
        overflows = unscale(scaler, optimizer, *args, **kwargs)
        for local in distributed:
            if local.op == Adasum and local.process_set.included():  # Each has its own gradients.
                for overflow in overflows.values():
                    allreduce_(overflow, op=Max, process_set=local.process_set)
        return overflows

    torch.amp.GradScaler._unscale_grads_ = average_first  # type: ignore[assignment]
