"""Ways to make a tensor smaller for its journey."""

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


class Compression:
    none = NoneCompressor
    fp16 = FP16Compressor
