"""Commits that fall inside a step are put off, and no others."""

import random

import pytest
import torch
from common import BATCHES, OwnState, backward, count_commits, make_state, step_and_clear

import halay.torch as hvd

PLACES = "top", "backward", "synchronize", "first step", "end"


def make_loop(draw):
    periods = draw.choice([1, 2, 3, 4]), draw.choice([1, 2, 3, 4])
    commit_period, commit_phase = draw.choice([1, 2, 4, 5]), draw.choice([0, 1])
    place, checks = draw.choice(PLACES), draw.random() < 0.5
    clears_first, by_model, to_none = (draw.random() < 0.5 for _ in range(3))
    idle_rank = draw.choice([None, 0, hvd.size() - 1])  # It has no data for the even batches.
    fatal_batch = draw.randrange(BATCHES)

    def clear(state, index):
        owner = state.model[index] if by_model else (state.first, state.second)[index]
        owner.zero_grad(set_to_none=to_none and not clears_first)

    def reach(state, here, batch):
        if here == place and (batch + commit_phase) % commit_period == 0:
            state.commit()
        elif here == place and checks:
            state.check_host_updates()

    def train(state, failures):
        for batch in range(state.batch, BATCHES):
            reach(state, "top", batch)
            for index, period in enumerate(periods):
                if clears_first and batch % period == 0:
                    clear(state, index)
            if hvd.rank() != idle_rank or batch % 2 or hvd.size() == 1:
                backward(state)
            reach(state, "backward", batch)
            due = [i for i, period in enumerate(periods) if (batch + 1) % period == 0]
            for index in due:
                optimizer = (state.first, state.second)[index]
                optimizer.synchronize()
                reach(state, "synchronize", batch)
                with optimizer.skip_synchronize():
                    optimizer.step()
                if not clears_first:
                    clear(state, index)
                if index == 0 and 1 in due:
                    reach(state, "first step", batch)
            state.batch += 1
            reach(state, "end", batch)
            if batch == fatal_batch and failures:
                failure = failures.pop()  # First, since another rank's may end the barrier.
                hvd.barrier()
                raise failure
        state.commit()

    return hvd.elastic.run(train)


def check_random_loops():
    for seed in range(40):
        train, calm, shaken = make_loop(random.Random(seed)), make_state(), make_state()
        train(calm, [])
        train(shaken, [hvd.HorovodInternalError("the script gives the round up")])
        torch.testing.assert_close(
            shaken.model.state_dict(), calm.model.state_dict(), msg=f"seed {seed}"
        )


def check_that_no_accumulation_is_lost():
    def two_periods(state):
        if state.batch == 6:  # An epoch ends, and its last batches fill no accumulation.
            state.model.zero_grad()
        backward(state)
        step_and_clear(state.first)
        if state.batch % 6 == 3:
            step_and_clear(state.second)

    def by_hand(state):
        backward(state)
        if state.batch % 4 == 3:
            for parameter in state.model.parameters():
                parameter.grad = hvd.allreduce(parameter.grad)
            step_and_clear(state.first, state.second)

    for step, fatal_batches in (two_periods, [7]), (two_periods, [2, 2]), (by_hand, [6]):
        calm, shaken = make_state(step is by_hand), make_state(step is by_hand)
        assert count_commits(calm, step, 10) == 2
        count_commits(shaken, step, 10, fatal_batches)
        torch.testing.assert_close(shaken.model.state_dict(), calm.model.state_dict())


def check_that_a_gradient_that_has_come_back_puts_no_commit_off():
    def warm_up(state):
        backward(state)
        step_and_clear(state.second)

    @hvd.elastic.run
    def wait(state, failures):
        before = state.saves
        state.commit()
        if failures:
            failure = failures.pop()
            hvd.barrier()
            raise failure
        return state.saves - before

    state = make_state()
    count_commits(state, warm_up, 70)
    assert wait(state, [hvd.HorovodInternalError("the script gives the round up")]) == 1
    assert state.model[0].weight.grad.any()


def check_that_leftovers_put_no_commit_off():
    def gan(clear):
        def step(state):
            for index, optimizer in enumerate((state.first, state.second)):
                clear(state.model[index], optimizer)
                backward(state)
                optimizer.step()

        return step

    def step_elsewhere(state):
        state.model.zero_grad()
        backward(state)
        for optimizer in state.first, state.second:
            optimizer.synchronize()

    def gan_with_closures(state):
        for optimizer in state.first, state.second:
            optimizer.step(lambda optimizer=optimizer: optimizer.zero_grad() or backward(state))

    def epoch_with_a_rest(state):
        state.model.zero_grad()
        backward(state)
        step_and_clear(state.first, state.second)
        backward(state)

    def expert_that_only_the_rest_uses(state):
        state.model.zero_grad(set_to_none=state.batch % 2 == 0)
        state.model[1].weight.sum().backward()
        step_and_clear(state.first, state.second)
        backward(state)

    def warm_up(state):
        backward(state)
        step_and_clear(state.second)

    steps = (
        gan_with_closures,
        gan(lambda _, optimizer: optimizer.zero_grad()),
        gan(lambda layer, _: layer.zero_grad()),
        gan(lambda layer, _: layer.zero_grad(set_to_none=False)),
        step_elsewhere,
    )
    # The first iteration shows the habit.
    assert [count_commits(make_state(), step) for step in steps] == [BATCHES - 1] * len(steps)
    assert count_commits(make_state(is_plain=True), steps[1]) == BATCHES - 1
    assert count_commits(make_state(), epoch_with_a_rest) == BATCHES - 2
    for is_plain in False, True:
        assert count_commits(make_state(is_plain), expert_that_only_the_rest_uses) == BATCHES - 2
    assert count_commits(make_state(), warm_up, 70) == 70 - 64


def check_that_a_gan_commits_in_a_state_that_shows_no_model():
    @hvd.elastic.run
    def train(state):
        for _ in range(BATCHES):
            for optimizer in state.inner.first, state.inner.second:
                optimizer.zero_grad()
                backward(state.inner)
                optimizer.step()
            state.commit()

    state = OwnState(make_state(), shows_model=False)
    train(state)
    assert state.inner.saves == 2 + BATCHES - 1  # The call saves twice before it trains.


def check_that_a_loop_without_a_commit_between_steps_is_refused():
    @hvd.elastic.run
    def train(state):
        for state.batch in range(200):
            state.model.zero_grad()
            backward(state)
            state.commit()
            state.first.step()
            state.second.step()

    with pytest.raises(hvd.UsageError, match=r'In 100 steps.* the gradient "(weight|bias)"'):
        train(make_state())
