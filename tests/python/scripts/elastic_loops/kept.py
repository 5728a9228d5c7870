"""Gradients that a step may still use outlast a failure."""

import gc
import itertools

import torch
from common import (
    OwnState,
    State,
    backward,
    count_commits,
    fail_once_at,
    make_state,
    step_and_clear,
)

import halay.torch as hvd


def gradients_without_hooks(state):
    x = torch.arange(3.0, dtype=torch.float64).add(state.batch * 7 + hvd.rank()).sin()
    parameters = list(state.model.parameters())
    loss = state.model(x).sub(1).square().sum()
    return zip(parameters, torch.autograd.grad(loss, parameters), strict=True)


def check_that_a_commit_keeps_the_gradients_that_it_cannot_judge():
    def gan_that_starts_to_accumulate(state):
        if state.batch < 4:
            state.first.zero_grad()
        backward(state)
        step_and_clear(state.second)
        if state.batch == 7:
            step_and_clear(state.first)

    def epoch_whose_rest_goes_on(state):
        if state.batch < 4:
            state.model.zero_grad()
        backward(state)
        if state.batch in (0, 1, 2, 3, 7):
            step_and_clear(state.first, state.second)
        backward(state)

    def unseen(add, to_none, first_batch=0):
        def step(state):
            if state.batch < first_batch:
                backward(state)
            pairs = gradients_without_hooks(state) if state.batch >= first_batch else ()
            for parameter, gradient in pairs:
                if parameter.grad is None:
                    parameter.grad = gradient
                else:
                    add(parameter.grad, gradient)
            if state.batch % 4 == 3:
                for optimizer in state.first, state.second:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=to_none)

        return step

    def as_a_graph_does(total, gradient):
        total.numpy()[...] += gradient.numpy()

    def into_captured_memory(state):
        for memory, (_, gradient) in zip(
            state.captured, gradients_without_hooks(state), strict=True
        ):
            as_a_graph_does(memory, gradient)
        if state.batch % 4 == 3:
            state.optimizer.step()
            state.optimizer.zero_grad(set_to_none=False)

    def make_after_capture():
        model = torch.nn.Linear(3, 1).double()
        for parameter in model.parameters():
            parameter.data.fill_(0.5)
            parameter.grad = torch.zeros_like(parameter)
        sgd = torch.optim.SGD(model.parameters(), 0.05)
        state = State(model, hvd.DistributedOptimizer(sgd), batch=0)
        state.captured = [parameter.grad for parameter in model.parameters()]
        return state

    def without_optimizer(state):
        backward(state)
        if state.batch % 4 == 3:
            for parameter in state.model.parameters():
                parameter.data -= 0.05 * hvd.allreduce(parameter.grad)
            state.model.zero_grad()

    @hvd.elastic.run
    def train(state, step, fatal_batches):
        inner = getattr(state, "inner", state)
        while inner.batch < 8:
            step(inner)
            inner.batch += 1
            state.commit()
            fail_once_at(inner.batch, fatal_batches)
        return inner.model.state_dict()

    cases = [
        (gan_that_starts_to_accumulate, make_state),
        (gan_that_starts_to_accumulate, lambda: make_state(op=hvd.Sum)),
        (gan_that_starts_to_accumulate, lambda: OwnState(make_state(), shows_model=True)),
        (gan_that_starts_to_accumulate, lambda: OwnState(make_state(), shows_model=False)),
        (epoch_whose_rest_goes_on, make_state),
        (epoch_whose_rest_goes_on, lambda: OwnState(make_state(), shows_model=False)),
        (unseen(as_a_graph_does, to_none=False), make_state),
        (unseen(torch.Tensor.add_, to_none=True), make_state),
        (unseen(torch.Tensor.add_, to_none=True, first_batch=4), make_state),
        (unseen(torch.Tensor.add_, to_none=False, first_batch=4), make_state),
        (into_captured_memory, make_after_capture),
        (without_optimizer, lambda: State(make_state().model, batch=0)),
    ]
    for index, (step, make) in enumerate(cases):
        calm = train(make(), step, [])
        gc.collect()  # The optimizers of a state that shows no model would count for the next.
        torch.testing.assert_close(train(make(), step, [5, 6]), calm, msg=f"case {index}")
        gc.collect()


def check_that_a_commit_keeps_gradients_beside_a_rank_in_join():
    @hvd.elastic.run
    def train(state):
        for _ in range(hvd.rank() + 1):
            state.model(torch.tensor(hvd.rank())).sum().backward()
            state.commit()
        return hvd.join()

    for is_sparse in False, True:
        assert train(State(torch.nn.Embedding(3, 2, sparse=is_sparse))) == hvd.size() - 1


def check_that_costly_commits_are_named():
    model = torch.nn.Linear(600, 600)
    count_commits(State(model, batch=0), lambda _: model.weight.sum().backward(), 101)


def check_that_an_accumulation_outlasts_its_call():
    def make(op, is_sparse):
        torch.manual_seed(0)
        model = torch.nn.Embedding(5, 2, sparse=is_sparse).double()
        sgd = torch.optim.SGD(model.parameters(), 0.05)
        return State(model, hvd.DistributedOptimizer(sgd, op=op), batch=0)

    def step(state):
        if state.batch % 4 or hvd.rank() != 1:  # It has no part of the first carried gradient.
            state.model(torch.tensor((state.batch + hvd.rank()) % 5)).square().sum().backward()
        if state.batch % 4 == 3:
            step_and_clear(state.optimizer)

    def train(state, clears, fatal_batches):
        for end in 5, 10, 16:
            count_commits(state, step, end, fatal_batches)
            if clears:
                state.model.zero_grad()
        return state.model.weight

    for op, is_sparse, clears in itertools.product((hvd.Average, hvd.Sum), *[(False, True)] * 2):
        calm = train(make(op, is_sparse), clears, [])
        torch.testing.assert_close(train(make(op, is_sparse), clears, [6, 7, 11, 13]), calm)


def check_that_a_carried_gradient_is_the_one_that_the_script_has_left():
    @hvd.elastic.run
    def call(state, step, failures=()):
        if failures:
            failure = failures.pop()
            hvd.barrier()
            raise failure
        step(state)

    def on_other_ranks(state):
        if hvd.rank() > 0:
            backward(state)

    def then_step(state):
        backward(state)
        step_and_clear(state.first, state.second)

    def in_set(state, steps=False):
        ranks = hvd.add_process_set([0, 1]) if hvd.size() > 2 else hvd.global_process_set
        sgd = torch.optim.SGD(state.model.parameters(), 0.05)
        optimizer = hvd.DistributedOptimizer(sgd, process_set=ranks)
        if ranks.included():
            backward(state)
            if steps:
                step_and_clear(optimizer)
        hvd.remove_process_set(ranks)

    def train(first, between, last, *failures):
        state = make_state(is_plain=first is in_set)
        call(state, first)
        between(state)
        call(state, last, list(failures))
        return state.model.state_dict()

    for parts in (
        (on_other_ranks, lambda _: None, then_step),
        (on_other_ranks, lambda state: state.model.zero_grad(), then_step),
        (on_other_ranks, lambda state: state.model.zero_grad(set_to_none=False), then_step),
        (on_other_ranks, lambda state: step_and_clear(state.first), then_step),
        (backward, lambda _: call(State(), lambda _: None), then_step),
        (in_set, lambda _: None, lambda state: in_set(state, steps=True)),
    ):
        failure = hvd.HorovodInternalError("the script gives the round up")
        torch.testing.assert_close(train(*parts, failure), train(*parts))
