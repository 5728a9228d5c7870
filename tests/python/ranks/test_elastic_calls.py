"""How a newcomer finds the job's call. The last rank plays one, and so has to skip calls."""

import dataclasses
import sys
from types import SimpleNamespace

import pytest

import halay.torch as hvd
from halay.torch.elastic._call_site import Call, describe
from halay.torch.elastic._calls import CallOrder
from halay.torch.elastic._history import History

RANK, SIZE = hvd.rank(), hvd.size()
pytestmark = pytest.mark.skipif(SIZE < 3, reason="needs two members and a newcomer")


class Joined(Exception):
    pass


class Worker:
    """The members stop in their call number `stop`, and the newcomer in the one that it joins."""

    def __init__(self, stop):
        self.order, self.stop, self.calls = CallOrder(), stop, 0
        self.is_newcomer = RANK == SIZE - 1
        self.state = SimpleNamespace(_names=["calls"], calls=0)

    def run(self, function, label, *args):
        order, caller = self.order, sys._getframe(1)
        order.begin(describe(function, args, {}, caller), self.state, self.is_newcomer)
        if not self.is_newcomer and self.calls < self.stop:
            self.calls += 1
            self.state.calls += 1
            order.end(label, self.state, [])
            return label
        if order.has_skipped and order.is_behind():
            return order.skip(self.state)[0]
        order.share_history(self.is_newcomer)
        if self.is_newcomer and order.is_behind():
            return order.skip(self.state)[0]
        raise Joined(label, [order.corrections().get(i, each) for i, each in enumerate(args)])


def train():
    pass


def evaluate():
    pass


def by_range(run, start):
    for epoch in range(start, 9):
        assert run(train, [epoch]) == [epoch]


def by_while(run, epoch):
    while True:
        run(train, [epoch])
        epoch += 1


def by_counter_in_state(run, start):
    state = SimpleNamespace(epoch=start)
    while state.epoch < 9:
        run(train, [state.epoch])
        state.epoch += 1


def by_argument(run, start):
    list(map(lambda epoch: run(train, [epoch], epoch, RANK), range(start, 9)))


def by_attribute(run, start):
    for by_attribute.epoch in range(start, 9):
        run(train, [by_attribute.epoch])


def by_stage(run, start):
    stage_class = dataclasses.make_dataclass("Stage", ["rate"])
    for stage in [stage_class(0.5**i) for i in range(start, 9)]:
        run(train, [stage.rate])


def by_offset(run, start):
    for done in range(9 - start):
        run(train, [start + done], start + done, RANK)


def by_what_is_left(run, start):
    epochs = iter(range(start, 9))
    for _ in range(9 - start):
        run(train, [next(epochs)])


def by_what_is_left_of_the_state(run, start):
    state = SimpleNamespace(epoch=start)
    for _ in range(9 - state.epoch):
        state.epoch = run(train, [state.epoch])[0] + 1


def by_count_to_what_is_left(run, start):
    done = 0
    while done < 9 - start:
        run(train, [start + done])
        done += 1


def by_comprehension(run, start):
    return [run(train, [start + done]) for done in range(9 - start)]


def by_derived(run, start):
    for done in range(9 - start):
        epoch = start + done
        run(train, [epoch])


def by_early_stopping(run, epoch):
    best = epoch
    while epoch < best + 3:
        run(train, [epoch])
        best = epoch = epoch + 1


def by_phase(run, start):
    def fit(phase, epochs):
        for epoch in range(epochs):
            run(train, [phase, epoch])

    if start == 0:
        run(train, ["alone"])
    if start < 2:
        fit("first", 1)
    fit("second", 2)
    fit("third", 9)


def nested(run, start):
    if start == 0:
        run(evaluate, ["before"])
    for epoch in range(start, 9):
        for part in "first", "second":
            run(train, [epoch, part], f"shard {RANK}")
        run(evaluate, [epoch])


def join(script, stop, start):
    worker = Worker(stop)
    with pytest.raises(Joined) as joined:
        script(worker.run, start if worker.is_newcomer else 0)
    return joined.value.args


LOOPS = by_range, by_while, by_counter_in_state, by_argument, by_attribute, by_stage
LOOPS += by_what_is_left, by_what_is_left_of_the_state, by_count_to_what_is_left, by_comprehension
LOOPS += by_early_stopping, by_phase


@pytest.mark.parametrize("script", [*LOOPS, by_offset, by_derived, nested])
@pytest.mark.parametrize(("stop", "start"), [(0, 0), (7, 0), (7, 1), (7, 2), (8, 2)])
def test_it_joins_the_call_of_the_job(script, stop, start):
    label, arguments = join(script, stop, start)
    assert hvd.allgather_object(label) == [label] * SIZE
    assert arguments[-1:] in ([], [RANK], [f"shard {RANK}"])


def test_it_gets_the_arguments_that_come_from_the_state():
    def script(run, _):
        state = {"step": 0}
        while state["step"] < 100:
            run(train, None, state["step"], RANK)
            state["step"] += 10 * (RANK < SIZE - 1)  # A skipped call moves no state.

    assert join(script, stop=3, start=0) == (None, [30, RANK])


def test_a_skipped_call_moves_the_numbers_in_the_state():
    def script(run, _):
        state = run.__self__.state
        while state.calls < 3:
            run(train, None)
        run(evaluate, state.calls)

    assert join(script, stop=3, start=0) == (3, [])


@pytest.mark.parametrize("start", [0, 2, 3])
@pytest.mark.parametrize("stride", [1, 1000])
def test_it_keeps_its_seed_in_a_job_that_has_had_one_rank(monkeypatch, start, stride):
    monkeypatch.setattr(History, "compare", lambda *_: None)

    def script(run, start):
        for epoch in range(start, 9):
            stale = epoch if RANK < SIZE - 1 else 0
            run(train, [epoch], epoch * stride + RANK, stale)

    assert join(script, stop=3, start=start) == ([3], [3 * stride + RANK, 3])


def test_it_gets_the_arguments_from_its_checkpoint_in_a_job_that_has_had_one_rank(monkeypatch):
    monkeypatch.setattr(History, "compare", lambda *_: None)

    def script(run, start):
        state = run.__self__.state
        state.calls = 100 if start else 0  # From inside the call.
        for epoch in range(start, 9):
            run(train, None, state.calls + 1, 500 - state.calls, state.calls / 2, epoch + RANK)

    assert join(script, stop=3, start=3) == (None, [4, 497, 1.5, 3 + RANK])


def test_it_is_refused_if_its_loop_would_end_later():
    def script(run, start):
        for epoch in range(start, start + 9):
            run(train, [epoch])

    if RANK < SIZE - 1:
        assert join(script, stop=3, start=0) == ([3], [])
        return
    with pytest.raises(hvd.UsageError, match=r"left for epoch in script is 9.* is 6"):
        join(script, stop=3, start=2)


def test_it_goes_if_it_later_calls_another_function():
    worker = Worker(stop=1)
    with pytest.raises(Joined):
        for _ in range(2):
            worker.run(train, None)
    was_newcomer, worker.is_newcomer, worker.stop = worker.is_newcomer, False, 0
    expected = pytest.raises(hvd.UsageError, match="more or fewer calls")
    with expected if was_newcomer else pytest.raises(Joined):
        worker.run(evaluate if was_newcomer else train, None)


def test_old_results_make_room_only_if_they_are_large():
    history = History()
    for index in range(3000):
        history.add(Call("train", {}, {}), {})
        history.end(str(index) * 3000 if index % 4 else index, {}, [])
    results = [history.ending_of(index)[0] for index in (0, 1, 2999)]
    assert results == [0, None, "2999" * 3000]


def test_its_loops_count_more_than_its_arguments():
    def script(run, start):
        for epoch in range(start, 9):
            run(train, [epoch], f"{'late' if start else 'early'} {epoch}")

    assert join(script, stop=3, start=1) == ([3], ["early 3"])


@pytest.mark.parametrize("stop", [0, 3])
def test_its_checkpoint_may_be_from_inside_a_call(stop):
    def script(run, step):
        while step < 100:
            step = run(train, step // 10 * 10 + 10)

    assert join(script, stop, start=5) == (stop * 10 + 10, [])


def test_a_loop_over_the_result_says_nothing_about_the_call():
    def script(run, index):
        for index in run(train, [0]):  # noqa: B007
            pass

    assert join(script, stop=0, start=5) == ([0], [])


@pytest.mark.parametrize("lead", [1, 2])
@pytest.mark.parametrize(("script", "stop"), [(by_range, 0), (by_while, 0), (by_argument, 2)])
def test_it_is_refused_if_it_is_ahead(script, stop, lead):
    if RANK < SIZE - 1:
        assert join(script, stop, 0)[0] == [stop]
        return
    message = rf" is {stop + lead}\. .* in train\(\) .* is {stop}\.\n.* after the call has returned"
    with pytest.raises(hvd.UsageError, match=message):
        script(Worker(stop).run, stop + lead)
