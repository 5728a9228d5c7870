"""What a commit may not do: allocate, or wait for a GPU."""

import copy

import pytest
import torch
from states import assert_equal, step
from twins import RANK, SIZE

import halay.torch as hvd
from halay.torch.elastic import TorchState


def test_a_commit_allocates_no_tensor_after_the_first():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    state = TorchState(model, optimizer, scheduler=scheduler, loss=torch.zeros(3), history=[])

    def allocations():
        step(model, optimizer)
        scheduler.step()
        state.loss = state.loss + 1
        state.history.append(1)
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            state.commit()
        return sum(event.self_cpu_memory_usage > 0 for event in profile.function_events)

    assert allocations() > 0  # Adam's moments have appeared.
    assert [allocations(), allocations()] == [0, 0]


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_a_commit_and_a_restore_do_not_wait_for_the_device(kind):
    if kind == "cuda" and torch.cuda.device_count() < SIZE:
        pytest.skip("needs a GPU for each rank")
    device = hvd.device() if kind == "cuda" else torch.device("cpu")
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).to(device)
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler(kind)
    noise = torch.Generator(device).manual_seed(RANK)
    state = TorchState(
        model, optimizer, scaler=scaler, noise=noise, total=torch.zeros(4).to(device)
    )

    def train():
        optimizer.zero_grad()
        output = model(torch.randn(5, 4, generator=noise, device=device))
        scaler.scale(output[0].square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        state.total += output[0].detach()
        return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"], state.total))

    def without_waits(action):
        if kind == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        try:
            action()
        finally:
            if kind == "cuda":
                torch.cuda.set_sync_debug_mode("default")

    train()
    state.sync()
    train()
    without_waits(state.commit)
    expected = train()
    without_waits(state.restore)
    assert_equal(train(), expected)
