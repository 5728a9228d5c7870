import copy
import functools
import io
import itertools
import pickle
import random
import signal

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close
from twins import RANK, SIZE, Twins, several

import halay.torch as hvd

OPTIMIZERS = {
    "SGD": lambda p: optim.SGD(p, 0.05),
    "SGD-nesterov": lambda p: optim.SGD(p, 0.05, 0.9, 0, 0.1, nesterov=True, foreach=True),
    "SGD-dampened": lambda p: optim.SGD(p, 0.05, 0.9, 0.3, fused=True),
    "Adam": lambda p: optim.Adam(p, 0.01, weight_decay=0.1, amsgrad=True),
    "Adam-foreach": lambda p: optim.Adam(p, 0.01, foreach=True, maximize=True),
    "AdamW": lambda p: optim.AdamW(p, 0.01),
    "AdamW-fused": lambda p: optim.AdamW(p, torch.tensor(0.01), fused=True),
    "RMSprop": lambda p: optim.RMSprop(p, 0.01, momentum=0.5, centered=True),
    "Adagrad": lambda p: optim.Adagrad(p, 0.05, 0.1, initial_accumulator_value=0.2),
    "Adagrad-foreach": lambda p: optim.Adagrad(p, 0.05, foreach=True),
    "Adagrad-fused": lambda p: optim.Adagrad(p, 0.05, fused=True),
    "Adadelta": optim.Adadelta,
    "Adamax": optim.Adamax,
    "NAdam": optim.NAdam,
    "RAdam": optim.RAdam,
    "ASGD": lambda p: optim.ASGD(p, t0=1),
    "Rprop": optim.Rprop,
    "Adafactor": optim.Adafactor,
}


def sharded(make=OPTIMIZERS["AdamW"], **options):
    return Twins(make, sharded=True, **options)


def assert_same_checkpoint(checkpoint, plain, tolerance=1e-9):
    expected = plain.state_dict()
    assert_close(checkpoint["state"], expected["state"], atol=tolerance, rtol=0)
    assert all(type(entry) is dict for entry in checkpoint["state"].values())
    assert checkpoint["param_groups"] == expected["param_groups"]


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def state_bytes(optimizer):
    tensors = [v for entry in optimizer.state.values() for v in entry.values() if v.dim() > 0]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def backward(twins):
    for optimizer, loss in zip((twins.optimizer, twins.plain), twins.losses(), strict=True):
        optimizer.zero_grad()
        loss.backward()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_and_checkpoint_are_those_of_the_plain_optimizer(name):
    twins = sharded(OPTIMIZERS[name])
    twins.train(4)
    assert_same_checkpoint(saved(twins.optimizer.state_dict()), twins.plain)


@pytest.mark.skipif(not hasattr(optim, "Muon"), reason="this torch has no Muon")
def test_muon_is_sharded_by_whole_tensors():
    sharded(lambda p: optim.Muon([each for each in p if each.dim() == 2])).train()


class Odd(nn.Module):
    """Parameters of each awkward form, of which a pass uses those that it is told to."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        options = {"dtype": torch.float64}
        self.values = nn.ParameterList(
            [
                torch.randn((), **options),
                torch.randn(1, **options),
                torch.randn(0, 3, **options),
                torch.randn(2, **options),
                torch.randn(7, 11, **options),
                torch.randn(5, 13, **options).t(),
                torch.randn(3, 4, 2, 5, **options).to(memory_format=torch.channels_last),
                torch.randn(6, 8, **options)[:, ::2],
                torch.randn(19, dtype=torch.complex128),
            ]
        )

    def forward(self, used, shift):
        return sum((self.values[i] - shift * (i + 1)).abs().square().sum() for i in used)


@pytest.mark.parametrize("seed", range(8))
def test_random_loops(seed):
    plan = random.Random(seed)
    kind = [optim.AdamW, optim.RMSprop, optim.Adagrad, lambda p, lr: optim.SGD(p, lr, 0.9)]

    def make(model):
        values = list(model.values)
        groups = [{"params": values[:4], "weight_decay": 0.2}, {"params": values[4:7], "lr": 0.003}]
        return kind[seed % 4](groups, lr=0.01)

    models = model, reference = Odd(), Odd()
    optimizer, plain = hvd.DistributedOptimizer(make(model), sharded=True), make(reference)
    pair = optimizer, plain
    schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.9) for each in pair]
    known = 7
    for step in range(24):
        if step == 5:
            known = 9
            for each, owner in zip(pair, models, strict=True):
                each.add_param_group({"params": list(owner.values)[7:]})
            schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.9) for each in pair]
        frozen = plan.randrange(known) if step < 12 else None
        for owner, i in itertools.product(models, range(9)):
            owner.values[i].requires_grad_(i != frozen)
        to_none = plan.random() < 0.7
        for each in pair:
            each.zero_grad(to_none)
        is_steady = step // 4 % 2 == 1
        for rank in range(SIZE):
            for _ in range(1 if is_steady else plan.randrange(3)):
                used = range(known) if is_steady else plan.sample(range(known), 3)
                shift = plan.random()
                (reference(used, shift) / SIZE).backward()
                if rank == RANK:
                    model(used, shift).backward()
        event = plan.choice(["", "", "", "", "clip", "save", "reload", "broadcast"])
        if event == "clip":
            optimizer.synchronize()
            assert_close(*[nn.utils.clip_grad_norm_(owner.parameters(), 1.0) for owner in models])
            with optimizer.skip_synchronize():
                optimizer.step()
        else:
            optimizer.step()
        plain.step()
        for scheduler in schedulers:
            scheduler.step()
        if event == "save" and step % SIZE == RANK:
            assert_same_checkpoint(optimizer.state_dict(), plain)
        elif event == "reload":
            optimizer.load_state_dict(saved(optimizer.state_dict()))
        elif event == "broadcast":
            hvd.broadcast_optimizer_state(optimizer, step % SIZE)
        assert_close(model.state_dict(), reference.state_dict(), atol=1e-9, rtol=0)
    assert_same_checkpoint(optimizer.state_dict(), plain)
    assert [p.stride() for p in model.values] == [p.stride() for p in reference.values]


@pytest.mark.parametrize(
    "shapes", [[(300, 300)], [(40,)] * 200, [(500, 64), (64,), *[(64, 64), (64,)] * 5, (3,)]]
)
@pytest.mark.parametrize("name", ["AdamW", "Adagrad"])
def test_each_rank_keeps_its_share_of_the_state(shapes, name):
    weights = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    optimizer = hvd.DistributedOptimizer(OPTIMIZERS[name](weights), sharded=True)
    share = sum(each.nbytes for each in weights) * (2 if name == "AdamW" else 1) / SIZE
    for _ in range(2):
        sum(each.sum() for each in weights).backward()
        optimizer.step()
        assert state_bytes(optimizer) == pytest.approx(share, rel=0.05)
        optimizer.load_state_dict(optimizer.state_dict())


def test_gradients_are_whole_after_synchronize():
    twins = sharded()
    for _ in range(3):
        twins.train(2)
        backward(twins)
        twins.optimizer.synchronize()
        for ours, theirs in zip(
            twins.model.parameters(), twins.reference.parameters(), strict=True
        ):
            assert_close(ours.grad, theirs.grad)
            ours.grad.clamp_(-0.01, 0.01)
            theirs.grad.clamp_(-0.01, 0.01)
        with twins.optimizer.skip_synchronize():
            twins.optimizer.step()
        twins.plain.step()
        twins.check()


def test_gradients_that_are_never_cleared_add_up():
    twins = sharded(OPTIMIZERS["SGD-nesterov"])
    twins.plain.param_groups[0]["foreach"] = False  # That one would write to the gradients.
    for _ in range(4):
        for optimizer, loss in zip((twins.optimizer, twins.plain), twins.losses(), strict=True):
            loss.backward()
            optimizer.step()
    twins.check()


@pytest.mark.parametrize("name", ["AdamW", "SGD-dampened"])
def test_grad_scaler_skips_a_step_that_overflows_on_one_rank(name):
    twins = Twins(OPTIMIZERS[name], wrap=False)
    twins.model.float(), twins.reference.float()
    twins.wrap(sharded=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for step in range(5):
        own, joint = (each.float() for each in twins.batch())
        twins.optimizer.zero_grad()
        scaler.scale(twins.model(own).square().mean()).backward(retain_graph=True)
        if step == 2 and RANK == SIZE - 1:
            (twins.model[0].weight[0, 0] * float("inf")).backward()
        scaler.step(twins.optimizer)
        scaler.update()
        if step != 2:
            twins.plain.zero_grad()
            twins.reference(joint).square().mean().backward()
            twins.plain.step()
    twins.check(1e-5)
    assert scaler.get_scale() == 512
    assert_same_checkpoint(twins.optimizer.state_dict(), twins.plain, 1e-5)


def test_a_closure_and_hooks_see_whole_weights():
    twins = sharded()
    seen = []
    for has_hooks in (False, True, True):
        own, joint = twins.batch()

        def step(model, optimizer, rows):
            def closure():
                optimizer.zero_grad()
                (loss := model(rows).square().mean()).backward()
                return loss

            return optimizer.step(closure)

        if has_hooks:
            twins.optimizer.register_step_post_hook(
                lambda *_: seen.append(twins.model[0].weight.clone())
            )
        assert_close(
            step(twins.model, twins.optimizer, own), step(twins.reference, twins.plain, joint)
        )
        twins.check()
    assert_close(seen[-1], twins.reference[0].weight)


def test_a_hook_may_clip():
    twins = sharded()
    for model, optimizer in ((twins.model, twins.optimizer), (twins.reference, twins.plain)):

        def clip(*_, model=model):
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)

        optimizer.register_step_pre_hook(clip)
    twins.train()
    assert_same_checkpoint(twins.optimizer.state_dict(), twins.plain)


@pytest.mark.parametrize("has_closure", [False, True])
def test_a_hook_on_one_rank_sees_the_average(has_closure):
    twins, seen = sharded(), []
    if RANK == 0:
        twins.optimizer.register_step_post_hook(
            lambda *_: seen.append(twins.model[0].weight.grad.clone())
        )
    for _ in range(3):
        backward(twins)
        twins.optimizer.step((lambda: None) if has_closure else None)
        twins.plain.step()
        twins.check()
        if RANK == 0:
            assert_close(seen.pop(), twins.reference[0].weight.grad)


def test_a_signal_handler_never_finds_half_an_update():
    class Signalling(dict):
        def get(self, name, default=None):
            if name == "decoupled_weight_decay":
                signal.raise_signal(signal.SIGUSR1)
            return super().get(name, default)

    twins, checkpoints = sharded(), []
    twins.train()
    before = signal.signal(
        signal.SIGUSR1, lambda *_: checkpoints.append(twins.optimizer.state_dict())
    )
    try:
        if RANK == 0:
            twins.inner.param_groups[0] = Signalling(twins.inner.param_groups[0])
        twins.train(1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    if RANK == 0:
        assert_same_checkpoint(checkpoints[0], twins.plain)


def halve_in_place(optimizer):
    for entry in optimizer.state.values():
        entry["exp_avg"].mul_(0.5)


def rebuild_entries(optimizer):
    for parameter, entry in optimizer.state.items():
        optimizer.state[parameter] = {key: value.clone() for key, value in entry.items()}


def put_in_whole_tensors(optimizer):
    for parameter, entry in optimizer.state.items():
        entry["exp_avg"] = torch.arange(parameter.numel()).view_as(parameter).double()


def add_slow_weights(optimizer):
    for parameter, entry in optimizer.state.items():
        entry["slow"] = parameter.detach().clone()


@pytest.mark.parametrize(
    "edit", [halve_in_place, rebuild_entries, put_in_whole_tensors, add_slow_weights]
)
def test_all_ranks_may_edit_the_state(edit):
    twins = sharded()
    twins.train()
    for optimizer in twins.optimizer, twins.plain:
        edit(optimizer)
    twins.train()
    assert_same_checkpoint(twins.optimizer.state_dict(), twins.plain)


@several
@pytest.mark.parametrize(
    ("edit", "words"), [(halve_in_place, "only some ranks"), (put_in_whole_tensors, "replaced")]
)
def test_a_state_that_is_half_edited_is_not_saved(edit, words):
    twins = sharded()
    twins.train()
    if RANK == 0:
        edit(twins.optimizer)
        with pytest.raises(RuntimeError, match=words):
            twins.optimizer.state_dict()
    hvd.barrier()


@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_edit_of_one_small_parameters_state_is_saved(is_loaded):
    twins = sharded()
    twins.train()
    if is_loaded:
        twins.optimizer.load_state_dict(saved(twins.plain.state_dict()))
        twins.train()
    twins.optimizer.state[twins.model[2].bias]["exp_avg"].zero_()
    twins.plain.state[twins.reference[2].bias]["exp_avg"].zero_()
    hvd.barrier()
    assert_same_checkpoint(twins.optimizer.state_dict(), twins.plain)
    twins.train()


@several
def test_the_state_of_another_shape_is_refused():
    twins = sharded()
    twins.train()
    weight = nn.Parameter(torch.ones(9))
    twins.optimizer.state[weight] = twins.optimizer.state.pop(twins.model[0].weight)
    twins.optimizer.param_groups[0]["params"][0] = weight
    weight.sum().backward()
    with pytest.raises(RuntimeError, match="state of another shape"):
        twins.optimizer.step()


def test_sparse_gradients():
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(nn.Embedding(20, 3, sparse=True).double())
    model, reference = models
    optimizer = hvd.DistributedOptimizer(optim.Adagrad(model.parameters()), sharded=True)
    plain = optim.Adagrad(reference.parameters())
    for step in range(3):
        rows = torch.arange(2 * SIZE).reshape(SIZE, 2) * (step + 1) % 20
        for each, loss in ((optimizer, model(rows[RANK])), (plain, reference(rows))):
            each.zero_grad()
            loss.square().mean().backward()
            each.step()
    assert_close(model.weight, reference.weight)


@pytest.mark.parametrize(
    "options",
    [
        {"compression": hvd.Compression.fp16},
        {"op": hvd.Sum},
        {"gradient_predivide_factor": 4.0},
        {"backward_passes_per_step": 2, "groups": 2},
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_options_and_types_act_as_without_sharding(options, dtype):
    results = []
    for is_sharded in (False, True):
        twins = Twins(lambda p: optim.SGD(p, 0.1, 0.5), wrap=False)
        twins.model.to(dtype)
        twins.wrap(sharded=is_sharded, **options)
        for _ in range(3):
            twins.optimizer.zero_grad()
            for _ in range(options.get("backward_passes_per_step", 1)):
                twins.model(twins.batch()[0].to(dtype)).square().mean().backward()
            twins.optimizer.step()
        results.append(twins.model.state_dict())
    assert_close(*results, atol=1e-6 if dtype == torch.float32 else 0.01, rtol=0)


@several
def test_a_checkpoint_loads_with_another_number_of_ranks():
    twins = sharded()
    twins.train()
    checkpoint = saved(twins.optimizer.state_dict())
    fewer = hvd.add_process_set(list(range(1, SIZE)))
    if RANK > 0:
        inner = optim.AdamW(twins.model.parameters())
        optimizer = hvd.DistributedOptimizer(inner, sharded=True, process_set=fewer)
        optimizer.load_state_dict(checkpoint)
        for _ in range(2):
            own, joint = twins.batch()
            losses = twins.model(own), twins.reference(joint[1:])
            for each, loss in zip((optimizer, twins.plain), losses, strict=True):
                each.zero_grad()
                loss.square().mean().backward()
                each.step()
        twins.check()
        assert_same_checkpoint(optimizer.state_dict(), twins.plain)
    hvd.barrier()
    hvd.remove_process_set(fewer)


def test_every_way_of_copying_gives_the_whole_state():
    twins = sharded()
    twins.train()
    if RANK == 0:
        for copied in (copy.deepcopy(twins.inner), pickle.loads(pickle.dumps(twins.inner))):
            assert_same_checkpoint(copied.state_dict(), twins.plain)
        assert_same_checkpoint(twins.inner.state_dict(), twins.plain)
    twins.train()


@pytest.mark.parametrize("is_sharded", [False, True])
def test_wrapping_anew_keeps_the_state(is_sharded):
    twins = sharded()
    twins.train()
    twins.wrap(sharded=is_sharded)
    twins.train()
    twins.wrap(sharded=True)
    twins.train()
    assert_same_checkpoint(twins.optimizer.state_dict(), twins.plain)


def test_a_state_from_one_rank_is_broadcast_and_cut():
    twins = Twins(wrap=False)
    twins.step_alone(SIZE - 1, steps=2)
    twins.wrap(sharded=True)
    hvd.broadcast_parameters(twins.model.state_dict(), SIZE - 1)
    hvd.broadcast_optimizer_state(twins.optimizer, SIZE - 1)
    twins.train()


@several
def test_ranks_with_fewer_steps_join():
    twins = sharded()
    for _ in range(2):
        twins.train(2)
        for step in range(SIZE - 1):
            own, joint = twins.batch()
            if step < RANK:
                twins.optimizer.zero_grad()
                twins.model(own).square().mean().backward()
                twins.optimizer.step()
            twins.plain.zero_grad()
            (twins.reference(joint[step + 1 :]).square().mean((1, 2)).sum() / SIZE).backward()
            twins.plain.step()
        hvd.join()
        twins.train(1)
        assert_same_checkpoint(twins.optimizer.state_dict(), twins.plain)


@several
def test_a_step_without_gradients_may_follow_a_join():
    twins = sharded()
    twins.train()
    if RANK > 0:
        twins.optimizer.zero_grad()
        (0 * twins.model(twins.model[0].bias).sum()).backward()
        twins.optimizer.step()
    twins.plain.zero_grad(set_to_none=False)
    twins.plain.step()
    hvd.join()
    twins.optimizer.zero_grad()
    twins.optimizer.step()
    with twins.optimizer.skip_synchronize():
        twins.optimizer.step()
    twins.train()


@several
def test_a_step_with_a_ranks_own_gradients_is_refused():
    twins = sharded()
    backward(twins)
    with pytest.raises(RuntimeError, match="own gradients"), twins.optimizer.skip_synchronize():
        twins.optimizer.step()
    twins.train()


@several
def test_parameters_that_share_memory_are_refused():
    memory = torch.zeros(6)
    weights = [nn.Parameter(memory[:4]), nn.Parameter(memory[2:])]
    optimizer = hvd.DistributedOptimizer(optim.SGD(weights, 0.1), sharded=True)
    sum(each.sum() for each in weights).backward()
    with pytest.raises(ValueError, match="shares its memory"):
        optimizer.step()


class Normalized(optim.SGD):
    def step(self, closure=None):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        return super().step(closure)


@pytest.mark.parametrize("kind", [optim.LBFGS, optim.SparseAdam, Normalized])
def test_other_optimizers_are_refused_by_name(kind):
    with pytest.raises(ValueError, match=f"{kind.__name__} cannot be sharded"):
        sharded(kind)


def test_a_step_that_has_been_replaced_is_refused():
    twins = Twins(wrap=False)
    optim.lr_scheduler.StepLR(twins.inner, 1)
    step = twins.inner.step
    twins.inner.step = functools.wraps(step)(lambda: step())
    with pytest.raises(ValueError, match="has been replaced"):
        twins.wrap(sharded=True)


def test_adasum_and_an_elastic_state_are_refused():
    with pytest.raises(ValueError, match="Adasum cannot be sharded"):
        sharded(op=hvd.Adasum)
    twins = sharded()
    with pytest.raises(ValueError, match="cannot hold a sharded optimizer"):
        hvd.elastic.TorchState(twins.model, twins.optimizer)
