"""Ways to make a tensor smaller for its journey."""

import dataclasses
import operator
from typing import Any

import torch
from torch import Tensor


class Compressor:
    """The base of all. It changes nothing."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        """What to send, and what decompress() needs besides the result."""
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        return tensor


class NoneCompressor(Compressor):
    pass


class FP16Compressor(Compressor):
    """Sends floats as float16, without scaling."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return tensor.to(torch.float16) if tensor.is_floating_point() else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        return tensor.to(dtype=ctx)


@dataclasses.dataclass(frozen=True)
class PowerSGDCompressor(Compressor):
    """For a DistributedOptimizer: sends each large gradient as two factors of that rank.

    What they miss is kept for the next step. The first `warm_up_steps` steps are exact.
    """

    rank: int
    warm_up_steps: int = 10

    def __post_init__(self) -> None:
        for name, least in ("rank", 1), ("warm_up_steps", 0):
            value = getattr(self, name)
            if not hasattr(value, "__index__") or not least <= operator.index(value) < 2**31:
                raise ValueError(
                    f"Compression.power_sgd: {name} must be a whole number from {least} "
                    f"to 2**31 - 1, not {value!r}"
                )

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        raise ValueError(
            "Compression.power_sgd keeps a state, so only a DistributedOptimizer takes it"
        )


class Compression:
    none = NoneCompressor
    fp16 = FP16Compressor
    power_sgd = PowerSGDCompressor
