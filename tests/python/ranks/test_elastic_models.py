"""Models in an elastic state."""

import pytest
import torch
from states import assert_equal, of_root, step
from twins import RANK, several

from halay.torch.elastic import TorchState


@pytest.mark.parametrize("norm", [torch.nn.LayerNorm, torch.nn.BatchNorm1d])
def test_modes_and_frozen_parameters_are_restored_and_synced(norm):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), norm(4))

    def modes():
        return [m.training for m in model.modules()], [p.requires_grad for p in model.parameters()]

    wanted = [True, True, False], [False, False, True, True]
    state = TorchState(model)
    if RANK == 0:
        model[0].requires_grad_(False)
        model[1].eval()
    state.sync()
    assert modes() == wanted
    state.commit()
    model.eval().requires_grad_(True)
    state.restore()
    assert modes() == wanted


class Unusual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("mean", torch.randn(4))
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, x):
        self.mean = 0.5 * self.mean + x.mean(0)
        self.cache = self.cache + 1
        return self.second(self.first(x))


class WithExtraState(Unusual):
    def get_extra_state(self):
        return {"mean": self.mean.tolist()}

    def set_extra_state(self, extra):
        self.loaded = extra


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("make", [Unusual, WithExtraState, lambda: torch.jit.script(Unusual())])
def test_unusual_models(make):
    model = make()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    expected = of_root(model.state_dict())
    state = TorchState(model)
    state.sync()
    step(model, optimizer)
    state.restore()
    assert_equal(model.state_dict(), expected)
    assert model.cache.item() == (0 if "cache" in expected else 1)
    assert model.second.weight.grad is None
    assert getattr(model, "loaded", None) == expected.get("_extra_state")


def test_a_lazy_model_is_saved_once_it_has_values():
    model = torch.nn.LazyLinear(2)
    state = TorchState(model)
    model(torch.ones(4))
    state.commit()
    expected = model.weight.detach().clone()
    torch.nn.init.zeros_(model.weight)
    state.restore()
    assert_equal(model.weight.detach(), expected)


@several
def test_models_that_differ_are_refused():
    with pytest.raises(ValueError, match="ranks 0 and 1 differ: only one of them has 'bias'"):
        TorchState(torch.nn.Linear(1, 1, bias=RANK == 0)).sync()
