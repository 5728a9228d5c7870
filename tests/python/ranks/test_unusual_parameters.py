"""Parameters that are lazy, resized, swapped or of a subclass, against one process."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from twins import RANK, SIZE, Twins, several

import halay.torch as hvd


class Scaled(torch.Tensor):
    """Like a quantized weight, it has no storage, and keeps its values in two other tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, scale):
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)
        tensor.values_, tensor.scale = values, scale
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            return cls(args[0].values_, args[0].scale)
        args, kwargs = tree_map_only(cls, lambda t: t.values_ * t.scale, (args, kwargs or {}))
        return op(*args, **kwargs)


class Flattenable(Scaled):
    def __tensor_flatten__(self):
        return ["values_", "scale"], None


def test_a_frozen_subclass_may_be_among_the_parameters():
    twins = Twins(wrap=False)
    for model in twins.model, twins.reference:
        values = model[0].weight.detach()
        model[0].weight = nn.Parameter(Scaled(values, torch.tensor(2.0)), requires_grad=False)
    twins.inner, twins.plain = (
        torch.optim.Adam(m.parameters(), 0.1) for m in (twins.model, twins.reference)
    )
    twins.wrap()
    twins.check = lambda: assert_close(twins.model[2].weight, twins.reference[2].weight)
    twins.train()


def test_a_subclass_is_broadcast_through_its_parts_or_refused():
    weight = Flattenable(torch.full((3,), float(RANK)), torch.tensor(RANK + 1.0))
    hvd.broadcast_parameters({"weight": weight}, SIZE - 1)
    assert (weight.values_.tolist(), weight.scale.item()) == ([SIZE - 1] * 3, SIZE)
    opaque = Scaled(torch.ones(3), torch.tensor(1.0))
    for op in hvd.allreduce_, hvd.allgather_async, lambda t: hvd.broadcast_parameters([t], 0):
        with pytest.raises(ValueError, match="subclass"):
            op(opaque)


def test_lazy_parameters_are_refused_until_they_have_values():
    model = nn.Sequential(nn.Linear(2, 3), nn.LazyBatchNorm1d(), nn.LazyLinear(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
    if RANK == SIZE - 1:
        with pytest.raises(ValueError, match=r"'1\.weight' is lazy"):
            hvd.broadcast_parameters(model.state_dict(), 0)
    model(torch.randn(4, 2))
    hvd.broadcast_parameters(model.state_dict(), 0)
    before = model[2].weight.clone()
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 2)).square().mean().backward()
        optimizer.step()
    hvd.check_replicas(model)
    assert not model[2].weight.equal(before)


@pytest.mark.parametrize("change", ["swap", "dtype", "layout", "replace"])
def test_parameters_may_change_between_steps(change):
    twins = Twins(lambda p: torch.optim.SGD(p, 0.1))
    twins.train()
    for model, optimizer in (twins.model, twins.optimizer), (twins.reference, twins.plain):
        optimizer.zero_grad()
        layer = model[0]
        if change == "swap":
            torch.utils.swap_tensors(layer.weight, nn.Parameter(layer.weight.detach() * 2))
        elif change == "dtype":
            model.float().double()
        elif change == "layout":
            layer.weight.data = layer.weight.data.t().contiguous().t()
        else:
            optimizer.param_groups[0]["params"][0] = layer.weight = nn.Parameter(layer.weight + 1)
    twins.train()


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs torch 2.10")
def test_a_rank_without_a_gradient_gets_one_of_the_grad_dtype():
    weight = nn.Parameter(torch.zeros(2, dtype=torch.bfloat16))
    weight.grad_dtype = torch.float32
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 0), op=hvd.Sum)
    for user in range(SIZE + 1):
        optimizer.zero_grad()
        if user % SIZE == RANK:
            (weight.float() * 3).sum().backward()
        optimizer.synchronize()
        assert_close(weight.grad, torch.full((2,), 3.0))


@pytest.mark.parametrize("alias", [torch.from_dlpack, lambda t: torch.from_numpy(t.numpy())])
def test_an_alias_of_a_gradient_shows_the_average(alias):
    weight = nn.Parameter(torch.zeros(500))
    weight.grad = torch.zeros(500)
    view = alias(weight.grad)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), op=hvd.Sum)
    for step in range(5):
        optimizer.zero_grad(set_to_none=False)
        (weight * (RANK + step)).sum().backward()
        optimizer.step()
        assert view.eq(sum(range(step, step + SIZE))).all()


@several
def test_ddp_around_the_same_parameters_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = hvd.broadcast_object(f"file://{tmp_path}/store")
    torch.distributed.init_process_group("gloo", store, rank=RANK, world_size=SIZE)
    twins = Twins()
    with pytest.raises(hvd.UsageError, match="DistributedDataParallel"):
        twins.train(forward=nn.parallel.DistributedDataParallel(twins.model))
    hvd.barrier()
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("alias", [torch.from_dlpack, lambda t: torch.from_numpy(t.numpy())])
def test_an_edit_through_an_earlier_alias_is_refused_where_it_would_be_lost(alias):
    if hvd.local_size() == SIZE:
        pytest.skip("only between hosts does every gradient leave early")
    weight = nn.Parameter(torch.zeros(5))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))
    weight.sum().backward()
    optimizer.step()
    view = alias(weight.grad)
    weight.sum().backward()
    view *= 0.5
    with pytest.raises(hvd.UsageError, match="was edited"):
        optimizer.step()
