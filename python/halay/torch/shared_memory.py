"""CPU tensors that the other ranks of a host can reach, so that collectives need not copy them.

None of these calls involves another rank or needs init().
"""

from typing import Any

import torch
from torch import Tensor

from halay.torch import _C


def empty_shared(
    *size: Any, dtype: torch.dtype | None = None, requires_grad: bool = False
) -> Tensor:
    """Like torch.empty(), in shared memory. Raises ValueError if /dev/shm has no room."""
    like = torch.empty(*size, dtype=dtype, device="meta")  # Checks the arguments as torch does.
    return _C.empty_shared(like.shape, like.dtype).requires_grad_(requires_grad)


def move_to_shared_(tensor: Tensor) -> Tensor:
    """Moves the tensor's storage there, with its values and all its views. Gives the tensor."""
    _C.move_to_shared_(tensor)
    return tensor


def in_shared_memory(tensor: Tensor) -> bool:
    return _C.in_shared_memory(tensor)
