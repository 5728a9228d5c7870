"""Compression.power_sgd, against the algorithm as its paper gives it."""

import copy
import gc
import io
import random
import signal
import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from twins import RANK, SIZE, several

import halay.torch as hvd
from halay.torch.elastic import TorchState

pytestmark = several


class Reference:
    """PowerSGD at rank 2 is linear in the gradients, so one process can do it on their mean."""

    def __init__(self):
        self.errors, self.factors = {}, {}

    def compress(self, weight):
        if weight.grad is None or weight.dim() < 2 or weight.numel() < 100:
            return
        matrix = weight.grad.flatten(1) + self.errors.get(weight, 0)
        if weight not in self.factors:  # Any start would do, so it takes Halay's.
            generator = torch.Generator().manual_seed(columns := matrix.shape[1])
            self.factors[weight] = torch.randn(columns, 2, generator=generator, dtype=torch.float64)
        left = torch.linalg.qr(matrix @ self.factors[weight]).Q
        self.factors[weight] = matrix.T @ left
        result = left @ self.factors[weight].T
        self.errors[weight] = matrix - result
        weight.grad.copy_(result.view_as(weight))


def momentum(model, **options):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.5, **options)


def compressed(optimizer, rank=2, warm_up_steps=0, **options):
    compression = hvd.Compression.power_sgd(rank, warm_up_steps=warm_up_steps)
    return hvd.DistributedOptimizer(optimizer, compression=compression, **options)


class Pair:
    """`model` learns from this rank's batches, and `twin` from those of all, in float64."""

    def __init__(self, warm_up_steps=0, **options):
        torch.manual_seed(0)
        # With two outputs, a gradient would have rank 2, and its error would be rounding alone.
        layers = nn.Conv2d(3, 12, 3), nn.Flatten(), nn.Tanh(), nn.Linear(48, 14), nn.Linear(14, 5)
        self.model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        self.twin = copy.deepcopy(self.model).double()
        self.start = copy.deepcopy(self.twin.state_dict())
        self.optimizer = compressed(momentum(self.model, **options), 2, warm_up_steps)
        self.plain, self.reference = momentum(self.twin), Reference()
        self.exact_steps, self.data = warm_up_steps, torch.Generator().manual_seed(1)

    def step_twin(self, passes=1):
        """Returns this rank's losses for the same step."""
        batches = torch.randn(passes, SIZE, 5, 3, 4, 4, generator=self.data)
        self.plain.zero_grad()
        (passes * self.twin(batches.flatten(0, 2).double()).sub(1).square().mean()).backward()
        self.exact_steps -= 1
        for weight in self.twin.parameters() if self.exact_steps < 0 else ():
            self.reference.compress(weight)
        self.plain.step()
        self.optimizer.zero_grad()
        return [self.model(batch[RANK]).sub(1).square().mean() for batch in batches]

    def train(self, steps, passes=1):
        for _ in range(steps):
            for loss in self.step_twin(passes):
                loss.backward()
            self.optimizer.step()
        self.check()

    def check(self):
        hvd.check_replicas(self.model)
        for name, wanted in self.twin.state_dict().items():
            distance = (self.model.state_dict()[name] - wanted).norm()
            assert distance <= 1e-3 * (wanted - self.start[name]).norm(), name


def test_training_follows_the_paper_with_accumulation_and_a_frozen_layer():
    pair = Pair(warm_up_steps=2)
    pair.train(4)
    pair.train(2, passes=2)
    for is_trained in False, True:
        for model in pair.model, pair.twin:
            model[0].requires_grad_(is_trained)
        pair.train(2)


def test_a_copy_of_the_optimizer_has_the_errors():
    pair = Pair()
    pair.train(3)
    pair.model, inner = copy.deepcopy((pair.model, pair.optimizer))
    hvd.barrier()
    pair.optimizer = compressed(inner)
    pair.train(3)


def test_a_second_synchronize_keeps_the_clipping_and_the_error():
    weight = nn.Parameter(torch.zeros(30, 40))
    optimizer = compressed(torch.optim.SGD([weight], 1))
    for _ in range(3):
        optimizer.zero_grad()
        weight.backward(torch.randn(30, 40))
        optimizer.synchronize()
        error, clipped = held_back(optimizer, 0), weight.grad.mul_(0.01).clone()
        optimizer.synchronize()
        assert_close(weight.grad, clipped, atol=1e-6, rtol=0)
        assert_close(held_back(optimizer, 0), error, atol=1e-5, rtol=0)
        with optimizer.skip_synchronize():
            optimizer.step()


def test_a_second_synchronize_keeps_the_last_exact_gradient():
    weight = nn.Parameter(torch.zeros(30, 40))
    optimizer = compressed(torch.optim.SGD([weight], 1), warm_up_steps=1)
    (weight * (gradient := torch.randn(30, 40) + RANK)).sum().backward()
    optimizer.synchronize()
    optimizer.synchronize()
    assert_close(weight.grad, hvd.allreduce(gradient))


def test_a_frozen_parameter_stays_although_its_gradient_is_zeros():
    weight = nn.Parameter(torch.zeros(30, 40))
    optimizer = compressed(torch.optim.SGD([weight], 1))
    weight.backward(torch.randn(30, 40))
    optimizer.step()
    before, error = weight.detach().clone(), held_back(optimizer, 0)
    weight.requires_grad_(False)
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert torch.equal(weight, before) and torch.equal(held_back(optimizer, 0), error)


@pytest.mark.parametrize("size", [1e-170, 1, 1e160])
def test_gradients_that_are_assigned_get_their_errors_at_any_size(size):
    weight, twin = (torch.zeros(30, 40, dtype=torch.float64) for _ in range(2))
    inner, reference = torch.optim.SGD([weight], 1), Reference()
    optimizer, data = compressed(inner), torch.Generator().manual_seed(0)
    for _ in range(3):
        gradients = torch.randn(SIZE, 30, 40, generator=data, dtype=torch.float64)
        weight.grad, twin.grad = gradients[RANK] * size, gradients.mean(0)
        optimizer.synchronize()
        inner.step()
        reference.compress(twin)
        assert_close(weight.grad / size, twin.grad, atol=1e-3, rtol=0)


@pytest.mark.parametrize("is_wrapped_first", [False, True])
def test_a_checkpoint_of_rank_0_alone_has_the_errors_of_all(is_wrapped_first):
    pair = Pair(warm_up_steps=1)
    pair.train(3)
    file = io.BytesIO()
    if RANK == 0:
        torch.save(pair.optimizer.state_dict(), file)
    inner = momentum(pair.model)
    if is_wrapped_first:
        pair.optimizer = compressed(inner, warm_up_steps=1)
    if RANK == 0:
        inner.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    if not is_wrapped_first:
        pair.optimizer = compressed(inner, warm_up_steps=1)
    hvd.broadcast_optimizer_state(pair.optimizer, 0)
    pair.train(3)


def test_its_checkpoint_loads_into_a_plain_optimizer_and_back():
    model = nn.Linear(20, 20)
    hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer, plain = (
        compressed(torch.optim.Adam(model.parameters())),
        torch.optim.Adam(model.parameters()),
    )

    def step(each):
        each.zero_grad()
        model(torch.ones(20)).sum().backward()
        each.step()

    step(optimizer)
    checkpoint = optimizer.state_dict()
    plain.load_state_dict(copy.deepcopy(checkpoint))
    step(plain)
    assert plain.state[model.weight]["step"] == 2
    optimizer.load_state_dict(plain.state_dict())
    step(optimizer)
    assert optimizer.state[model.weight]["step"] == 3
    checkpoint["state"]["power_sgd"]["error.0"][0, 0] = float("nan")
    for entry in checkpoint["state"]["power_sgd"], {"step": 3}, [1]:
        checkpoint["state"]["power_sgd"] = entry
        with pytest.raises(ValueError, match="damaged"):
            optimizer.load_state_dict(checkpoint)


def test_a_rank_that_is_alone_passes_the_errors_on():
    pair = Pair()
    pair.train(1)
    checkpoint, alone = pair.optimizer.state_dict(), hvd.add_process_set([0])
    optimizer = compressed(momentum(pair.model), process_set=alone)
    optimizer.load_state_dict(checkpoint)
    assert torch.equal(held_back(optimizer, 0), checkpoint["state"]["power_sgd"]["error.0"])
    hvd.remove_process_set(alone)


@pytest.mark.skipif(SIZE < 3, reason="ranks 0 and 1 must be a subset")
def test_a_signal_handler_may_save_while_the_others_are_in_the_step():
    pair, checkpoints = Pair(), []
    pair.train(2)

    def save(*_):
        hvd.barrier(process_set=others)
        time.sleep(0.3)
        checkpoints.append(pair.optimizer.state_dict())

    others = hvd.add_process_set([0, 1])
    before = signal.signal(signal.SIGALRM, save)
    (loss,) = pair.step_twin()
    loss.backward()
    if RANK == 0:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
    if RANK == 1:
        hvd.barrier(process_set=others)
    pair.optimizer.step()
    signal.signal(signal.SIGALRM, before)
    if RANK == 0:
        assert checkpoints[0]["state"][0]["momentum_buffer"].any()
    pair.train(2)
    hvd.remove_process_set(others)


@pytest.mark.skipif(SIZE < 3, reason="needs a subset of two")
def test_fewer_ranks_go_on_from_a_checkpoint_that_was_saved_after_the_others_had_finished():
    weight, twin = (nn.Parameter(torch.zeros(30, 40, dtype=torch.float64)) for _ in range(2))
    reference, data = Reference(), torch.Generator().manual_seed(0)

    def step(optimizer, ranks):
        gradients = torch.randn(ranks, 30, 40, generator=data, dtype=torch.float64)
        weight.grad, twin.grad = gradients[RANK].clone(), gradients.mean(0)
        optimizer.step()
        reference.compress(twin)
        assert_close(weight.grad, twin.grad, atol=1e-3, rtol=0)

    optimizer = compressed(torch.optim.SGD([weight], 1))
    step(optimizer, SIZE)
    if RANK > 0:
        del optimizer
        gc.collect()
    hvd.barrier()
    checkpoint = hvd.broadcast_object(optimizer.state_dict() if RANK == 0 else None)
    optimizer = None
    pair = hvd.add_process_set([0, 1])
    optimizer = compressed(torch.optim.SGD([weight], 1), process_set=pair)
    optimizer.load_state_dict(checkpoint)
    for _ in range(2 if pair.included() else 0):
        step(optimizer, 2)
    hvd.remove_process_set(pair)


def test_a_parameter_that_is_added_in_front_moves_no_error():
    weights = [nn.Parameter(torch.zeros(30, 40)) for _ in range(2)]
    optimizer = compressed(torch.optim.SGD(weights[1:], 1))
    weights[1].grad = torch.randn(30, 40)
    optimizer.step()
    before = held_back(optimizer, 0)
    optimizer.zero_grad()
    optimizer.param_groups[0]["params"].insert(0, weights[0])
    assert torch.equal(held_back(optimizer, 1), before)
    weights[0].grad = torch.randn(30, 40)
    optimizer.step()
    assert torch.equal(held_back(optimizer, 1), before)


def test_a_parameter_that_is_resized_starts_anew():
    weight = nn.Parameter(torch.zeros(30, 40))
    optimizer = compressed(torch.optim.SGD([weight], 1), op=hvd.Sum)
    for shape in (30, 40), (40, 30), (50, 30):
        weight.grad, weight.data = None, torch.zeros(shape)
        weight.grad = (gradient := torch.randn(shape)).clone()
        optimizer.step()
        total = held_back(optimizer, 0) + weight.grad
        assert_close(total, hvd.allreduce(gradient, op=hvd.Sum), atol=1e-4, rtol=0)


def held_back(optimizer, position):
    return optimizer.state_dict()["state"]["power_sgd"][f"error.{position}"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.bfloat16, torch.float16])
def test_what_is_not_sent_is_kept_also_through_a_join(dtype):
    weights = [nn.Parameter(torch.zeros(30, 40, dtype=dtype)) for _ in range(2)]
    optimizer = compressed(torch.optim.SGD(weights, 0), op=hvd.Sum)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    given, sent = torch.zeros(30, 40, dtype=wide), torch.zeros(2, 30, 40, dtype=wide)
    for step in range(2 + RANK):
        optimizer.zero_grad()
        gradient = torch.randn(30, 40, dtype=dtype) * (step > 0)  # Zeros must spoil no factor.
        given += gradient
        (weights[0].view(-1) + weights[1].view(-1)).backward(gradient.flatten())  # One memory.
        optimizer.step()
        sent += torch.stack([weight.grad for weight in weights])
    hvd.join()
    given, sent = hvd.allreduce(given, op=hvd.Sum), hvd.broadcast(sent, SIZE - 1)
    for position, total in enumerate(sent):
        error = held_back(optimizer, position).double()
        error = torch.view_as_complex(error.view(30, 40, 2)) if dtype.is_complex else error
        assert total.norm() > 0.2 * given.norm() and error.norm() > 0.2 * given.norm()
        assert_close(total + error, given, atol=30 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("seed", range(6))
def test_no_gradient_is_lost_or_doubled_in_a_random_loop(seed):
    shared, own = random.Random(seed), random.Random(f"{seed} {RANK}")
    weights = [nn.Parameter(torch.zeros(30, 40, dtype=torch.float64)) for _ in range(3)]
    optimizer = compressed(torch.optim.SGD(weights, 1), op=hvd.Sum)
    given = torch.zeros(3, 30, 40, dtype=torch.float64)
    for phase in range(5):
        counts = [shared.choice([0, 0, 1, 3]) for _ in range(SIZE)]
        for _ in range(counts[RANK]):
            for is_dropped in [True, False] if own.random() < 0.3 else [False]:
                optimizer.zero_grad(set_to_none=own.random() < 0.7)
                for position in own.choices(range(3), k=own.randrange(6)):
                    weights[position].backward(gradient := torch.randn_like(given[0]))
                    given[position] += 0 if is_dropped else gradient
            optimizer.step()
        hvd.join()
        checkpoint = optimizer.state_dict()
        saved = checkpoint["state"].get("power_sgd", {})
        totals = [saved.get(f"error.{i}", 0) - weight.detach() for i, weight in enumerate(weights)]
        assert_close(torch.stack(totals), hvd.allreduce(given, op=hvd.Sum), msg=f"phase {phase}")
        loader = shared.choice([None, "all", 1])
        if loader in ("all", RANK):
            optimizer.load_state_dict(checkpoint)
        if loader == 1:
            hvd.broadcast_optimizer_state(optimizer, 1)


def test_what_a_float16_cannot_hold_waits_in_the_error():
    weight = nn.Parameter(torch.zeros(30, 40, dtype=torch.float16))
    optimizer = compressed(torch.optim.SGD([weight], 0))
    gradient = 40_000 * torch.randn(30, 40, generator=torch.Generator().manual_seed(0)).sign()
    sent = torch.zeros(30, 40)
    for _ in range(20):
        weight.grad = gradient.half()
        optimizer.step()
        sent += weight.grad
    assert weight.grad.abs().max() > 65_000
    assert_close(sent + held_back(optimizer, 0), 20 * gradient, atol=200, rtol=0)


def test_the_bits_do_not_depend_on_a_ranks_threads():
    weight = nn.Parameter(torch.zeros(700, 2100))
    optimizer = compressed(torch.optim.SGD([weight], 1), rank=5)
    threads = torch.get_num_threads()
    torch.set_num_threads(1 + RANK)
    weight.grad = torch.randn_like(weight)
    optimizer.step()
    torch.set_num_threads(threads)
    assert weight.any() and torch.equal(weight, hvd.broadcast(weight.detach(), 0))


def test_sparse_gradients_travel_exactly():
    table = nn.Embedding(50, 30, sparse=True, _weight=torch.zeros(50, 30))
    optimizer = compressed(torch.optim.SGD(table.parameters(), 1), rank=1, op=hvd.Sum)
    table(torch.tensor(RANK))[RANK].backward()
    optimizer.step()
    assert table.weight.grad.is_sparse
    assert torch.equal(table.weight[:SIZE, :SIZE], -torch.eye(SIZE))


def test_it_is_refused_by_name_where_it_cannot_work():
    model, compression = nn.Linear(20, 20), hvd.Compression.power_sgd(2)
    for call in (
        lambda: hvd.Compression.power_sgd(0),
        lambda: hvd.Compression.power_sgd(2.5),
        lambda: hvd.Compression.power_sgd(2, warm_up_steps=-1),
        lambda: hvd.allreduce(torch.ones(20, 20), compression=compression),
        lambda: hvd.reducescatter(torch.ones(20, 20), compression=compression),
        lambda: hvd.DistributedOptimizer(momentum(model), compression=hvd.Compression.power_sgd),
        lambda: compressed(momentum(model), op=hvd.Adasum),
        lambda: compressed(torch.optim.LBFGS(model.parameters())),
    ):
        with pytest.raises(ValueError, match="power_sgd"):
            call()
    optimizer = compressed(momentum(model))
    with pytest.raises(ValueError, match="elastic training cannot use power_sgd"):
        TorchState(model, optimizer)
