"""Training against one process that has all ranks' batches."""

import collections
import contextlib
import copy
import gc
import io
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import RANK, SIZE, Twins, several

import halay.torch as hvd

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_it_keeps_the_class_and_the_state_of_a_used_optimizer():
    twins = Twins(wrap=False)
    for model, optimizer in (twins.model, twins.inner), (twins.reference, twins.plain):
        model(torch.ones(4, dtype=torch.float64)).sum().backward()
        optimizer.step()
    twins.wrap()
    assert isinstance(twins.optimizer, torch.optim.AdamW)
    assert twins.optimizer.state is twins.inner.state
    twins.train()
    assert type(copy.deepcopy(twins.optimizer)) is torch.optim.AdamW


@pytest.mark.parametrize("early", [False, True])
def test_a_scheduler_and_a_checkpoint_work(early):
    twins = Twins(wrap=not early)
    owners = twins.inner if early else twins.optimizer, twins.plain
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=9) for o in owners]
    if early:
        twins.wrap()
    for step in range(6):
        twins.train(1)
        for scheduler in schedulers:
            scheduler.step()
        if step == 2:
            file = io.BytesIO()
            torch.save(twins.optimizer.state_dict(), file)
            twins.optimizer.state.clear()
            twins.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert twins.optimizer.param_groups[0]["lr"] == twins.plain.param_groups[0]["lr"] != 0.01


@pytest.mark.parametrize("style", ["horovod", "unscale", "plain", "fused"])
def test_a_grad_scaler_skips_a_step_on_all_ranks(style):
    twins = Twins(lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, fused=style == "fused" or None))
    scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=1024), twins.optimizer
    for step in range(4):
        loss, joint_loss = twins.losses()
        twins.model.zero_grad()
        overflows = step == 1 and RANK == SIZE - 1
        scaler.scale(loss * float("inf") if overflows else loss).backward()
        if style == "horovod":
            optimizer.synchronize()
            scaler.unscale_(optimizer)
            with optimizer.skip_synchronize():
                scaler.step(optimizer)
        else:
            if style == "unscale":
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
        scaler.update()
        twins.plain.zero_grad()
        joint_loss.backward()
        if step != 1:
            twins.plain.step()
    twins.check()
    assert scaler.get_scale() == 512


@pytest.mark.parametrize("reentrant", [False, True])
def test_activations_may_be_recomputed(reentrant):
    twins = Twins()
    head, tail = twins.model[:2], twins.model[2]

    def twice(x):  # A reentrant backward then reaches the head's parameters two times.
        halves = [checkpoint(head, x.requires_grad_(), use_reentrant=reentrant) for _ in range(2)]
        return tail(sum(halves) / 2)

    twins.train(forward=twice)


def test_a_compiled_model_trains():
    twins = Twins()
    twins.train(forward=torch.compile(twins.model, backend="aot_eager"))


class Ranks(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        gc.collect()
        with pytest.raises(ValueError, match="fork"):
            hvd.barrier()
        return hvd.rank()


def test_workers_may_be_forked_with_gradients_on_their_way():
    twins = Twins()
    loader = torch.utils.data.DataLoader(Ranks(), 2, num_workers=1, multiprocessing_context="fork")
    for _ in range(2):
        for optimizer, loss in zip((twins.optimizer, twins.plain), twins.losses(), strict=True):
            optimizer.zero_grad()
            loss.backward()
        assert torch.cat(list(loader)).tolist() == [RANK] * 4
        twins.optimizer.step()
        twins.plain.step()
    twins.check()


def test_a_closure_is_averaged():
    twins = Twins(lambda p: torch.optim.LBFGS(p, max_iter=4, line_search_fn="strong_wolfe"))
    own, joint = twins.batch()

    def closure(model, x):
        model.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    loss = twins.optimizer.step(lambda: closure(twins.model, own))
    assert_close(loss, twins.plain.step(lambda: closure(twins.reference, joint)).detach())
    twins.check(1e-8)


class Odd(torch.optim.SGD):
    steps = 0

    def step(self, anything=None):
        super().step()
        self.steps += 1
        return anything() if callable(anything) else anything


@pytest.mark.parametrize(
    ("given", "expected"),
    [(7, 7), (lambda: {"loss": RANK}, {"loss": RANK}), (lambda: float(RANK), (SIZE - 1) / 2)],
)
def test_an_optimizer_may_use_its_argument_in_any_way(given, expected):
    x = torch.zeros(1, requires_grad=True)
    optimizer = hvd.DistributedOptimizer(Odd([x], 1))
    zero_grad = optimizer.zero_grad
    optimizer.zero_grad = lambda: zero_grad(set_to_none=False)
    optimizer.zero_grad()
    (x * RANK).sum().backward()
    result = optimizer.step(given)
    assert (result, type(result)) == (expected, type(expected))
    assert (x.item(), optimizer.steps) == (-(SIZE - 1) / 2, 1)


def test_a_rank_may_edit_its_own_gradients_between_passes():
    x = torch.zeros(1, requires_grad=True)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([x], 1), backward_passes_per_step=3)
    for number in range(3):
        (x * (RANK + 1)).sum().backward()
        if number == 0:
            x.grad.zero_()
    optimizer.step()
    assert x.item() == -(SIZE + 1)


def test_adasum_skips_a_step_on_all_ranks():
    x = torch.zeros(1, requires_grad=True)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([x], 1), op=hvd.Adasum)
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    scaler.scale(x.sum() * (float("inf") if RANK == 0 else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (x.item(), scaler.get_scale()) == (0, 2)


class Doubling(hvd.compression.Compressor):
    @staticmethod
    def compress(tensor):
        return tensor * 2, None

    @staticmethod
    def decompress(tensor, ctx):
        return tensor / 2


@pytest.mark.parametrize("compression", [hvd.Compression.none, Doubling])
def test_nothing_is_reduced_twice_and_an_unused_parameter_stays(compression):
    used, unused = (torch.ones(2, requires_grad=True) for _ in range(2))
    sgd = torch.optim.SGD([used, unused], 1, weight_decay=0.5)
    optimizer = hvd.DistributedOptimizer(sgd, op=hvd.Sum, compression=compression)
    if RANK != 1:
        used.sum().backward()
    optimizer.synchronize()
    with pytest.warns(UserWarning, match="skip_synchronize"):
        optimizer.step()
    assert used.tolist() == [0.5 - max(SIZE - 1, 1)] * 2
    assert unused.tolist() == [1, 1]
    assert unused.grad is None


@pytest.mark.parametrize("compression", [hvd.Compression.none, Doubling])
@pytest.mark.parametrize("way", ["assign", "copy", "data"])
def test_gradients_may_be_written_by_hand(compression, way):
    x = torch.zeros(1, requires_grad=True)
    x.grad = torch.zeros(1)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD([x], 1), op=hvd.Sum, compression=compression
    )
    for _ in range(3):
        if way == "assign":
            x.grad = torch.ones(1)
        elif way == "copy":
            x.grad.data.copy_(torch.ones(1))
        else:
            x.grad.data = torch.ones(1)
        optimizer.step()
    assert x.item() == -3 * SIZE


def test_a_skipping_step_involves_no_other_rank():
    x = torch.zeros(1, requires_grad=True)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([x], 1))
    (x * (RANK + 1)).sum().backward()
    optimizer.synchronize()
    if RANK == 0:
        with optimizer.skip_synchronize():
            optimizer.step()
    assert x.item() == (-(SIZE + 1) / 2 if RANK == 0 else 0)


@several
def test_an_early_edit_is_refused():
    twins = Twins()
    twins.losses()[0].backward()
    if RANK == 1:
        twins.model[0].bias.grad.data.clamp_(-1e-9, 1e-9)
    with pytest.raises(RuntimeError, match=r"0\.bias.* was edited"):
        twins.optimizer.step()
    twins.train()


def test_parameters_may_be_added_and_gradients_kept():
    twins = Twins(wrap=False)
    twins.inner, twins.plain = (
        torch.optim.SGD(m[0].parameters(), 0.1) for m in (twins.model, twins.reference)
    )
    twins.wrap()
    twins.train()
    for optimizer, model in (twins.optimizer, twins.model), (twins.plain, twins.reference):
        optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.2})
    for _ in range(3):
        for optimizer, loss in zip((twins.optimizer, twins.plain), twins.losses(), strict=True):
            optimizer.zero_grad(set_to_none=False)
            loss.backward()
            optimizer.step()
    twins.check()


def test_a_new_optimizer_follows_one_that_only_some_ranks_have_collected():
    twins = Twins()
    twins.train(1)
    old = weakref.ref(twins.optimizer)
    cycle = [twins.optimizer]
    cycle.append(cycle if RANK == 0 else None)
    del twins.optimizer, cycle
    twins.wrap()
    assert old() is None
    twins.train()


def test_the_state_is_broadcast_without_a_step():
    twins = Twins(wrap=False)
    hvd.broadcast_optimizer_state(twins.inner, 0)
    assert not twins.inner.state
    twins.check(0)
    root = SIZE - 1
    twins.step_alone(root, lr=0.3)
    twins.wrap_and_broadcast(root)
    twins.train()
    moments = twins.inner.state[twins.model[0].bias]["exp_avg"].fill_(RANK)
    hvd.broadcast_optimizer_state(twins.optimizer, root)
    assert moments.eq(root).all()


@pytest.mark.parametrize("root_shares", [False, True])
def test_groups_share_a_learning_rate_only_if_the_roots_do(root_shares):
    groups = [{"params": [torch.nn.Parameter(torch.zeros(1))]} for _ in range(2)]
    optimizer = torch.optim.Adam(groups, lr=torch.tensor(0.5 + RANK))
    if root_shares != (RANK == 0):
        groups[0]["lr"] = torch.tensor(0.25)
    hvd.broadcast_optimizer_state(optimizer, 0)
    first, second = (group["lr"] for group in optimizer.param_groups)
    assert (first.item(), second.item()) == (0.5 if root_shares else 0.25, 0.5)
    assert (first is second) == root_shares


def test_the_state_may_be_reset():
    twins = Twins()
    twins.train()
    for optimizer in (twins.optimizer, twins.plain):
        optimizer.__setstate__({"state": collections.defaultdict(dict)})
    steps = []
    twins.optimizer.register_step_post_hook(lambda *_: steps.append(1))
    twins.train(2)
    assert_close(list(twins.model.parameters()), list(twins.reference.parameters()))
    assert len(steps) == 2


def test_a_closure_keeps_losses_of_several_elements():
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))

    def closure():
        losses = weight * torch.full((2 + RANK,), float(RANK))
        losses.mean().backward()
        return losses

    assert optimizer.step(closure).tolist() == [RANK] * (2 + RANK)
    assert weight.item() == pytest.approx(1 - (SIZE - 1) / 2)


def test_adasum_may_skip_only_alone():
    optimizer = Twins(op=hvd.Adasum).optimizer
    refusal = pytest.raises(AssertionError) if SIZE > 1 else contextlib.nullcontext()
    with refusal, optimizer.skip_synchronize():
        assert optimizer.step() is None


@several
def test_different_optimizers_are_named():
    optimizer = torch.optim.SGD([torch.ones(RANK + 1, requires_grad=True)], 0.1)
    with pytest.raises(hvd.HorovodInternalError, match="ranks 0 and 1 differ"):
        hvd.broadcast_optimizer_state(optimizer, 0)
