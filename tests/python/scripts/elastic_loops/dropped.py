"""Gradients that no step will use do not come back after a failure."""

import gc
import itertools

import torch
from common import State, backward, count_commits, fail_once_at, make_state, step_and_clear

import halay.torch as hvd


def check_that_a_commit_keeps_no_gradient_that_a_step_has_used():
    def by_hand(state, _):
        backward(state)
        for parameter in state.model.parameters():
            parameter.data -= 0.05 * hvd.allreduce_(parameter.grad)

    def without_data_on_one_rank(state, optimizer):
        if hvd.rank() != 1:
            backward(state)
        optimizer.step()

    @hvd.elastic.run
    def train(state, step, fatal_batches):
        assert all(parameter.grad is None for parameter in state.model.parameters())
        sgd = torch.optim.SGD(state.model.parameters(), 0.05)
        optimizer = None if step is by_hand else hvd.DistributedOptimizer(sgd)
        while state.batch < 4:
            step(state, optimizer)
            state.batch += 1
            state.commit()
            state.model.zero_grad()
            fail_once_at(state.batch, fatal_batches)

    for step in by_hand, without_data_on_one_rank:
        train(State(torch.nn.Linear(3, 1).double(), batch=0), step, [1, 3])


def check_that_a_commit_keeps_no_gradient_that_the_loop_clears_after_it():
    def gan(passes):
        def step(state):
            for index, count in enumerate((1, passes)):
                for _ in range(count):
                    if index == 1:
                        state.model[1].zero_grad()
                    backward(state)
                    if state.is_by_hand:
                        for parameter in state.model[index].parameters():
                            parameter.data -= 0.05 * hvd.allreduce(parameter.grad)
                    else:
                        (state.first, state.second)[index].step()

        return step

    def epoch_with_a_rest(state):
        backward(state)
        step_and_clear(state.first, state.second)
        backward(state)

    def gan_that_commits_rarely(state):
        gan(1)(state)
        state.model.zero_grad()
        gan(1)(state)

    def rests_of_all_lengths(state):
        backward(state)
        step_and_clear(state.first, state.second)
        for _ in range((1, 1, 2, 70, 1, 1)[state.batch]):
            backward(state)

    def average_without_a_pass(state):
        if hvd.rank() != 1:
            backward(state)
        for parameter in state.model.parameters():
            own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = hvd.allreduce(own)
            parameter.data -= 0.05 * parameter.grad

    @hvd.elastic.run
    def train(state, step, to_none, fatal_batches):
        while state.batch < 6:
            step(state)
            state.batch += 1
            state.commit()
            state.model.zero_grad(set_to_none=to_none)
            fail_once_at(state.batch, fatal_batches)
        return state.model.state_dict()

    def make(is_by_hand):
        state = State(make_state().model, batch=0) if is_by_hand else make_state()
        state.is_by_hand = is_by_hand
        gc.collect()  # Halay is to see no optimizer.
        return state

    cases = [(gan(n), by_hand, [2, 4, 5]) for n in (1, 2) for by_hand in (False, True)]
    cases += [
        (epoch_with_a_rest, False, [2, 4, 5]),
        (gan_that_commits_rarely, False, [1]),
        (rests_of_all_lengths, False, [3, 4]),
        (average_without_a_pass, True, [1, 3]),
    ]
    for index, (step, is_by_hand, fatal_batches) in enumerate(cases):
        for to_none in True, False:
            calm = train(make(is_by_hand), step, to_none, [])
            shaken = train(make(is_by_hand), step, to_none, list(fatal_batches))
            torch.testing.assert_close(shaken, calm, msg=f"case {index}, {to_none=}")


def check_that_a_change_leaves_zeros_where_the_loop_does():
    """Momentum moves a rarely used layer only if it has a gradient."""

    def rarely_uses_the_second_layer(to_none, clears_first):
        def step(state):
            if clears_first:
                state.model.zero_grad(set_to_none=to_none)
            if state.batch == 2:
                backward(state)
            else:
                state.model[0].weight.square().sum().mul(hvd.rank() + 1).backward()
            state.first.step()
            state.second.step()
            if not clears_first:
                state.model.zero_grad(set_to_none=to_none)

        return step

    for to_none, clears_first in itertools.product((False, True), repeat=2):
        calm, shaken = make_state(), make_state()
        count_commits(calm, rarely_uses_the_second_layer(to_none, clears_first), 6)
        count_commits(shaken, rarely_uses_the_second_layer(to_none, clears_first), 6, [2, 3, 4])
        torch.testing.assert_close(shaken.model.state_dict(), calm.model.state_dict())
