"""The Python side of a distributed optimizer: what the averager asks, and wrappers share."""

import gc
import itertools
import weakref
from collections.abc import Callable, Iterable

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from halay.torch import _C
from halay.torch._job import job
from halay.torch._loss_scale import LossScale
from halay.torch._low_rank import attach_low_rank
from halay.torch._optimizer_state import copy_state, with_nested
from halay.torch._sharded import Sharding
from halay.torch.compression import Compressor
from halay.torch.functions import broadcast_object
from halay.torch.mpi_ops import Adasum
from halay.torch.process_sets import ProcessSet

_numbers = itertools.count()


class LocalOptimizer:
    averager: _C.Averager
    loss_scale: LossScale | None = None  # With PowerSGD.
    sharding: Sharding | None = None
    scaler: "weakref.ref[GradScaler] | None" = None  # The last one that was used with it.

    def __init__(
        self,
        inner: Optimizer,
        named: Iterable[tuple[str, Tensor]],
        compression: type[Compressor] | Compressor,
        op: int,
        process_set: ProcessSet,
    ) -> None:
        self.inner, self.op, self.process_set = inner, op, process_set
        self.skips = False  # Inside skip_synchronize().
        # Since the last step() or zero_grad(): by the user, and for a GradScaler.
        self.synchronized = self.unscaled = False
        self._compression = compression
        self._named = {id(pair[1]): pair for pair in reversed(list(named))}
        self._listed: list[Tensor] = []

    def start(self, averager: _C.Averager) -> None:
        self.averager = averager
        if low_rank := averager.low_rank():
            self.loss_scale = LossScale(low_rank, averager, self.inner)
        attach_low_rank(low_rank, with_nested(self.inner, []))
        if self.sharding:
            self.sharding.install()
        job.optimizers[next(_numbers)] = self
        for optimizer in with_nested(self.inner, []):
            if self.op == Adasum:
                job.under_adasum[id(optimizer)] = optimizer
            else:
                job.under_adasum.pop(id(optimizer), None)

    def list_parameters(self) -> list[Tensor]:
        """The averager borrows them until the next call."""
        self._listed = parameters_of(self.inner)
        return self._listed

    def name_of(self, parameter: Tensor) -> str:
        return str(self._named.get(id(parameter), [""])[0])

    def learning_rates(self) -> str:
        rates = (group.get("lr") for group in self.inner.param_groups)
        return "/".join(f"{float(rate):g}" for rate in rates if rate is not None)

    def possible_sharding(self) -> Sharding | None:
        try:
            return self.sharding or Sharding(self.inner)
        except ValueError:
            return None

    def broadcast_state(self, root: int) -> None:
        copy_state(self.inner, root, self.process_set)
        scaler = self.scaler and self.scaler()
        scale = broadcast_object(scaler and scaler.state_dict(), root, None, self.process_set)
        if scale and (scaler := scaler or _only_unused_scaler()):
            scaler.load_state_dict(scale)

    def forget_step(self) -> None:
        """A scaler that took the dropped gradients for unscaled would not unscale the next ones."""
        self.synchronized = self.unscaled = False
        if scaler := self.scaler and self.scaler():
            scaler._per_optimizer_states.clear()

    def encode(self, gradient: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        encoded, context = self._compression.compress(gradient)
        return encoded, lambda result: self._compression.decompress(result, context)


def _only_unused_scaler() -> GradScaler | None:
    """That of a rank which has joined before its first step."""
    scalers = (each for each in gc.get_objects() if issubclass(type(each), GradScaler))
    unused = [each for each in scalers if each.is_enabled() and each._scale is None]
    return unused[0] if len(unused) == 1 else None


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
