"""Tensors from one rank to another. Only those two take part, and neither call has a gradient."""

from typing import cast

from torch import Tensor

from halay.torch import _C

_ANY_RANK = -1


def send_async(tensor: Tensor, dest_rank: int, tag: int = 0) -> int:
    return _C.send(tensor, dest_rank, tag)


def send(tensor: Tensor, dest_rank: int, tag: int = 0) -> None:
    """Waits until that rank has received it, into a tensor of the same shape and dtype."""
    _C.synchronize(send_async(tensor, dest_rank, tag))


def receive_async(tensor: Tensor, source_rank: int | None = None, tag: int = 0) -> int:
    """synchronize() gives the sender."""
    return _C.receive(tensor, _ANY_RANK if source_rank is None else source_rank, tag)


def receive(tensor: Tensor, source_rank: int | None = None, tag: int = 0) -> int:
    """Fills `tensor` from the oldest send with that tag, by default any rank's. Gives its rank."""
    return cast(int, _C.synchronize(receive_async(tensor, source_rank, tag)))
