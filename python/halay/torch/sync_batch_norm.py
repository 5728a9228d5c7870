import torch
from torch import Tensor

from halay.torch import _C
from halay.torch.basics import size


class SyncBatchNorm(torch.nn.modules.batchnorm._BatchNorm):
    """Batch norm over the joint batch of all ranks, which may be uneven. Also on CPUs.

    In training, or without running statistics, all ranks must run its forward and backward.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            shape = f"[N, {self.num_features}, ...]"
            raise ValueError(
                f"SyncBatchNorm needs an input of shape {shape}, not {list(input.shape)}"
            )

    def forward(self, input: Tensor) -> Tensor:
        tracks = self.track_running_stats
        if (tracks and not self.training) or size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        running = (self.running_mean, self.running_var, self.num_batches_tracked)
        return _C.sync_batch_norm(
            input,
            self.weight,
            self.bias,
            *(running if tracks else (None, None, None)),
            self.momentum,
            self.eps,
        )
