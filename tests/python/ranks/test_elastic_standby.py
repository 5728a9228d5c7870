"""The memory that a newcomer sets aside before it joins."""

import pytest
import torch
from states import assert_equal, of_root, step
from torch import optim
from twins import RANK, several

from halay.torch import _C
from halay.torch.elastic import TorchState


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {}),
        (optim.SGD, {"momentum": 0.9}),
        (optim.AdamW, {}),
        (optim.Adam, {"amsgrad": True}),
        (optim.RMSprop, {"momentum": 0.9, "centered": True}),
        (optim.Adadelta, {}),
        (optim.Adagrad, {}),
    ],
)
def test_it_is_twice_what_the_first_step_adds(kind, options, monkeypatch):
    model = torch.nn.Linear(4, 3)
    model.bias.requires_grad_(False)
    optimizer = kind(model.parameters(), **options)

    def sizes():
        return [t.nbytes for each in optimizer.state.values() for t in each.values() if t.dim() > 0]

    reserved, before = [], sizes()
    monkeypatch.setattr(_C, "current_round", lambda: 0)
    monkeypatch.setattr(_C, "keep_spare_memory", reserved.extend)
    TorchState(model, optimizer).save()
    step(model, optimizer)
    assert reserved == 2 * sizes()[len(before) :]


@several
@pytest.mark.parametrize("is_freed", [False, True])
def test_the_sync_and_the_first_save_use_it(is_freed, monkeypatch):
    model = torch.nn.Linear(300, 40)
    optimizer = optim.Adam(model.parameters())
    state = TorchState(model, optimizer)
    if RANK == 0:
        step(model, optimizer, (1, 300))
    expected = of_root(optimizer.state_dict()["state"])
    with monkeypatch.context() as on_standby:
        on_standby.setattr(_C, "current_round", lambda: 0)
        state.save()
    if is_freed:
        _C.keep_spare_memory([])

    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        state.sync()
    events = profile.kineto_results.events()
    large = [e for e in events if e.name() == "[memory]" and e.nbytes() >= model.weight.nbytes]
    assert RANK == 0 or len(large) == (4 if is_freed else 0)
    state.restore()
    assert_equal(optimizer.state_dict()["state"], expected)
