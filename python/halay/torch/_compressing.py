"""Averaging through a user's own Compressor, which is Python and so cannot run in the C++ hooks."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from halay.torch.compression import Compressor
from halay.torch.mpi_ops import Average, Max, allreduce, allreduce_async_, synchronize
from halay.torch.process_sets import ProcessSet

Closure = Callable[[], Tensor | None]


def _forget(results: dict[int, Tensor], parameter: Tensor) -> None:
    results.pop(id(parameter), None)


class CompressingAverager:
    """Stands in for _C.Averager. Gradients leave in synchronize(), as dense tensors."""

    def __init__(
        self, compression: type[Compressor], op: int, predivide: float, process_set: ProcessSet
    ) -> None:
        self._compression, self._op, self._set = compression, op, process_set
        self._scales = 1 / predivide, predivide
        # By a parameter's id, the result that it got, until backward or a step reaches it.
        self._results: dict[int, Tensor] = {}
        self._hooks: dict[int, torch.utils.hooks.RemovableHandle] = {}

    def __del__(self) -> None:
        for hook in self._hooks.values():
            hook.remove()

    def synchronize(self, parameters: list[Tensor], again: bool, /) -> None:
        if not self._set.included() or self._set.size() == 1:
            return
        results = self._results
        if again and self._op == Average:  # Unlike a sum, it may be taken twice.
            results.clear()
        facts = [[p.grad is not None, results.get(id(p)) is not p.grad] for p in parameters]
        votes = allreduce(torch.tensor(facts, dtype=torch.int32), op=Max, process_set=self._set)
        due = [p for p, vote in zip(parameters, votes.tolist(), strict=True) if all(vote)]
        sent = []
        for p in due:
            dense = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
            small, context = self._compression.compress(dense)
            sent.append(
                (allreduce_async_(small, None, None, self._op, *self._scales, self._set), context)
            )
        for p, (handle, context) in zip(due, sent, strict=True):
            average = self._compression.decompress(synchronize(handle), context)
            p.grad = average.to_sparse() if p.grad is not None and p.grad.is_sparse else average
            results[id(p)] = p.grad
            if id(p) not in self._hooks and p.requires_grad:
                forget = functools.partial(_forget, results)
                self._hooks[id(p)] = p.register_post_accumulate_grad_hook(forget)

    def step(
        self,
        parameters: list[Tensor],
        update: Callable[[Closure | None], None],
        closure: Closure | None,
        skips: bool,
        /,
    ) -> None:
        def averaged() -> Tensor | None:
            loss = closure() if closure else None
            self.synchronize(parameters, False)
            if loss is None or not self._set.included():
                return loss
            return allreduce(loss.detach(), op=self._op, process_set=self._set)

        if not skips:
            self.synchronize(parameters, False)
        update(closure if skips or closure is None else averaged)
        self.forget()

    def forget(self) -> None:
        self._results.clear()

    def set_passes(self, passes: int | None, /) -> None:
        """Nothing leaves during backward, so any number is right."""
