"""hvd.elastic.run in a fixed job. jobs/test_elastic.py has the jobs whose ranks change."""

import copy
import pickle

import pytest
import torch
from states import assert_equal
from twins import RANK, SIZE, Twins

import halay.torch as hvd
from halay.common.elastic import State, run_fn
from halay.torch import _C
from halay.torch.elastic import TorchState
from halay.torch.elastic import state as handlers
from halay.torch.elastic._results import pickle_if_small


def test_a_script_runs_in_a_fixed_job():
    twins = Twins()
    torch.nn.init.constant_(twins.model[0].bias, RANK)
    torch.nn.init.zeros_(twins.reference[0].bias)

    @hvd.elastic.run
    def train(state, steps, *, result):
        """Its own text."""
        while state.step < steps:
            twins.train(1)
            state.step += 1
            state.commit()
            state.check_host_updates()
        return result

    state = TorchState(twins.model, twins.optimizer, step=RANK)
    assert train(state, 3, result="done") == "done"
    assert (state.step, train.__doc__) == (3, "Its own text.")
    with pytest.raises(TypeError, match="must be a State, not int"):
        train(3, 3, result="")


def test_a_fixed_job_recovers_from_nothing():
    def fail(state):
        raise hvd.HorovodInternalError("mine")

    with pytest.raises(hvd.HorovodInternalError, match="mine"):
        run_fn(fail, pytest.fail)(TorchState())


def test_an_interrupted_sync_leaves_the_saved_state_whole():
    class Failing(TorchState):
        def sync(self):
            super().sync()
            raise hvd.HorovodInternalError("a rank is lost")

    model = torch.nn.Linear(4, 2)
    expected = copy.deepcopy(model.state_dict())
    state = Failing(model, step=RANK)
    with pytest.raises(hvd.HorovodInternalError):
        hvd.elastic.run(pytest.fail)(state)
    state.restore()
    assert_equal(model.state_dict(), expected)
    assert state.step == RANK


def test_a_scripts_own_handler_and_state():
    class FractionHandler(handlers.StateHandler):
        def save(self):
            self.saved = self.value

        def restore(self):
            self.value = self.saved

        def sync(self):
            self.value = hvd.allreduce(torch.tensor(self.value), op=hvd.Max).item()

    class Own(State):
        def save(self):
            calls.append("save")

        def sync(self):
            calls.append("sync")

        def reset(self):
            calls.append("reset")

    registry = handlers.get_handler_registry()
    handlers.set_handler_registry([*registry, (float, FractionHandler)])
    state = TorchState(torch.nn.Linear(1, 1), best=float(RANK))
    handlers.set_handler_registry(registry)
    state.sync()
    assert state.best == SIZE - 1
    state.best, state.model = 0.25, torch.nn.Linear(2, 2)  # Which saves them.
    expected = state.model.weight.detach().clone()
    torch.nn.init.zeros_(state.model.weight)
    state.restore()
    assert state.best == 0.25 and torch.equal(state.model.weight, expected)

    calls = []
    own = Own(hvd.broadcast_object, hvd.rank)
    own.register_reset_callbacks([lambda: calls.append("callback")])
    hvd.elastic.run(Own.commit)(own)
    own.on_reset()
    assert calls == ["sync", "save", "save", "reset", "callback"]
    with pytest.raises(NotImplementedError, match="Own needs a method restore"):
        own.restore()


def test_only_small_results_are_kept_for_newcomers():
    small = {"loss": torch.tensor(0.5), "epoch": 3}
    assert pickle.loads(pickle_if_small(small)) == small
    for other in torch.nn.Linear(100, 100), "x" * 20_000, lambda: 0:
        assert pickle.loads(pickle_if_small(other)) is None


def test_ops_between_skipped_calls_are_refused():
    _C.skip_call()
    try:
        with pytest.raises(hvd.UsageError, match="has joined late"):
            hvd.allreduce(torch.ones(1))
    finally:
        _C.enter()
    assert hvd.allreduce(torch.tensor(RANK), op=hvd.Max).item() == SIZE - 1
