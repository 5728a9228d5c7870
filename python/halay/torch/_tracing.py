"""What torch.compile must know about the custom ops, besides their Meta kernels."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

from halay._imports import after_import
from halay.torch import _C  # noqa: F401  (It registers the ops.)
from halay.torch.process_sets import size_of


def _with_unknown_rows(tensor: Tensor) -> Tensor:
    if tensor.dim() == 0:
        raise ValueError("halay: a scalar has no first dimension; use unsqueeze(0)")
    return tensor.new_empty((torch.library.get_ctx().new_dynamic_size(), *tensor.shape[1:]))


def _allgather(tensor: Tensor, name: str = "", process_set: int = 0) -> Tensor:
    return _with_unknown_rows(tensor)


def _grouped(tensors: Sequence[Tensor], name: str = "", process_set: int = 0) -> list[Tensor]:
    return [_with_unknown_rows(tensor) for tensor in tensors]


def _alltoall(
    tensor: Tensor, name: str = "", splits: Sequence[int] = (), process_set: int = 0
) -> tuple[Tensor, Tensor]:
    received = tensor.new_empty(size_of(process_set), dtype=torch.int64, device="cpu")
    return _with_unknown_rows(tensor), received


# Other ranks wait for an op also where this rank's graph does not use its result, so the compiler
# must neither drop, merge nor reorder them.
for _name in "allreduce", "reducescatter":
    _register_effectful_op(f"halay::grouped_{_name}", _EffectType.ORDERED)
for _name in "allreduce", "reducescatter", "broadcast", "_adjoint":
    _register_effectful_op(f"halay::{_name}", _EffectType.ORDERED)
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
