"""PowerSGD under a GradScaler."""

import pytest
import torch
import torch.utils.checkpoint
from test_power_sgd import Pair, compressed, held_back, momentum
from torch import nn
from torch.testing import assert_close
from twins import RANK, SIZE, several

import halay.torch as hvd

pytestmark = several


@pytest.mark.parametrize("way", ["plain", "fused", "synchronize first", "synchronize last"])
def test_the_error_outlasts_overflows_and_changes_of_the_loss_scale(way):
    pair = Pair(fused=way == "fused")
    scaler = torch.amp.GradScaler("cpu", init_scale=64, growth_factor=8, growth_interval=2)
    for step in range(8):
        if step in (2, 5):
            pair.optimizer.zero_grad()
            loss = pair.model(torch.ones(1, 3, 4, 4)).sum()
            if RANK == 1:
                loss = (
                    loss
                    + float("inf")
                    * pair.model[3].get_parameter("weight" if step == 2 else "bias").sum()
                )
        else:
            (loss,) = pair.step_twin()
        scaler.scale(loss).backward()
        if way == "synchronize first":
            pair.optimizer.synchronize()
            with pair.optimizer.skip_synchronize():
                scaler.step(pair.optimizer)
        else:
            if way == "synchronize last":
                scaler.unscale_(pair.optimizer)
                pair.optimizer.synchronize()
            scaler.step(pair.optimizer)
        scaler.update()
    assert scaler.get_scale() == 64 * 8**3 / 4
    pair.check()
    pair.train(2)  # Without the scaler.


def step_as_horovod_does(pair, scaler, scale=None):
    (loss,) = pair.step_twin()
    (scale or scaler.scale)(loss).backward()
    pair.optimizer.synchronize()
    with pair.optimizer.skip_synchronize():
        scaler.step(pair.optimizer)
    scaler.update()


@pytest.mark.parametrize("way", ["compiled", "with plain steps", "beside another", "resumed"])
def test_a_synchronize_before_the_scaler_has_the_right_scale(way):
    pair = Pair()
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    other = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    scale = torch.compile(lambda loss: scaler.scale(loss), backend="eager")
    for _ in range(4):
        if way == "beside another":
            other.scale(pair.model(torch.ones(1, 3, 4, 4)).sum()).backward()
        step_as_horovod_does(pair, scaler, scale if way == "compiled" else None)
        if way == "with plain steps":
            step_as_horovod_does(pair, torch.amp.GradScaler("cpu", enabled=False))
        if way == "resumed":
            checkpoint = pair.optimizer.state_dict()
            pair.optimizer = compressed(momentum(pair.model))
            pair.optimizer.load_state_dict(checkpoint)
            scaler = torch.amp.GradScaler("cpu", init_scale=8)
    pair.check()


def test_a_synchronize_finds_which_scaler_has_scaled_its_gradients():
    pair, unscaled = Pair(), Pair()
    first, second = (torch.amp.GradScaler("cpu", init_scale=scale) for scale in (2.0**16, 4.0))
    none = torch.amp.GradScaler("cpu", enabled=False)
    other = nn.Parameter(torch.ones(3))
    for scaler in none, first, first, none, first, second, second, none, none, first:
        for each in first, second:
            each.scale(other.sum()).backward()
        step_as_horovod_does(pair, scaler)
        step_as_horovod_does(unscaled, none)
    assert_close(pair.model.state_dict(), unscaled.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("way", ["reentrant", "assigned", "no batch", "no batch, model clears"])
def test_a_pass_that_has_been_cleared_does_not_decide_the_scale(way):
    def train(is_enabled):
        torch.manual_seed(0)
        model = nn.Linear(24, 24)
        optimizer, data = compressed(momentum(model)), torch.Generator().manual_seed(RANK)
        own, other = (torch.amp.GradScaler("cpu", s, enabled=is_enabled) for s in (4.0, 1024.0))
        for step in range(6):
            rows = torch.randn(6, 24, generator=data).requires_grad_()
            other.scale(model(rows).sum()).backward()  # As a generator's loss in a GAN does.
            (model if "model" in way else optimizer).zero_grad()
            scaler = own if step < 4 else torch.amp.GradScaler("cpu", enabled=False)
            result = torch.utils.checkpoint.checkpoint(
                model, rows, use_reentrant=way == "reentrant"
            )
            loss = scaler.scale(result.square().mean())
            if way == "assigned":
                model.weight.grad, model.bias.grad = torch.autograd.grad(
                    loss, [*model.parameters()]
                )
            elif way == "reentrant" or RANK != 1 or step not in (2, 4):
                loss.backward()
            optimizer.synchronize()
            with optimizer.skip_synchronize():
                scaler.step(optimizer)
            scaler.update()
        return model.state_dict()

    assert_close(train(True), train(False), atol=0, rtol=0)


def test_a_backward_pass_in_two_parts_keeps_the_error():
    weight = nn.Parameter(torch.zeros(30, 40))
    optimizer = compressed(torch.optim.SGD([weight], 1), op=hvd.Sum)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(6):
        if step == 2:  # By now it has seen that such a pass is scaled.
            given = (held_back(optimizer, 0) - weight.detach()) / SIZE
        optimizer.zero_grad()
        middle = weight * (gradient := torch.randn(30, 40))
        middle.backward(torch.autograd.grad(scaler.scale(middle.sum()), middle))
        optimizer.synchronize()
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()
        if step >= 2:
            given += gradient
    total = held_back(optimizer, 0) - weight.detach()
    assert_close(total, hvd.allreduce(given, op=hvd.Sum), atol=1e-4, rtol=0)


def test_a_rank_without_a_loss_takes_the_scale_of_the_others():
    weight = nn.Parameter(torch.zeros(30, 40))
    optimizer = compressed(torch.optim.SGD([weight], 1), op=hvd.Sum)
    scaler, given = torch.amp.GradScaler("cpu"), torch.zeros(30, 40)
    for step in range(4):
        optimizer.zero_grad()
        if step == 0 or RANK > 0:
            given += (gradient := torch.randn(30, 40))
            scaler.scale((weight * gradient).sum()).backward()
        optimizer.synchronize()
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()
    total = held_back(optimizer, 0) - weight.detach()
    assert_close(total, hvd.allreduce(given, op=hvd.Sum), atol=1e-4, rtol=0)


def test_synchronize_averages_after_an_overflow_with_two_optimizers():
    layers = [nn.Linear(20, 20) for _ in range(2)]
    hvd.broadcast_parameters(nn.ModuleList(layers).state_dict(), 0)
    optimizers = [compressed(momentum(layer)) for layer in layers]
    scaler = torch.amp.GradScaler("cpu")
    for size in 1, float("inf"), 1:
        for layer, optimizer in zip(layers, optimizers, strict=True):
            layer.zero_grad()
            scaler.scale(layer(size * torch.randn(20)).sum()).backward()
            optimizer.synchronize()
            gradient = layer.weight.grad
            assert_close(gradient, hvd.broadcast(gradient, 0), equal_nan=True)
            with optimizer.skip_synchronize():
                scaler.step(optimizer)
        scaler.update()
