"""Random loops that commit anywhere. A failure must leave the weights as they are without one."""

import gc
import itertools
import random

import pytest
import torch

import halay.torch as hvd

BATCHES = 12
PLACES = "top", "backward", "synchronize", "first step", "end"


class State(hvd.elastic.TorchState):
    saves = 0

    def save(self):
        self.saves += 1
        super().save()


def make_state(is_plain=False, op=hvd.Average):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1)).double()
    optimizers = [torch.optim.SGD(layer.parameters(), 0.05, momentum=0.5) for layer in model]
    if not is_plain:
        optimizers = [
            hvd.DistributedOptimizer(optimizer, layer.named_parameters(), op=op)
            for optimizer, layer in zip(optimizers, model, strict=True)
        ]
    return State(model, first=optimizers[0], second=optimizers[1], batch=0)


def backward(state):
    x = torch.arange(3.0, dtype=torch.float64).add(state.batch * 7 + hvd.rank()).sin()
    state.model(x).sub(1).square().sum().backward()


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


@hvd.elastic.run
def count_commits(state, step, batches=BATCHES, fatal_batches=()):
    before = state.saves
    while state.batch < batches:
        step(state)
        state.batch += 1
        state.commit()
        if state.batch in fatal_batches:
            fatal_batches.remove(state.batch)
            hvd.barrier()
            raise hvd.HorovodInternalError("the script gives the round up")
    return state.saves - before


def step_and_clear(*optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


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


class OwnState(hvd.elastic.State):
    """It has the model as an attribute, or else only knows of it. Rank 0 has another one."""

    def __init__(self, inner, shows_model):
        super().__init__(hvd.broadcast_object, hvd.rank)
        self.inner, self.shown = inner, inner.model if shows_model else None
        self.save, self.restore, self.sync = inner.save, inner.restore, inner.sync
        self.average = torch.nn.Linear(3, 1) if hvd.rank() == 0 else None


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
            if inner.batch in fatal_batches:
                fatal_batches.remove(inner.batch)
                hvd.barrier()
                raise hvd.HorovodInternalError("the script gives the round up")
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
            if state.batch in fatal_batches:
                fatal_batches.remove(state.batch)
                hvd.barrier()
                raise hvd.HorovodInternalError("the script gives the round up")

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

    @hvd.elastic.run
    def train(state, step, to_none, fatal_batches):
        while state.batch < 6:
            step(state)
            state.batch += 1
            state.commit()
            state.model.zero_grad(set_to_none=to_none)
            if state.batch in fatal_batches:
                fatal_batches.remove(state.batch)
                hvd.barrier()
                raise hvd.HorovodInternalError("the script gives the round up")
        return state.model.state_dict()

    def make(is_by_hand):
        state = State(make_state().model, batch=0) if is_by_hand else make_state()
        state.is_by_hand = is_by_hand
        gc.collect()  # Halay is to see no optimizer.
        return state

    cases = [(gan(n), by_hand) for n in (1, 2) for by_hand in (False, True)]
    for index, (step, is_by_hand) in enumerate([*cases, (epoch_with_a_rest, False)]):
        for to_none in True, False:
            calm = train(make(is_by_hand), step, to_none, [])
            shaken = train(make(is_by_hand), step, to_none, [2, 4, 5])
            torch.testing.assert_close(shaken, calm, msg=f"case {index}, {to_none=}")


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


@hvd.elastic.run
def shut_down_on_some_ranks(state):
    if hvd.rank() == 1:
        hvd.shutdown()


hvd.init()
make_state()
gc.freeze()  # Each new optimizer runs the collector, which would go through all of torch.
check_random_loops()
check_that_no_accumulation_is_lost()
check_that_a_commit_keeps_the_gradients_that_it_cannot_judge()
check_that_a_commit_keeps_no_gradient_that_a_step_has_used()
check_that_a_commit_keeps_no_gradient_that_the_loop_clears_after_it()
check_that_a_gradient_that_has_come_back_puts_no_commit_off()
check_that_a_commit_keeps_gradients_beside_a_rank_in_join()
check_that_costly_commits_are_named()
check_that_an_accumulation_outlasts_its_call()
check_that_a_carried_gradient_is_the_one_that_the_script_has_left()
check_that_leftovers_put_no_commit_off()
check_that_a_gan_commits_in_a_state_that_shows_no_model()
check_that_a_loop_without_a_commit_between_steps_is_refused()
shut_down_on_some_ranks(State())
print("all loops are right")
