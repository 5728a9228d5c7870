"""PyTorch's own users of a process group, each against one process on the joint batch."""

import random
import time
from contextlib import nullcontext

import pytest
import torch
import torch._dynamo.backends.distributed  # Imported once here, rather than in each rank.
import torch._functorch.aot_autograd
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

WIDTH, ROWS, STEPS = 13, 4, 3  # No count of ranks divides the width.


def network(seed=0, layers=3, width=WIDTH, dtype=torch.float64):
    torch.manual_seed(seed)
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)]
    return nn.Sequential(*blocks).to(dtype)


def batch(step, ranks, width=WIDTH, dtype=torch.float64):
    """The inputs and targets of these ranks, one after the other."""
    seeds = [torch.Generator().manual_seed(100 * step + rank) for rank in ranks]
    return torch.cat([torch.randn(2, ROWS, width, generator=each) for each in seeds], 1).to(dtype)


def loss_of(model, data):
    output = model(data[0])
    return nn.functional.mse_loss(output, data[1].to(output.dtype))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def train(model, ranks, optimizer=None, steps=range(STEPS), **form):
    optimizer = optimizer or sgd(model)
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, batch(step, ranks, **form)).backward()
        optimizer.step()
    return model


def weights(model):
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return torch.cat([tensor.detach().flatten() for tensor in whole])


def assert_same(model, alone, tolerance=1e-10):
    assert_close(weights(model), weights(alone), rtol=0, atol=tolerance)


def sharded(model, shape, **options):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    for module in *model, model:
        fully_shard(module, mesh=mesh, **options)
    return model


def test_ddp_starts_from_rank_0_and_averages(everywhere):
    @everywhere
    def _(rank, size):
        alone = train(network(), range(size))
        for options in {}, {"gradient_as_bucket_view": True}, {"static_graph": True}:
            model = network(seed=rank)
            model.register_buffer("mark", torch.tensor(rank + 7))
            assert_same(train(DDP(model, bucket_cap_mb=0.001, **options), [rank]), alone)
            assert model.mark == 7


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = network(layers=5)

    def forward(self, inputs, branch):
        return self.branches[branch](self.branches[0](inputs))


def test_ddp_with_unused_parameters(everywhere):
    def run(model, ranks):
        optimizer = sgd(model)
        for step in range(STEPS):
            optimizer.zero_grad()
            for rank in ranks:
                inputs, targets = batch(step, [rank])
                output = model(inputs, 1 + rank * step % 3)
                (nn.functional.mse_loss(output, targets) / len(ranks)).backward()
            optimizer.step()
        return model

    @everywhere
    def _(rank, size):
        model = run(DDP(Branches(), find_unused_parameters=True, bucket_cap_mb=0.001), [rank])
        assert_same(model, run(Branches(), range(size)))
        assert model.module.branches[4][0].weight.grad is None


def test_ddp_accumulates_under_no_sync(everywhere):
    def run(model, ranks, no_sync):
        optimizer = sgd(model)
        for step in range(2 * STEPS):
            with no_sync() if step % STEPS < STEPS - 1 else nullcontext():
                loss_of(model, batch(step, ranks)).backward()
            if step % STEPS == STEPS - 1:
                optimizer.step()
                optimizer.zero_grad()
        return model

    @everywhere
    def _(rank, size):
        model = DDP(network())
        assert_same(run(model, [rank], model.no_sync), run(network(), range(size), nullcontext))


def test_ddp_joins_ranks_with_uneven_inputs(everywhere):
    @everywhere
    def _(rank, size):
        steps = [2, 5, 3][:size]
        model, alone = DDP(network(), bucket_cap_mb=0.001), network()
        with model.join(divide_by_initial_world_size=False):
            train(model, [rank], steps=range(steps[rank]))
        optimizer = sgd(alone)
        for step in range(max(steps)):
            train(alone, [each for each in range(size) if step < steps[each]], optimizer, [step])
        assert_same(model, alone)


def test_a_future_has_its_value_once_wait_has_returned(on_ranks):
    """DDP's join() relies on it."""

    @on_ranks
    def _(rank, size):
        for is_made_first in [False, True] * 50:
            work = dist.all_reduce(torch.ones(1), async_op=True)
            if is_made_first:
                work.get_future()
            work.wait()
            assert work.get_future().value()[0] == size


def test_ddp_with_powersgd_on_several_buckets_and_uneven_delays(everywhere):
    """PowerSGD is linear in the gradients, so one rank with the joint batch gets the same."""

    def compressed(group):
        model = DDP(network(layers=6, width=24), process_group=group, bucket_cap_mb=0.004)
        state = powerSGD_hook.PowerSGDState(group, 2, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return model, state

    @everywhere
    def _(rank, size):
        own = dist.new_group([rank], use_local_synchronization=True)
        (model, state), (alone, _) = compressed(dist.group.WORLD), compressed(own)
        delays = random.Random(rank)
        for parameter in model.parameters() if rank > 0 else ():
            parameter.register_hook(
                lambda _: time.sleep(delays.choice([0, 0, 0.001, 0.004 * rank]))
            )
        form = {"steps": range(8), "width": 24}
        assert_same(train(model, [rank], **form), train(alone, range(size), **form), 1e-8)
        assert len(state.p_memory_dict) >= 4 and state.compression_stats()[0] > 2


def test_ddp_with_the_float16_hook(everywhere):
    @everywhere
    def _(rank, size):
        model, alone = DDP(network(), bucket_cap_mb=0.001), train(network(), range(size))
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        assert_same(train(model, [rank]), alone, 5e-4)
        assert all(p.grad.equal(p.grad.half().double()) for p in model.parameters())


def test_ddp_with_a_sparse_embedding(everywhere):
    def run(wrap, ranks):
        layers = network()
        model = wrap(nn.Sequential(nn.Embedding(40, WIDTH, sparse=True).double(), layers))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for step in range(STEPS):
            inputs, targets = batch(step, ranks)
            optimizer.zero_grad()
            loss_of(model, (inputs.argmax(1), targets)).backward()
            optimizer.step()
        assert next(model.parameters()).grad.is_sparse
        return model

    @everywhere
    def _(rank, size):
        assert_same(run(DDP, [rank]), run(lambda model: model, range(size)))


class Traced(nn.Sequential):
    def forward(self, inputs):  # Dynamo starts no graph in torch's own modules.
        return self[1](self[0](inputs))


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.external)]
)
def test_compiled_ddp_and_compiled_collectives(on_ranks, backend):
    def spread(x):
        world = dist.group.WORLD
        return (
            functional.all_gather_tensor(functional.all_reduce(x, "sum", world) * x, 0, world) + 1
        )

    @on_ranks
    def _(rank, size):
        width = 400  # Each layer fills a bucket, at which the graph is split.
        model = DDP(Traced(*network(layers=2, width=width)), bucket_cap_mb=1)
        model = torch.compile(model, backend=backend)
        alone = train(network(layers=2, width=width), range(size), width=width)
        assert_same(train(model, [rank], width=width), alone)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
        found = torch.compile(spread, backend=backend, fullgraph=True)(torch.tensor([rank + 1.0]))
        assert found.tolist() == [7, 13, 19]


@pytest.mark.parametrize(
    "hosts, shape", [("aaa", (3,)), ("aba", (3,)), ("aaaa", (2, 2)), ("aabb", (2, 2))]
)
def test_fsdp2(on_ranks, hosts, shape):
    def body(rank, size):
        form = {"dtype": torch.float32}
        alone = train(network(**form), range(size), **form)
        assert_same(train(sharded(network(**form), shape), [rank], **form), alone, 1e-6)
        for reduced in torch.float32, torch.bfloat16:
            policy = MixedPrecisionPolicy(torch.bfloat16, reduced)
            model = sharded(network(**form), shape, mp_policy=policy, reshard_after_forward=False)
            assert_same(train(model, [rank], **form), alone, 5e-3)

    on_ranks(body, hosts)


def test_zero_redundancy_optimizer(everywhere):
    @everywhere
    def _(rank, size):
        alone = network()
        train(alone, range(size), whole := torch.optim.Adam(alone.parameters(), lr=0.1))
        for as_views in False, True:
            model = DDP(network())
            optimizer = ZeroRedundancyOptimizer(
                model.parameters(), torch.optim.Adam, parameters_as_bucket_view=as_views, lr=0.1
            )
            assert_same(train(model, [rank], optimizer), alone)
            optimizer.consolidate_state_dict(to=1)
            if rank == 1:
                assert_close(optimizer.state_dict()["state"], whole.state_dict()["state"])


def test_dtensor_redistributes(everywhere):
    @everywhere
    def _(rank, size):
        mesh, whole = init_device_mesh("cpu", (size,)), torch.arange(35.0).view(7, 5)
        placements = Shard(0), Shard(1), Replicate()
        sources = [distribute_tensor(whole + rank, mesh, [each]) for each in placements]
        share = whole - 1 if rank == 0 else torch.ones(7, 5) * (rank == 1)
        sources.append(DTensor.from_local(share, mesh, [Partial()]))
        sources.append(DTensor.from_local(whole - rank, mesh, [Partial("max")]))
        for source in sources:
            for target in placements:
                own = whole.chunk(size, target.dim)[rank] if target.is_shard() else whole
                assert source.redistribute(mesh, [target]).to_local().tolist() == own.tolist()


@pytest.mark.parametrize("hosts, shape", [("aaa", (1, 3)), ("abab", (2, 2))])
def test_tensor_parallelism_under_fsdp2(on_ranks, hosts, shape):
    def body(rank, size):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
        plan = {"0.0": ColwiseParallel(), "1.0": RowwiseParallel()}
        model = parallelize_module(network(layers=2, width=12), mesh["tensor"], plan)
        if shape[0] > 1:
            fully_shard(model, mesh=mesh["data"])
        train(model, [rank // shape[1]], width=12)
        assert_same(model, train(network(layers=2, width=12), range(shape[0]), width=12))

    on_ranks(body, hosts)


def test_pipelines(everywhere):
    schedules = [
        (pipelining.Schedule1F1B, 1),
        (pipelining.ScheduleGPipe, 1),
        (pipelining.ScheduleInterleaved1F1B, 2),
    ]

    @everywhere
    def _(rank, size):
        for kind, stages_per_rank in schedules:
            count, parts = stages_per_rank * size, range(2 * size)
            model, alone = network(layers=count), train(network(layers=count), parts)
            cpu, optimizer = torch.device("cpu"), sgd(model)
            stages = [
                pipelining.PipelineStage(model[i], i, count, cpu) for i in range(rank, count, size)
            ]
            schedule = kind(stages if stages[1:] else stages[0], len(parts), nn.functional.mse_loss)
            for step in range(STEPS):
                inputs, targets = batch(step, parts)
                optimizer.zero_grad()
                schedule.step(*[inputs][: rank == 0], target=targets if rank == size - 1 else None)
                optimizer.step()
            assert_same(model[rank::size], alone[rank::size])


@pytest.mark.parametrize("saving, loading", [("aaa", "aa"), ("ab", "aba")])
def test_checkpoints_load_on_another_count_of_ranks(on_ranks, tmp_path, saving, loading):
    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def save(rank, size):
        model = sharded(network(), (size,))
        train(model, [rank], optimizer := sgd(model))
        checkpoint.save(state_of(model, optimizer), checkpoint_id=tmp_path / "blocking")
        # Its thread needs a group of its own, since training goes on meanwhile.
        saved = checkpoint.async_save(
            state_of(model, optimizer),
            checkpoint_id=tmp_path / "async",
            process_group=dist.new_group(),
        )
        train(model, [rank], optimizer)
        saved.result()

    def load(rank, size):
        alone = network()
        train(alone, range(len(saving)), whole := sgd(alone))
        train(alone, range(size), whole)
        for name in "blocking", "async":
            model = sharded(network(seed=1), (size,))
            state = state_of(model, optimizer := sgd(model))
            checkpoint.load(state, checkpoint_id=tmp_path / name)
            set_state_dict(
                model,
                optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )
            assert_same(train(model, [rank], optimizer), alone)

    on_ranks(save, saving)
    on_ranks(load, loading)


def name_of(group):
    return group._get_backend(torch.device("cpu")).name()


def assert_trains(ranks, group=None):
    if dist.get_rank() in ranks:
        model = train(DDP(network(), process_group=group), [dist.get_rank()])
        assert_same(model, train(network(), ranks))


@pytest.mark.parametrize(
    "world, inner",
    [("cpu:halay", None), ("gloo", "halay"), ("halay", "gloo"), ("cpu:gloo,cuda:halay", "halay")],
)
def test_groups_of_other_back_ends_beside_it(on_ranks, world, inner):
    def body(rank, size):
        assert name_of(dist.group.WORLD) == world.split(",")[0].removeprefix("cpu:")
        for ranks in [0, 2], [0, 1, 2]:
            group = dist.new_group(ranks, backend=inner)
            assert rank not in ranks or name_of(group) == (inner or "halay")
            assert_trains(ranks, group)
        assert_trains(range(size))
        dist.barrier()
        dist.destroy_process_group()

    on_ranks(body, backend=world)


def test_under_the_detailed_checks_of_torch(on_ranks, monkeypatch, request):
    monkeypatch.setenv("TORCH_DISTRIBUTED_DEBUG", "DETAIL")
    level = dist.get_debug_level()
    request.addfinalizer(lambda: dist.set_debug_level(level))
    dist.set_debug_level_from_env()

    @on_ranks
    def _(rank, size):
        assert dist.group.WORLD._get_backend(torch.device("cpu")).wrapped_pg.name() == "halay"
        assert_trains(range(size))
        assert_trains([1, 2], dist.new_group([1, 2]))
        assert_same(train(sharded(network(), (size,)), [rank]), train(network(), range(size)))
        with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
            dist.all_reduce(torch.ones(rank + 1))
        dist.destroy_process_group()
