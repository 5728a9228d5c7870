"""The blocking ops under torch.library.opcheck and torch.compile."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from twins import RANK, SIZE, Twins

import halay.torch as hvd

SPLITS = [(RANK + i) % 3 for i in range(SIZE)]
# Inductor takes long, so it runs only on 2 ranks.
backends = pytest.mark.parametrize("backend", ["aot_eager", "inductor"][: 2 if SIZE == 2 else 1])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("name", "rows", "options"),
    [
        ("allreduce", 4, {"op": 1, "prescale": 2.0}),
        ("allreduce_", 4, {}),
        ("grouped_allreduce", 4, {"name": "group"}),
        ("grouped_allreduce_", 4, {}),
        ("broadcast", 4, {"root": SIZE - 1}),
        ("broadcast_", 4, {"root": 0}),
        ("allgather", RANK + 2, {}),
        ("grouped_allgather", RANK + 2, {}),
        ("alltoall", 2 * SIZE, {}),
        ("reducescatter", 2 * SIZE + 1, {}),
        ("grouped_reducescatter", 2 * SIZE + 1, {"op": 1}),
    ],
)
def test_opcheck(name, rows, options):
    tensors = [torch.randn(rows, width, requires_grad=name[-1] != "_") for width in (3, 2)]
    inputs = tensors if name.startswith("grouped") else tensors[0]
    results = torch.library.opcheck(getattr(torch.ops.halay, name).default, (inputs,), options)
    assert list(results.values()) == ["SUCCESS"] * 4


def all_ops(x):
    scattered = hvd.reducescatter(x.repeat(SIZE, 1), op=hvd.Sum) * hvd.size()
    first, second = hvd.grouped_allreduce([x, x.cos()], compression=hvd.Compression.fp16)
    gathered = hvd.allgather(x[: RANK + 1].sin(), name="rows")
    exchanged, counts = hvd.alltoall(x[:1].repeat(sum(SPLITS), 1), SPLITS)
    largest = hvd.allreduce(x, op=hvd.Max)
    count = hvd.allreduce_(counts.sum(), op=hvd.Sum)
    loss = (hvd.allreduce(x.exp()) * hvd.broadcast(x, SIZE - 1) + scattered + first * second).sum()
    return loss + gathered.square().sum() + exchanged.square().sum(), largest, count


@backends
def test_one_graph_gives_the_same_results_and_gradients(backend):
    compiled = torch.compile(all_ops, backend=backend, fullgraph=True)
    for _ in range(2):
        x = torch.randn(SIZE + 1, 3, requires_grad=True)
        expected, result = all_ops(x), compiled(x)
        assert_close(result, expected, atol=1e-2, rtol=1e-3)
        gradients = [torch.autograd.grad(outputs[0], x) for outputs in (result, expected)]
        assert_close(*gradients, atol=1e-2, rtol=1e-3)


@backends
def test_an_op_stays_in_a_graph_that_does_not_use_it(backend):
    @torch.compile(backend=backend, fullgraph=True)
    def step(x):
        results = [hvd.allreduce(x, op=hvd.Sum) for _ in range(2)]
        results += [hvd.allgather(x).sum() for _ in range(2)]
        return sum(results) if hvd.rank() == 0 else x + 1

    assert step(torch.ones(1)).item() == (4 * SIZE if RANK == 0 else 2)
    assert hvd.allreduce(torch.ones(2), op=hvd.Sum).tolist() == [SIZE, SIZE]


@backends
@pytest.mark.parametrize("op", [hvd.Max, hvd.Product])
def test_a_missing_gradient_is_refused_only_if_a_loss_needs_it(backend, op):
    @torch.compile(backend=backend, fullgraph=True)
    def both(x):
        return x.square().sum(), hvd.reducescatter(x * 2, op=op).sum()

    x = torch.ones(SIZE, requires_grad=True)
    both(x)[0].backward()
    assert x.grad.tolist() == [2] * SIZE
    with pytest.raises(hvd.UsageError, match="has no gradient"):
        both(x)[1].backward()


def test_graphs_whose_shapes_follow_from_the_job_are_cached_by_its_ranks(monkeypatch):
    monkeypatch.setattr(torch.compiler.config, "cache_key_tag", "mine")
    tags = []

    def note_tag(graph, _inputs):
        tags.append(torch.compiler.config.cache_key_tag)
        return graph

    for op in torch.ops.halay.allreduce, torch.ops.halay.alltoall, torch.ops.halay.reducescatter:
        torch.compile(lambda x, op=op: op(x), backend=note_tag, fullgraph=True)(torch.ones(SIZE))
    assert tags[0] == "mine" and tags[1] == tags[2]
    assert tags[1].startswith("mine") and str(list(range(SIZE))) in tags[1]


def test_no_op_may_enter_a_cuda_graph():
    for name in "allreduce", "grouped_allgather", "alltoall", "_adjoint":
        assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.halay, name).default.tags


@pytest.mark.skipif(SIZE != 2, reason="Inductor takes long")
def test_inductor_cuts_its_cuda_graphs_at_ordered_ops():
    from torch._inductor import config, scheduler, utils

    verdicts = {}

    def note_verdicts(nodes):
        for node in nodes:
            if isinstance(node, scheduler.ExternKernelSchedulerNode) and node.node.op_overload:
                verdicts[str(node.node.op_overload)] = utils.is_cudagraph_unsafe_op(node.node)
        return nodes

    x = torch.full((2, 2), RANK + 1.0)
    with config.patch(_pre_fusion_custom_pass=note_verdicts, force_disable_caches=True):
        total = torch.compile(lambda x: hvd.allreduce(x @ x, op=hvd.Sum), fullgraph=True)(x)
    assert total.tolist() == [[10, 10], [10, 10]]
    assert verdicts == {"aten.mm.out": False, "halay.allreduce.default": True}


def test_compiled_autograd_trains():
    twins = Twins()
    for _ in range(3):
        for optimizer, loss in zip((twins.optimizer, twins.plain), twins.losses(), strict=True):
            optimizer.zero_grad()
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
                loss.backward()
            optimizer.step()
    twins.check()


@backends
def test_a_model_that_is_compiled_in_pieces_trains(backend):
    twins = Twins()
    twins.train(forward=torch.compile(twins.model, backend=hvd.compile_backend(backend, 16)))


@pytest.mark.parametrize("op", [hvd.allreduce, hvd.allreduce_async, hvd.allgather, "norm"])
def test_forward_mode_is_refused(op):
    op = hvd.SyncBatchNorm(2) if op == "norm" else op
    x = torch.randn(3, 2)
    with pytest.raises((ValueError, RuntimeError), match=r"halay|functorch"):
        torch.func.jvp(op, (x,), (x,))
    with forward_ad.dual_level(), pytest.raises(ValueError, match="forward-mode"):
        op(forward_ad.make_dual(x, x))
