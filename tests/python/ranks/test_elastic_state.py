"""hvd.elastic's states in a fixed job. jobs/test_elastic.py has the jobs whose ranks change."""

import collections
import copy
import dataclasses
import pickle
import random

import numpy
import pytest
import torch
from torch.testing import assert_close
from twins import RANK, SIZE, Twins, several

import halay.torch as hvd
from halay.common.elastic import ObjectState, State, run_fn
from halay.torch import _C
from halay.torch.elastic import TorchState
from halay.torch.elastic import state as handlers
from halay.torch.elastic._results import pickle_if_small
from halay.torch.elastic._rounds import worker


def assert_equal(actual, expected):
    assert_close(actual, expected, atol=0, rtol=0)


def of_root(value):
    return hvd.broadcast_object(copy.deepcopy(value))


def step(model, optimizer, shape=(5, 4)):
    optimizer.zero_grad()
    model(torch.randn(shape)).square().mean().backward()
    optimizer.step()


def addresses(model, optimizer):
    moments = (value for state in optimizer.state.values() for value in state.values())
    return [tensor.data_ptr() for tensor in (*model.state_dict().values(), *moments)]


@dataclasses.dataclass
class Meter:
    total: float
    seen: list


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


def test_only_small_results_are_kept_for_newcomers():
    small = {"loss": torch.tensor(0.5), "epoch": 3}
    assert pickle.loads(pickle_if_small(small)) == small
    for other in torch.nn.Linear(100, 100), "x" * 20_000, lambda: 0:
        assert pickle.loads(pickle_if_small(other)) is None


def test_a_fixed_job_recovers_from_nothing():
    def fail(state):
        raise hvd.HorovodInternalError("mine")

    with pytest.raises(hvd.HorovodInternalError, match="mine"):
        run_fn(fail, pytest.fail)(TorchState())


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


def values_of(seed):
    return dict(
        count=seed,
        history=[seed, [seed]],
        table={"a": torch.full((2,), float(seed)), seed: "key"},
        ordered=collections.OrderedDict(a=seed, b=2),
        counter=collections.Counter([seed]),
        recent=collections.deque([seed], maxlen=2),
        seen={seed},
        pair=(seed, [seed]),
        array=numpy.full(3, seed),
        meter=Meter(seed, [seed]),
        tensor=torch.arange(6.0).reshape(2, 3).t() + seed,
        expanded=torch.tensor([seed]).expand(3),
        sparse=torch.tensor([0.0, seed + 1]).to_sparse(),
    )


def assert_values(state, seed):
    for name, expected in values_of(seed).items():
        assert repr(getattr(state, name)) == repr(expected)


@pytest.mark.parametrize(
    "make", [TorchState, lambda **values: ObjectState(hvd.broadcast_object, hvd.rank, **values)]
)
def test_values_are_synced_and_rolled_back_in_place(make):
    values = values_of(RANK)
    state = make(**values)
    state.sync()
    for _ in range(2):
        assert_values(state, 0)
        state.count += 1
        state.history[1].append(5)
        state.history = None
        state.table["a"].add_(1)
        state.table["b"] = 1
        state.ordered.move_to_end("a")
        state.counter.update([0, 7])
        state.recent.extend([8, 9])
        state.seen.clear()
        state.pair[1].clear()
        state.array += 1
        state.meter.total += 1
        state.meter.seen.pop()
        state.tensor.mul_(2)
        state.expanded[0] = 4
        state.sparse.mul_(2)
        state.restore()
    assert_values(state, 0)
    for name in values.keys() - {"count", "pair", "sparse"}:
        assert getattr(state, name) is values[name], name


def test_each_commit_saves_what_has_changed():
    state = TorchState(count=0, table={"best": None, "sum": torch.zeros(2)}, history=[0.5])
    edits = [
        lambda: setattr(state, "count", 1),
        lambda: state.table.update(best=2.5),
        lambda: state.table["sum"].add_(1),
        lambda: state.table["sum"].resize_(5).fill_(2),
        lambda: state.table.update(best=[1]),
        lambda: state.table["best"].append(torch.ones(2, dtype=torch.complex64).conj()),
        lambda: state.history.insert(0, state.history.pop() + 1),
    ]
    for edit in edits:
        edit()
        state.commit()
        expected = repr((state.count, state.table, state.history))
        state.count = -1
        state.table["sum"].resize_(1).zero_()
        state.history[0] = None
        state.restore()
        assert repr((state.count, state.table, state.history)) == expected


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


def test_handled_objects_inside_values_stay_the_scripts_own():
    models = [torch.nn.Linear(4, 2), torch.nn.Linear(4, 2)]
    optimizer = torch.optim.Adam(models[1].parameters())
    expected = of_root(models[1].state_dict())
    state = TorchState(models=list(models), parts={"step": RANK, "all": Meter(0, [optimizer])})
    state.sync()
    step(models[1], optimizer)
    state.restore()
    assert state.models == models and state.parts == {"step": 0, "all": Meter(0, [optimizer])}
    assert_equal(models[1].state_dict(), expected)
    assert not optimizer.state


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


GENERATORS = [
    (lambda seed: torch.Generator().manual_seed(seed), lambda g: torch.rand(1, generator=g).item()),
    (random.Random, random.Random.random),
    (numpy.random.default_rng, lambda g: g.random()),
    (numpy.random.RandomState, lambda g: g.normal()),
]


@pytest.mark.parametrize(("make", "draw"), GENERATORS)
def test_generators_roll_back_and_ranks_keep_their_own(make, draw):
    state = TorchState(own=make(RANK))
    state.sync()
    expected = draw(make(RANK))
    assert draw(state.own) == expected
    state.restore()
    assert draw(state.own) == expected


@pytest.mark.skipif(SIZE != 3, reason="needs two holders and a newcomer")
@pytest.mark.parametrize(("make", "draw"), GENERATORS)
@pytest.mark.parametrize("holders", [1, 2])
def test_only_a_shared_generator_goes_to_newcomers(make, draw, holders, monkeypatch):
    state = TorchState(shared=make(7), own=make(RANK))
    commits = [2, 1, 0][RANK] if holders > RANK else 0  # Rank 1 has missed the last one.
    for _ in range(commits):
        draw(state.shared), draw(state.own)
        state.commit()
    monkeypatch.setattr(worker, "is_newcomer", holders <= RANK)
    monkeypatch.setattr(worker, "commit", (1, commits))
    state.sync()
    shared, own = make(7), make(RANK)
    assert draw(state.shared) == [draw(shared) for _ in range(3)][-1]
    assert draw(state.own) == [draw(own) for _ in range(commits + 1)][-1]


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


def test_bad_values_are_refused_on_all_ranks():
    with pytest.raises(ValueError, match="has a method commit"):
        TorchState(commit=1)
    with pytest.raises(ValueError, match="cannot be sent to other ranks: TypeError"):
        TorchState(batches=(i for i in range(3)) if RANK == 0 else None).sync()


@several
def test_models_that_differ_are_refused():
    with pytest.raises(ValueError, match="ranks 0 and 1 differ: only one of them has 'bias'"):
        TorchState(torch.nn.Linear(1, 1, bias=RANK == 0)).sync()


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


def test_ops_between_skipped_calls_are_refused():
    _C.skip_call()
    try:
        with pytest.raises(hvd.UsageError, match="has joined late"):
            hvd.allreduce(torch.ones(1))
    finally:
        _C.enter()
    assert hvd.allreduce(torch.tensor(RANK), op=hvd.Max).item() == SIZE - 1
