"""What torch.compile must know about the custom ops, besides their Meta kernels."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch._subclasses.fake_tensor import FakeTensorMode

from halay._imports import after_import
from halay.torch import _C  # noqa: F401  (It registers the ops.)
from halay.torch._job import place
from halay.torch.process_sets import _registered, size_of

_TAG = "|halay "


def _with_unknown_rows(tensor: Tensor) -> Tensor:
    if tensor.dim() == 0:
        raise ValueError("halay: a scalar has no first dimension; use unsqueeze(0)")
    return tensor.new_empty((torch.library.get_ctx().new_dynamic_size(), *tensor.shape[1:]))


def _trace_again_after_change(set_id: int) -> None:
    """For a shape that follows from the set's size or from this rank, which a new round changes."""
    translators: Any = sys.modules.get("torch._dynamo.symbolic_convert")
    frame = translators and getattr(translators.tls, "current_tx", None)
    if frame is None or torch._guards.TracingContext.try_get() is None:
        return
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, DictGetItemSource

    module = frame.import_source("halay.torch.process_sets")
    ranks = AttrSource(DictGetItemSource(AttrSource(module, "_registered"), set_id), "ranks")
    rank = AttrSource(AttrSource(AttrSource(module, "job"), "place"), "rank")
    install_guard(*(source.make_guard(GuardBuilder.EQUALS_MATCH) for source in (ranks, rank)))

    # The caches on disk know a graph by its code and inputs, which show nothing of the job either.
    config: Any = torch.compiler.config
    of_user = config.cache_key_tag.partition(_TAG)[0]
    sets = {number: each.ranks for number, each in _registered.items()}
    config.cache_key_tag = f"{of_user}{_TAG}{place().rank} {sets}"


def _scatter(mode: FakeTensorMode, op: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Stands before the Meta kernel."""
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    results = mode.__torch_dispatch__(op, types, args, kwargs)
    _trace_again_after_change(given.get("process_set", 0))
    return results


def _allgather(tensor: Tensor, name: str = "", process_set: int = 0) -> Tensor:
    return _with_unknown_rows(tensor)


def _grouped(tensors: Sequence[Tensor], name: str = "", process_set: int = 0) -> list[Tensor]:
    return [_with_unknown_rows(tensor) for tensor in tensors]


def _alltoall(
    tensor: Tensor, name: str = "", splits: Sequence[int] = (), process_set: int = 0
) -> tuple[Tensor, Tensor]:
    received = tensor.new_empty(size_of(process_set), dtype=torch.int64, device="cpu")
    _trace_again_after_change(process_set)
    return _with_unknown_rows(tensor), received


# Other ranks wait for an op also where this rank's graph does not use its result, so the compiler
# must neither drop, merge nor reorder them.
for _name in "allreduce", "reducescatter":
    _register_effectful_op(f"halay::grouped_{_name}", _EffectType.ORDERED)
for _name in "allreduce", "reducescatter", "broadcast", "_adjoint":
    _register_effectful_op(f"halay::{_name}", _EffectType.ORDERED)
for _name in "reducescatter", "grouped_reducescatter":
    torch.library.register_torch_dispatch(f"halay::{_name}", FakeTensorMode, _scatter)
# Inductor fails on an ordered op with an unknown size, so these are only kept.
for _name, _fake in (
    ("allgather", _allgather),
    ("grouped_allgather", _grouped),
    ("alltoall", _alltoall),
):
    torch.library.register_fake(f"halay::{_name}", _fake)
    torch.fx.node.has_side_effect(getattr(torch.ops.halay, _name).default)


def _keep_ordered_ops_out_of_cuda_graphs() -> None:
    """From torch 2.11 on, Inductor misses the tag cudagraph_unsafe on an op that is ordered.

    It looks at the graph's node, whose target is then with_effects.
    """
    utils: Any = sys.modules["torch._inductor.utils"]
    is_unsafe = getattr(utils, "is_cudagraph_unsafe_fx_node", None)
    if is_unsafe is None:
        return

    def is_unsafe_or_collective(node: torch.fx.Node) -> bool:
        is_ordered = node.target is torch.ops.higher_order.with_effects
        return (is_ordered and getattr(node.args[1], "namespace", "") == "halay") or is_unsafe(node)

    utils.is_cudagraph_unsafe_fx_node = is_unsafe_or_collective


after_import("torch._inductor.utils", _keep_ordered_ops_out_of_cuda_graphs)
