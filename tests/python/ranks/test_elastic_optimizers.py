"""Optimizers, schedulers and scalers in an elastic state."""

import pytest
import torch
from states import assert_equal, of_root, step
from twins import RANK, Twins

from halay.torch.elastic import TorchState


def addresses(model, optimizer):
    moments = (value for state in optimizer.state.values() for value in state.values())
    return [tensor.data_ptr() for tensor in (*model.state_dict().values(), *moments)]


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.Adam(p, 0.1, amsgrad=True),
        lambda p: torch.optim.AdamW(p, torch.tensor(0.1), fused=True),
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
    ],
)
def test_training_goes_on_from_the_commit_in_the_same_memory(make):
    twins = Twins(make)
    state = TorchState(twins.model, twins.optimizer)
    for _ in range(2):
        twins.train(2)
        state.commit()
        before = addresses(twins.model, twins.optimizer)
        twins.optimizer.param_groups[0]["lr"] *= 3
        twins.optimizer.zero_grad()
        twins.model(torch.randn(5, 4).double()).sum().backward()
        twins.optimizer.step()
        state.restore()
        assert all(parameter.grad is None for parameter in twins.model.parameters())
        state.sync()
        assert addresses(twins.model, twins.optimizer) == before
        twins.train(2)


def test_what_an_optimizer_gained_after_the_commit_is_dropped():
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.Adam([model.weight])
    state = TorchState(model, optimizer)
    optimizer.add_param_group({"params": [model.bias]})
    step(model, optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    state.restore()
    assert not optimizer.state and len(optimizer.param_groups) == 1


def test_the_root_dictates_the_layout():
    model = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    model.register_buffer("queue", torch.zeros(0))
    model.register_buffer("mean", None)
    optimizer = torch.optim.Adam(model.parameters(), 0.1 * (RANK + 1))
    if RANK == 0:
        step(model, optimizer, (1, 3, 4, 4))
        model.queue, model.mean = torch.randn(7), torch.randn(2)
    expected = of_root((model.state_dict(), optimizer.state_dict()["state"]))
    TorchState(model, optimizer).sync()
    assert_equal((model.state_dict(), optimizer.state_dict()["state"]), expected)
    assert optimizer.param_groups[0]["lr"] == 0.1
    assert optimizer.state[model.weight]["exp_avg"].stride() == model.weight.stride()


class Lookahead(torch.optim.SGD):
    slow = 0

    def state_dict(self):
        return {**super().state_dict(), "slow": self.slow}

    def load_state_dict(self, checkpoint):
        self.slow = checkpoint.pop("slow")
        super().load_state_dict(checkpoint)


def test_an_optimizer_with_a_checkpoint_of_its_own():
    model = torch.nn.Linear(4, 2)
    optimizer = Lookahead(model.parameters(), 0.1, momentum=0.9)
    step(model, optimizer)
    optimizer.slow = RANK + 5
    expected = of_root(optimizer.state_dict()["state"])
    state = TorchState(model, optimizer)
    state.sync()
    for _ in range(2):
        step(model, optimizer)
        optimizer.slow = -1
        state.restore()
        assert optimizer.slow == 5
        assert_equal(optimizer.state_dict()["state"], expected)


def test_schedulers_and_scalers():
    def make():
        model = torch.nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        schedulers = torch.optim.lr_scheduler
        parts = [schedulers.LambdaLR(optimizer, lambda n: n + 1), schedulers.StepLR(optimizer, 2)]
        scheduler = schedulers.SequentialLR(optimizer, parts, [3])
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        return TorchState(model, optimizer, scheduler=scheduler, scaler=scaler)

    def train(state, steps):
        seen = []
        for _ in range(steps):
            state.scaler.scale(state.model(torch.ones(4)).sum()).backward()
            state.scaler.step(state.optimizer)
            state.scaler.update()
            state.scheduler.step()
            seen.append((state.optimizer.param_groups[0]["lr"], state.scaler.get_scale()))
        return seen

    expected = train(make(), 8)
    state = make()
    train(state, 3 if RANK == 0 else RANK - 1)
    state.sync()
    for _ in range(2):
        assert train(state, 5) == expected[3:]
        state.scaler.unscale_(state.optimizer)
        state.restore()
