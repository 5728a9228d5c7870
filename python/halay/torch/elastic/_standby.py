"""What a newcomer can do before it joins, so that the others need not wait for it."""

from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer

from halay.torch import _C
from halay.torch._optimizer_state import with_nested
from halay.torch._transfer import is_ordinary


def _count_moments(group: dict[str, Any]) -> int:
    """How many tensors of a parameter's size a step is likely to leave, going by the options."""
    if "betas" in group:  # Adam and its relatives.
        return 3 if group.get("amsgrad") else 2
    if "rho" in group or "etas" in group:  # Adadelta and Rprop.
        return 2
    extras = bool(group.get("momentum")) + bool(group.get("centered"))
    return 1 + extras if "alpha" in group else extras  # RMSprop and ASGD, or else SGD.


def reserve_memory(optimizers: Iterable[Optimizer]) -> None:
    """For the state that they have yet to get, and for its copy. The first sync frees the rest."""
    nested: list[Optimizer] = []
    for optimizer in optimizers:
        with_nested(optimizer, nested)
    sizes = []
    for optimizer in nested:
        state = getattr(optimizer, "state", {})
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                learns_on_cpu = parameter.requires_grad and parameter.is_cpu
                if learns_on_cpu and is_ordinary(parameter) and not state.get(parameter):
                    sizes += [parameter.nbytes] * 2 * _count_moments(group)
    _C.keep_spare_memory(sizes)
