"""Plain values and random generators in an elastic state."""

import collections
import random

import numpy
import pytest
import torch
from states import Meter, assert_equal, of_root, step
from twins import RANK, SIZE

import halay.torch as hvd
from halay.common.elastic import ObjectState
from halay.torch.elastic import TorchState
from halay.torch.elastic._rounds import worker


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


def test_bad_values_are_refused_on_all_ranks():
    with pytest.raises(ValueError, match="has a method commit"):
        TorchState(commit=1)
    with pytest.raises(ValueError, match="cannot be sent to other ranks: TypeError"):
        TorchState(batches=(i for i in range(3)) if RANK == 0 else None).sync()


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
