"""A GradScaler edits the gradients before step(), and all ranks must see the same overflow."""

import functools
import weakref
from typing import Any

import torch

from halay.torch._job import job
from halay.torch._local import LocalOptimizer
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


@functools.cache
def average_before_unscaling() -> None:
    """GradScaler offers no hook, so its one function that reads gradients is wrapped."""
    unscale = torch.amp.GradScaler._unscale_grads_

    @functools.wraps(unscale)
    def average_first(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        behind = _behind(optimizer)
        for local in behind:
            local.scaler = weakref.ref(scaler)
            if local.loss_scale:
                local.loss_scale.before_unscale(scaler)
            if local.sharding:
                local.sharding.loss_scale = scaler._scale
        distributed = [local for local in behind if not local.skips]
        for local in distributed:
            # The last step was skipped if it is still set, so these gradients are new ones.
            local.averager.synchronize(local.unscaled)
            local.unscaled = True
        overflows = unscale(scaler, optimizer, *args, **kwargs)
        for local in distributed:
            if local.op == Adasum and local.process_set.included():  # Each has its own gradients.
                for overflow in overflows.values():
                    allreduce_(overflow, op=Max, process_set=local.process_set)
        return overflows

    torch.amp.GradScaler._unscale_grads_ = average_first  # type: ignore[assignment]
