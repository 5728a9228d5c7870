"""How a newcomer finds the job's call. The last rank plays one, and so has to skip calls."""

import dataclasses
import sys
from types import SimpleNamespace

import pytest

import halay.torch as hvd
from halay.torch.elastic._call_site import describe
from halay.torch.elastic._calls import CallOrder

RANK, SIZE = hvd.rank(), hvd.size()
pytestmark = pytest.mark.skipif(SIZE < 3, reason="needs two members and a newcomer")


class Joined(Exception):
    pass


class Worker:
    """The members stop in their call number `stop`, and the newcomer in the one that it joins."""

    def __init__(self, stop):
        self.order, self.stop, self.calls = CallOrder(), stop, 0
        self.is_newcomer = RANK == SIZE - 1

    def run(self, function, label, *args):
        order = self.order
        order.begin(describe(function, args, {}, sys._getframe(1)), self.is_newcomer)
        if not self.is_newcomer and self.calls < self.stop:
            self.calls += 1
            order.end(label)
            return label
        if not order.has_skipped:
            order.share_history(self.is_newcomer)
        if self.is_newcomer and order.skip_if_behind():
            return order.result_of_skipped()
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


def by_derived(run, start):
    for done in range(9 - start):
        epoch = start + done
        run(train, [epoch])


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


@pytest.mark.parametrize(("script", "stop"), [(by_range, 0), (by_while, 0), (by_argument, 2)])
def test_it_is_refused_if_it_is_ahead(script, stop):
    if RANK < SIZE - 1:
        assert join(script, stop, 0)[0] == [stop]
        return
    with pytest.raises(hvd.UsageError, match=rf" is {stop + 1}\. .* in train\(\) .* is {stop}\."):
        script(Worker(stop).run, stop + 1)
