"""The collectives. All members of the process set must make each call.

Ops pair by name, or without one in call order. A function that ends in "_" works in place. Only
the other blocking ones have gradients. An `_async` form returns a handle for synchronize().
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from halay.common.exceptions import HorovodInternalError as HorovodInternalError
from halay.torch import _C
from halay.torch._job import job

# Horovod has these here too, and other libraries import them from here.
from halay.torch.basics import *  # noqa: F403
from halay.torch.compression import Compression, Compressor
from halay.torch.process_sets import ProcessSet, global_process_set, id_of
from halay.torch.process_sets import add_process_set as add_process_set
from halay.torch.process_sets import remove_process_set as remove_process_set

Average, Sum, Adasum, Min, Max, Product = range(6)

# A blocking op first takes the short way, through one of _C's try_ functions. That gives None
# unless the tensor is contiguous and on the CPU, and neither autograd nor a mode follows it.
_ops = torch.ops.halay
_Tensors = Iterable[Tensor]
_Splits = Tensor | Sequence[int] | None


def _named(collective: str, name: str | None) -> str:
    """As in Horovod, ops of different kinds may have one name. An allreduce's stays as it is."""
    return f"{collective}.{name}" if name else ""


def _reduction(average: bool | None, op: int | None) -> int:
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise ValueError("give op or average, not both")
    if not torch.compiler.is_compiling():
        warnings.warn("average is deprecated; give op=Average or op=Sum", DeprecationWarning, 3)
    return Average if average else Sum


def _scattering(op: int) -> int:
    if op not in (Average, Sum, Min, Max, Product):
        raise _C.UsageError(f"halay: reducescatter has no op {op}")
    return op


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0] * ctx.factor, None


def _scaled(tensor: Tensor, process_set: ProcessSet, power: int) -> Tensor:
    """The custom ops have exact gradients, and some of Horovod's are N**power times those."""
    if not getattr(tensor, "requires_grad", False) or not torch.is_grad_enabled():
        return tensor
    factor = float(process_set.size() or 1) ** power
    return cast(Tensor, _ScaleGradient.apply(tensor, factor))


def _overwrite(tensor: Tensor, result: Tensor) -> Tensor:
    """For a compiled graph, in which an op that writes its input could not be kept in order."""
    tensor.detach().copy_(result)
    return tensor


def _with_rows(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Tensor) and tensor.dim() == 0:
        raise _C.UsageError("halay: allgather: a scalar has no first dimension; use unsqueeze(0)")
    return tensor


def _split_rows(splits: _Splits) -> tuple[list[int], torch.device]:
    if splits is None:
        return [], torch.device("cpu")
    if not isinstance(splits, Tensor):
        rows, device = [int(count) for count in splits], torch.device("cpu")
    elif splits.dim() == 1 and splits.dtype in (torch.int32, torch.int64):
        rows, device = splits.tolist(), splits.device
    else:
        raise ValueError("halay: alltoall's splits must be a list or a 1-D tensor of integers")
    if not rows:  # Which the op would take for equal parts.
        raise ValueError("halay: alltoall's splits are empty; give one for each member")
    return rows, device


def poll(handle: int) -> bool:
    """Whether synchronize() would return at once. Raises ValueError for an unknown handle."""
    return _C.poll(handle)


def synchronize(handle: int) -> Any:
    """Waits for an op, and frees its handle. Gives None for an unknown one.

    The result is a tuple for a grouped op and for an alltoall.
    """
    return _C.synchronize(handle)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    _C.barrier(id_of(process_set))


def join(device: int = -1) -> int:
    """Stands in for this rank in the others' ops until all have called it. Gives the last rank.

    Ranks that joined early then get the weights and state of each DistributedOptimizer.
    """
    optimizers = list(job.optimizers.values())  # None may be collected while it catches up.
    last = _C.join(device if device >= 0 and torch.cuda.is_available() else -1)
    del optimizers
    return last


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Combines the tensors of all ranks, by default to their average."""
    if average is None and compression is Compression.none and not is_dynamo_compiling():
        result = _C.try_allreduce(
            tensor, name, process_set.process_set_id, op, prescale_factor, postscale_factor
        )
        if result is not None:
            return result
    op = _reduction(average, op)
    sent, context = compression.compress(tensor)
    result = _ops.allreduce.default(
        sent, name or "", op, prescale_factor, postscale_factor, 0, id_of(process_set)
    )
    return compression.decompress(result, context)


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    if average is None and not is_dynamo_compiling():
        result = _C.try_allreduce_(
            tensor, name, process_set.process_set_id, op, prescale_factor, postscale_factor
        )
        if result is not None:
            return result
    rest = _reduction(average, op), prescale_factor, postscale_factor, process_set
    if torch.compiler.is_compiling():
        return _overwrite(tensor, allreduce(tensor.detach(), None, name, Compression.none, *rest))
    return cast(Tensor, _C.synchronize(allreduce_async_(tensor, None, name, *rest)))


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    return _C.allreduce(
        tensor,
        False,
        name or "",
        _reduction(average, op),
        prescale_factor,
        postscale_factor,
        id_of(process_set),
    )


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    return _C.allreduce(
        tensor,
        True,
        name or "",
        _reduction(average, op),
        prescale_factor,
        postscale_factor,
        id_of(process_set),
    )


def grouped_allreduce(
    tensors: _Tensors,
    average: bool | None = None,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """Several tensors on one device as one op, which fails as a whole."""
    op, name = _reduction(average, op), _named("grouped_allreduce", name)
    sent = [compression.compress(tensor) for tensor in tensors]
    results = _ops.grouped_allreduce.default(
        [pair[0] for pair in sent],
        name,
        op,
        prescale_factor,
        postscale_factor,
        0,
        id_of(process_set),
    )
    return [compression.decompress(result, sent[i][1]) for i, result in enumerate(results)]


def grouped_allreduce_(
    tensors: _Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> tuple[Tensor, ...]:
    rest = _reduction(average, op), prescale_factor, postscale_factor, process_set
    tensors = tuple(tensors)
    if torch.compiler.is_compiling():
        results = grouped_allreduce(
            [t.detach() for t in tensors], None, name, Compression.none, *rest
        )
        return tuple(_overwrite(tensor, results[i]) for i, tensor in enumerate(tensors))
    _C.synchronize(grouped_allreduce_async_(tensors, None, name, *rest))
    return tensors


def grouped_allreduce_async(
    tensors: _Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    op, name = _reduction(average, op), _named("grouped_allreduce", name)
    return _C.allreduce(
        tuple(tensors), False, name, op, prescale_factor, postscale_factor, id_of(process_set)
    )


def grouped_allreduce_async_(
    tensors: _Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    op, name = _reduction(average, op), _named("grouped_allreduce", name)
    return _C.allreduce(
        tuple(tensors), True, name, op, prescale_factor, postscale_factor, id_of(process_set)
    )


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """For a sparse COO tensor. Gives a function, which waits for the uncoalesced result."""
    handle = _C.sparse_allreduce(tensor, _named("sparse_allreduce", name), op, id_of(process_set))
    return functools.cache(lambda: _C.synchronize(handle))


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Joins the tensors of all ranks along the first dimension, in which they may differ."""
    if not is_dynamo_compiling():
        result = _C.try_allgather(tensor, name, process_set.process_set_id)
        if result is not None:
            return result
    tensor = _scaled(_with_rows(tensor), process_set, -1)
    return cast(
        Tensor, _ops.allgather.default(tensor, _named("allgather", name), id_of(process_set))
    )


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return _C.allgather(_with_rows(tensor), _named("allgather", name), id_of(process_set))


def grouped_allgather(
    tensors: _Tensors, name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Tensor, ...]:
    sent = [_scaled(_with_rows(tensor), process_set, -1) for tensor in tensors]
    name = _named("grouped_allgather", name)
    return tuple(_ops.grouped_allgather.default(sent, name, id_of(process_set)))


def grouped_allgather_async(
    tensors: _Tensors, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    sent = tuple(map(_with_rows, tensors))
    return _C.allgather(sent, _named("grouped_allgather", name), id_of(process_set))


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """The root's tensor. All pass the same shape and dtype. The root is a rank of the whole job."""
    if not is_dynamo_compiling():
        result = _C.try_broadcast(tensor, name, process_set.process_set_id, root_rank)
        if result is not None:
            return result
    tensor, name = _scaled(tensor, process_set, -1), _named("broadcast", name)
    return cast(Tensor, _ops.broadcast.default(tensor, root_rank, name, id_of(process_set)))


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    if not is_dynamo_compiling():
        result = _C.try_broadcast_(tensor, name, process_set.process_set_id, root_rank)
        if result is not None:
            return result
    if torch.compiler.is_compiling():
        return _overwrite(tensor, broadcast(tensor.detach(), root_rank, name, process_set))
    return cast(Tensor, _C.synchronize(broadcast_async_(tensor, root_rank, name, process_set)))


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    return _C.broadcast(tensor, False, _named("broadcast", name), root_rank, id_of(process_set))


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    return _C.broadcast(tensor, True, _named("broadcast", name), root_rank, id_of(process_set))


def alltoall(
    tensor: Tensor,
    splits: _Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[i]` rows to member i, or equally many to each, and joins those that arrive.

    With `splits`, the result is a pair, whose second has the number of rows from each member.
    """
    if splits is None and not is_dynamo_compiling():
        result = _C.try_alltoall(tensor, name, process_set.process_set_id)
        if result is not None:
            return result
    rows, device = _split_rows(splits)
    output, received = _ops.alltoall.default(
        tensor, _named("alltoall", name), rows, id_of(process_set)
    )
    return output if splits is None else (output, received.to(device, torch.int32))


def alltoall_async(
    tensor: Tensor,
    splits: _Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    return _C.alltoall(tensor, _named("alltoall", name), *_split_rows(splits), id_of(process_set))


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """This rank's rows of what allreduce would give. Lower ranks get any rows left over."""
    if compression is Compression.none and not is_dynamo_compiling():
        result = _C.try_reducescatter(
            tensor, name, process_set.process_set_id, op, prescale_factor, postscale_factor
        )
        if result is not None:
            return result
    name = _named("reducescatter", name)
    sent, context = compression.compress(_scaled(tensor, process_set, 1))
    set_id = id_of(process_set)
    result = _ops.reducescatter.default(
        sent, name, _scattering(op), prescale_factor, postscale_factor, 0, set_id
    )
    return compression.decompress(result, context)


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    name, op = _named("reducescatter", name), _scattering(op)
    return _C.reducescatter(
        tensor, False, name, op, prescale_factor, postscale_factor, id_of(process_set)
    )


def grouped_reducescatter(
    tensors: _Tensors,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    name, op = _named("grouped_reducescatter", name), _scattering(op)
    sent = [compression.compress(_scaled(t, process_set, 1)) for t in tensors]
    results = _ops.grouped_reducescatter.default(
        [pair[0] for pair in sent],
        name,
        op,
        prescale_factor,
        postscale_factor,
        0,
        id_of(process_set),
    )
    return [compression.decompress(result, sent[i][1]) for i, result in enumerate(results)]


def grouped_reducescatter_async(
    tensors: _Tensors,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    name, op = _named("grouped_reducescatter", name), _scattering(op)
    return _C.reducescatter(
        tuple(tensors), False, name, op, prescale_factor, postscale_factor, id_of(process_set)
    )
