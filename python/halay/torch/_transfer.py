"""How pickles and lists of tensors get to other ranks."""

import dataclasses
import io
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from halay.torch import _C
from halay.torch.mpi_ops import broadcast_async_, synchronize
from halay.torch.process_sets import ProcessSet

Parameters = Mapping[str, Tensor] | Iterable[Tensor | tuple[str, Tensor]]


@dataclasses.dataclass
class Room:
    """Stands for a tensor in a pickle, so that its values can travel in place."""

    shape: torch.Size
    dtype: torch.dtype
    on_cpu: bool
    # A fused optimizer needs its state in the memory order of the parameters.
    strides: tuple[int, ...] = dataclasses.field(compare=False)

    @staticmethod
    def like(tensor: Tensor) -> "Room":
        dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
        return Room(tensor.shape, tensor.dtype, tensor.is_cpu, dense.stride())

    def allocate(self, gpu: torch.device) -> Tensor:
        if not self.on_cpu:
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=gpu)
        # Page faults would take several times as long as the copy that the other ranks wait for.
        return _C.empty_for_state(self.shape, self.strides, self.dtype)


def is_ordinary(value: Any) -> bool:
    """Whether it is a tensor whose values lie in memory as its strides say."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    if value.is_quantized or value.is_nested or value.is_meta:
        return False
    return type(value).__torch_dispatch__ is Tensor.__torch_dispatch__


def _onto_own_gpu(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None  # Which leaves it to torch.
    return storage.cuda() if torch.cuda.is_available() else storage


def _load_storage(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location=_onto_own_gpu, weights_only=False)


class Unpickler(pickle.Unpickler):
    """A tensor would land on its sender's GPU, where this rank would then need a context."""

    def find_class(self, module: str, name: str) -> Any:
        is_storage = (module, name) == ("torch.storage", "_load_from_bytes")
        return _load_storage if is_storage else super().find_class(module, name)


def unpickle(data: bytes) -> Any:
    return Unpickler(io.BytesIO(data)).load()


def _plain_tensors(name: str | None, tensor: Any) -> Iterator[tuple[str | None, Tensor]]:
    """A subclass such as a quantized weight gives the tensors that hold its values."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"the parameter {name!r} is no tensor, but {type(tensor)}")
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(
            f"the parameter {name!r} is lazy, and has no values yet. Run the model once first."
        )
    if hasattr(tensor, "placements"):
        raise ValueError(f"the parameter {name!r} is of the subclass DTensor, which is no replica")
    if not hasattr(tensor, "__tensor_flatten__"):
        yield name, tensor
        return
    for part in tensor.__tensor_flatten__()[0]:
        yield from _plain_tensors(name and f"{name}.{part}", getattr(tensor, part))


def named_tensors(params: Parameters) -> list[tuple[str | None, Tensor]]:
    if isinstance(params, Tensor) or not isinstance(params, Iterable):
        raise ValueError(f"params must be a dict or a series of tensors, not {type(params)}")
    items = params.items() if isinstance(params, Mapping) else params
    pairs = (item if isinstance(item, tuple) else (None, item) for item in items)
    return [plain for pair in pairs for plain in _plain_tensors(*pair)]


def broadcast_among(process_set: ProcessSet, params: Parameters, root_rank: int) -> None:
    pairs = named_tensors(params)
    for name, tensor in pairs:  # Before anything is sent, so that the call can be repeated.
        _C.check_broadcast(tensor, name or "")
    handles, errors = [], []
    try:
        for name, tensor in pairs:
            handles.append(broadcast_async_(tensor, root_rank, name, process_set))
    except (ValueError, _C.HorovodInternalError) as error:
        errors.append(error)
    for handle in handles:  # All of them, so that no name stays in use.
        try:
            synchronize(handle)
        except _C.HorovodInternalError as error:
            errors.append(error)
    if errors:
        raise errors[0]
