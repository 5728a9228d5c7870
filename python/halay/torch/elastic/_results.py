"""Keeps what a wrapped function has returned, for the newcomers that skip that call."""

import io
import pickle
from typing import Any

from torch import Tensor

_MOST_BYTES = 16 << 10


class _Pickler(pickle.Pickler):
    """It gives up on a model at its first large tensor, before it has copied that."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self._bytes = 0

    def persistent_id(self, part: Any) -> None:
        self._bytes += part.untyped_storage().nbytes() if isinstance(part, Tensor) else 1
        if self._bytes > _MOST_BYTES:
            raise pickle.PicklingError("the result is too large to keep")


def pickle_if_small(result: Any) -> bytes:
    """A result that is large, or that cannot be pickled, becomes None."""
    stream = io.BytesIO()
    try:
        _Pickler(stream).dump(result)
    except Exception:
        return pickle.dumps(None)
    return stream.getvalue() if stream.tell() <= _MOST_BYTES else pickle.dumps(None)
