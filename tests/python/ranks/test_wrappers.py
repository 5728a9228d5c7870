"""Optimizers inside and around the DistributedOptimizer, compressors, and replicas that part."""

import contextlib
import copy
import typing

import pytest
import torch
from torch.testing import assert_close
from twins import RANK, SIZE, Twins, several

import halay.torch as hvd


class Delegating:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class SharingGroups(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner

    def step(self):
        self.inner.step()


class Derived(Delegating):
    """Takes the class and the attributes of what it wraps, as Lightning's does."""

    def __init__(self, inner):
        self.inner = inner
        self.__class__ = type("Derived", (Derived, type(inner)), {})
        self.__dict__.update(vars(inner))

    def step(self):
        self.inner.step()


@pytest.mark.parametrize("wrapper", [Delegating, SharingGroups, Derived])
def test_a_grad_scaler_finds_the_optimizer_inside_a_wrapper(wrapper):
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = wrapper(hvd.DistributedOptimizer(torch.optim.SGD([weight], 1)))
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    for step in range(4):
        optimizer.zero_grad()
        factor = float("inf") if (step, RANK) == (1, SIZE - 1) else RANK + 1
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight[0].item(), scaler.get_scale()) == (-1.5 * (SIZE + 1), 4)


def test_a_grad_scaler_averages_unseen_gradients_after_a_skipped_step():
    weight = torch.nn.Parameter(torch.zeros(1))
    weight.grad = torch.zeros(1)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    for value in float("inf"), RANK + 1.0:
        weight.grad.copy_(scaler.scale(torch.tensor([value])))  # As a CUDA graph's replay does.
        scaler.step(optimizer)
        scaler.update()
    assert weight.item() == -(SIZE + 1) / 2


def test_a_runtime_protocol_sees_the_attributes():
    @typing.runtime_checkable
    class Optimizable(typing.Protocol):
        param_groups: list
        defaults: dict
        state: dict

    assert isinstance(Twins().optimizer, Optimizable)


class Warming(torch.optim.SGD):
    """Only its state_dict() shows its count."""

    count = 0

    def step(self):
        self.count += 1
        self.param_groups[0]["lr"] = 0.01 * self.count
        super().step()

    def state_dict(self):
        return super().state_dict() | {"count": torch.tensor(self.count)}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.count = int(saved["count"])


STATEFUL = [lambda p: Warming(p, momentum=0.9), lambda p: SharingGroups(torch.optim.Adam(p, 0.1))]


@pytest.mark.parametrize("make", STATEFUL)
def test_hidden_state_is_broadcast(make):
    twins, root = Twins(make, wrap=False), SIZE - 1
    twins.step_alone(root, steps=3)
    twins.wrap_and_broadcast(root)
    twins.train()


def test_a_state_that_cannot_be_saved_is_an_error_on_all_ranks():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1)
    optimizer.state["generator"] = (step for step in range(3))
    with pytest.raises(ValueError, match=r"cannot be saved.*generator"):
        hvd.broadcast_optimizer_state(optimizer, 0)


@pytest.mark.parametrize("make", STATEFUL)
def test_ranks_that_join_early_are_brought_up_to_date(make):
    twins = Twins(make)
    for step in range(SIZE):
        own, joint = twins.batch()
        twins.plain.zero_grad()
        (twins.reference(joint[step:]).square().mean() * (SIZE - step) / SIZE).backward()
        twins.plain.step()
        if step <= RANK:
            twins.optimizer.zero_grad()
            twins.model(own).square().mean().backward()
            twins.optimizer.step()
    hvd.join()
    twins.train()


class Negating(hvd.compression.Compressor):
    compress = staticmethod(lambda tensor: (-tensor.flatten(), tensor.shape))
    decompress = staticmethod(lambda tensor, shape: -tensor.view(shape))


@pytest.mark.parametrize("op", [hvd.Sum, hvd.Average])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_compressor_takes_kept_and_sparse_gradients(op, sparse):
    torch.manual_seed(0)
    table = torch.nn.Embedding(SIZE + 3, 2, sparse=sparse).double()
    twin = copy.deepcopy(table)
    sgd, plain = (torch.optim.SGD(each.parameters(), 0.1) for each in (table, twin))
    optimizer = hvd.DistributedOptimizer(sgd, compression=Negating, op=op)
    for step in range(3):
        users = [rank for rank in range(SIZE) if rank != step - 1]
        if RANK in users:
            table(torch.tensor([RANK + step])).square().sum().backward()
        loss = twin(torch.tensor(users, dtype=torch.long) + step).square().sum()
        (loss / (SIZE if op == hvd.Average else 1)).backward()
        optimizer.step()
        plain.step()
        assert table.weight.grad.is_sparse == sparse
    assert_close(table.weight, twin.weight)


@several
@pytest.mark.parametrize("check", [True, False])
def test_unequal_learning_rates_are_an_error_unless_the_check_is_off(check):
    twins = Twins(check_replicas=check)
    twins.train()
    twins.optimizer.param_groups[0]["lr"] = 0.02 if RANK == 1 else 0.01
    twins.check = lambda: None
    if check:
        with pytest.raises(hvd.HorovodInternalError, match=r"(?s)rank 1 is.*learning rate.*0\.02"):
            twins.train(20)
    else:
        twins.train(20)
    with pytest.raises(hvd.HorovodInternalError, match=r'first in "0\.weight"'):
        hvd.check_replicas(twins.model)


@several
def test_a_loop_that_never_averages_is_stopped():
    twins = Twins()
    with pytest.raises(hvd.HorovodInternalError, match="No gradient has been averaged"):
        for _ in range(20):
            twins.inner.zero_grad()
            twins.losses()[0].backward()
            twins.inner.step()
            hvd.allreduce(torch.ones(1))  # So no rank is far ahead when the answer comes.


@pytest.mark.parametrize("width", range(1, 7))
def test_optimizers_that_share_weights_catch_up_from_one_rank(width):
    weight = torch.nn.Parameter(torch.zeros(width))
    often, rarely = (
        hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), op=hvd.Sum) for _ in "ab"
    )
    steps = [2, 4, 5][-SIZE:]
    for step in range(steps[RANK]):
        often.zero_grad()
        weight.sum().backward()
        for optimizer in (often, rarely)[: 1 + step % 2]:
            optimizer.step()
    with torch.inference_mode():
        hvd.join()
    assert weight.eq(-sum(count + count // 2 for count in steps)).all()


def test_a_grad_scaler_and_a_fresh_state_catch_up():
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam([weight], 0.1))
    scaler = torch.amp.GradScaler("cpu", init_scale=64)

    def step(factor):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()

    for factor in [float("inf"), float("inf"), 1][: 3 if RANK == SIZE - 1 else 1]:
        step(factor)
    with torch.inference_mode():
        hvd.join()
    step(RANK + 1)
    assert scaler.get_scale() == 16
    hvd.check_replicas([weight])


def test_a_closure_may_have_a_loss_on_some_ranks_only():
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), op=hvd.Sum)

    def closure():
        (loss := weight.sum() + 7).backward()
        return loss

    loss = optimizer.step(closure if RANK == 0 else lambda: None)
    assert (loss.item() if RANK == 0 else loss, weight.item()) == (7 if RANK == 0 else None, -1)


@several
@pytest.mark.parametrize("restores", [True, False])
def test_weights_may_differ_in_synchronize_if_they_agree_again_in_the_step(restores):
    weight = torch.nn.Parameter(torch.zeros(5000))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))
    refusal = pytest.raises(hvd.HorovodInternalError, match="replicas differ")
    with contextlib.nullcontext() if restores else refusal:
        for _ in range(6 if restores else 2):
            optimizer.zero_grad()
            weight.data[4321] += RANK
            weight.sum().backward()
            optimizer.synchronize()
            weight.data[4321] -= RANK if restores else 0
            with optimizer.skip_synchronize():
                optimizer.step()


def test_an_idle_optimizer_suspects_nothing_in_uneven_accumulation():
    twins = Twins(lambda p: torch.optim.SGD(p, 0.1))
    active = hvd.DistributedOptimizer(torch.optim.SGD(twins.model.parameters(), 0.1))
    for step in range(2 * SIZE):
        active.zero_grad()
        for _ in range(20 if step % SIZE == RANK else 2):
            twins.losses()[0].backward()
        active.step()
    hvd.check_replicas(twins.model)
