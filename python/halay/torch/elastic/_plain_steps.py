"""Lets commits wait for the steps of an optimizer whose gradients the script averages itself."""

import torch
from torch._compile import _disable_dynamo
from torch.optim import Optimizer

from halay.torch import _C
from halay.torch._job import job
from halay.torch._local import parameters_of


class _StepHook:
    def __init__(self, optimizer: Optimizer) -> None:
        self._plain = _C.PlainOptimizer(type(optimizer).__name__)
        self._watch(optimizer, has_stepped=False)

    @_disable_dynamo
    def __call__(self, optimizer: Optimizer, *_: object) -> None:
        self._watch(optimizer, has_stepped=True)

    def _watch(self, optimizer: Optimizer, has_stepped: bool) -> None:
        ordinary = torch.nn.Parameter, torch.Tensor
        self._plain.watch([p for p in parameters_of(optimizer) if type(p) in ordinary], has_stepped)


def watch_if_plain(optimizer: Optimizer) -> None:
    hooks = vars(optimizer).get("_optimizer_step_post_hooks")  # A wrapper may have none.
    if hooks is None or any(isinstance(hook, _StepHook) for hook in hooks.values()):
        return
    is_distributed = any(local.inner is optimizer for local in list(job.optimizers.values()))
    if not is_distributed and _C.is_elastic_job():
        optimizer.register_step_post_hook(_StepHook(optimizer))
