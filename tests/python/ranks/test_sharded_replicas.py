"""A sharded update mixes what the ranks have, so it must not hide that they differ."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from test_sharded import OPTIMIZERS, backward, sharded
from torch import nn, optim
from twins import RANK, SIZE, several

import halay.torch as hvd

pytestmark = several
WAYS = ["step", "clip", "scaler"]


def train(model, optimizer, way, steps, scaler=None, limit=1.0):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=way == "scaler")
    for _ in range(steps):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(3, 16) + RANK).square().mean()).backward()
        if way == "clip":
            optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), limit)
        with optimizer.skip_synchronize() if way == "clip" else contextlib.nullcontext():
            scaler.step(optimizer)
        scaler.update()


def deep(name="SGD", **options):
    torch.manual_seed(0)
    model = nn.Sequential(*[nn.Linear(16, 16) for _ in range(10)])
    inner = OPTIMIZERS[name](model.parameters())
    return model, hvd.DistributedOptimizer(inner, model.named_parameters(), sharded=True, **options)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("steps", [0, 3])
def test_a_layer_that_one_rank_has_loaded_is_not_mixed_in(way, steps):
    model, optimizer = deep()
    train(model, optimizer, way, steps)
    if RANK == 0:
        nn.init.constant_(model[8].weight, 0.25)
    before = copy.deepcopy(model.state_dict())
    for _ in range(2):
        with pytest.raises(hvd.HorovodInternalError, match=r"8\.weight"):
            train(model, optimizer, way, 1)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    hvd.broadcast_parameters(model.state_dict(), 0)
    train(model, optimizer, way, 3)
    hvd.check_replicas(model)


def test_a_write_on_one_rank_is_found_among_regular_ones_and_after_synchronize():
    model, optimizer = deep()
    for _ in range(8):
        train(model, optimizer, "clip", 1)
        model.load_state_dict(copy.deepcopy(model.state_dict()))
    train(model, optimizer, "clip", 1)
    optimizer.synchronize()
    if RANK == 0:
        nn.init.constant_(model[8].weight, 0.25)
    with pytest.raises(hvd.HorovodInternalError, match=r"8\.weight"), optimizer.skip_synchronize():
        optimizer.step()


def test_weights_may_differ_until_the_update():
    twins = sharded()
    for step in range(6):
        backward(twins)
        bias = twins.model[0].bias
        with torch.no_grad():
            bias += RANK * (step % 2)
            twins.optimizer.synchronize()
            bias -= RANK * (step % 2)
        with twins.optimizer.skip_synchronize():
            twins.optimizer.step()
        twins.plain.step()
    twins.check()


def test_clipping_that_differs_is_an_error_unless_the_check_is_off():
    with pytest.raises(hvd.HorovodInternalError, match="clip or edit them alike"):
        train(*deep(), "clip", 2, limit=0.01 * (RANK + 1))
    model, optimizer = deep(check_replicas=False)
    train(model, optimizer, "clip", 2, limit=0.01 * (RANK + 1))
    hvd.check_replicas(model)


@pytest.mark.parametrize("name", ["SGD", "AdamW-fused"])
def test_loss_scales_that_differ_are_an_error(name):
    scaler = torch.amp.GradScaler("cpu", init_scale=8 if RANK == 0 else 64)
    with pytest.raises(hvd.HorovodInternalError, match="loss_scale=64"):
        train(*deep(name), "scaler", 1, scaler)


@pytest.mark.parametrize("way", ["scaler", "clip"])
def test_a_rank_that_joins_before_its_first_step_gets_the_loss_scale(way):
    model, optimizer = deep()
    scaler = torch.amp.GradScaler("cpu", init_scale=2, growth_interval=2)
    for steps in 4 * (RANK > 0), 2:
        train(model, optimizer, way, steps, scaler)
        hvd.join()
    assert scaler.get_scale() == 16


@pytest.mark.parametrize("name", ["Adagrad", "AdamW", "SGD-nesterov"])
def test_whole_states_that_differ_are_an_error(name):
    twins = sharded(OPTIMIZERS[name])
    twins.train()
    earlier = copy.deepcopy(twins.plain.state_dict())
    twins.train()
    present = copy.deepcopy(twins.plain.state_dict())
    twins.optimizer.load_state_dict(earlier if RANK == SIZE - 1 else present)
    twins.model(torch.ones(4, dtype=torch.float64)).sum().backward()
    with pytest.raises(hvd.HorovodInternalError, match="only some ranks have loaded"):
        twins.optimizer.step()
    hvd.broadcast_optimizer_state(twins.optimizer, 0)
    twins.train()


@pytest.mark.filterwarnings("ignore:optimizer.step.. was called without")
@pytest.mark.parametrize("skips_synchronize", [False, True])
def test_a_step_that_one_rank_leaves_out_is_an_error(skips_synchronize):
    twins = sharded()
    twins.train()
    optimizer = twins.optimizer

    def loop():
        for step in range(3):
            optimizer.zero_grad()
            twins.losses()[0].backward()
            optimizer.synchronize()
            if (RANK, step) != (1, 1):
                with (
                    optimizer.skip_synchronize() if skips_synchronize else contextlib.nullcontext()
                ):
                    optimizer.step()

    with pytest.raises(hvd.HorovodInternalError, match="Skip a step on all ranks"):
        loop()


def test_an_object_among_the_options_is_no_difference():
    def make(parameters):
        optimizer = optim.AdamW(parameters)
        optimizer.defaults["schedule"] = optimizer.param_groups[0]["schedule"] = lambda _: 1
        return optimizer

    sharded(make).train()


def test_weights_that_differ_are_noticed():
    twins = sharded()
    with torch.no_grad():
        twins.model[0].weight += RANK
    with pytest.raises(hvd.HorovodInternalError, match="0.weight"):
        twins.train()


def test_a_state_that_one_rank_alone_has_loaded_is_an_error():
    twins = sharded()
    twins.train()
    if RANK == 0:
        twins.optimizer.load_state_dict(twins.optimizer.state_dict())
    twins.model(torch.ones(4, dtype=torch.float64)).sum().backward()
    with pytest.raises(hvd.HorovodInternalError, match="only some ranks have loaded"):
        twins.optimizer.step()
    twins.check()
    hvd.broadcast_optimizer_state(twins.optimizer, 0)
    twins.train()


@pytest.mark.parametrize("option", ["lr", "weight_decay"])
@pytest.mark.parametrize("kind", [float, np.float32, torch.tensor])
def test_options_that_differ_are_an_error(option, kind):
    twins = sharded()
    twins.train()
    twins.optimizer.param_groups[0][option] = kind(0.01 * (RANK + 1))
    backward(twins)
    with pytest.raises(hvd.HorovodInternalError, match=rf"{option}=0\.02"):
        twins.optimizer.step()
    twins.check()
