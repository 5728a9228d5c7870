"""Each call against a result that is computed from the values of all ranks."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor  # assert_close would import it in each rank.
from torch.distributed import ReduceOp
from torch.distributed.distributed_c10d import _coalescing_manager
from torch.testing import assert_close

# The names of torch 2.13.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

SHAPES = (), (0,), (5, 3), (70_001,)
REDUCTIONS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def values(rank, shape, dtype=torch.float32, to=0):
    seed = torch.Generator().manual_seed(100 * rank + to)
    return torch.randint(0, 2 if dtype == torch.bool else 6, shape, generator=seed).to(dtype)


def strided(tensor):
    return torch.stack([tensor, torch.zeros_like(tensor)], dim=-1)[..., 0]


def blank(shape, dtype=torch.float32):
    return torch.full(shape, 99).to(dtype)


def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


def cases():
    return itertools.product(SHAPES, (torch.clone, strided))


def test_every_reduce_op_and_dtype(everywhere):
    dtypes = (
        torch.half,
        torch.bfloat16,
        torch.double,
        torch.int8,
        torch.int16,
        torch.long,
        torch.bool,
    )

    @everywhere
    def _(rank, size):
        for (op, combine), dtype in itertools.product(REDUCTIONS.items(), dtypes):
            tensor = values(rank, (1001,), dtype)
            if dtype.is_floating_point and combine.__name__.startswith("bitwise"):
                with pytest.raises(RuntimeError, match="Bit.* is not defined for"):
                    dist.all_reduce(tensor, op)
                continue
            expected = functools.reduce(combine, (values(r, (1001,), dtype) for r in range(size)))
            dist.all_reduce(tensor, op)
            same(tensor, expected)
            whole, part = values(rank, (1001,), dtype).repeat(size), blank((1001,), dtype)
            reduce_scatter_single(part, whole, op)
            same(part, expected)


def test_averages_and_factors(everywhere):
    @everywhere
    def _(rank, size):
        large = torch.full((9,), 60_000, dtype=torch.half)
        dist.all_reduce(large, ReduceOp.AVG)
        same(large, torch.full((9,), 60_000, dtype=torch.half))
        expected = sum(values(r, (size, 7)) * (r + 0.5) for r in range(size))
        for factor in rank + 0.5, torch.tensor([rank + 0.5]):
            op = dist._make_nccl_premul_sum(factor)
            tensor, part = values(rank, (size, 7)), blank((7,))
            reduce_scatter_single(part, tensor.view(-1), op)
            same(tensor, values(rank, (size, 7)))
            same(part, expected[rank])
            dist.all_reduce(tensor, op)
            same(tensor, expected)
        small = values(rank, (7,), torch.float8_e4m3fn)
        dist.all_reduce(small)
        same(small.float(), sum(values(r, (7,)) for r in range(size)))
        dist.broadcast(small := values(rank, (7,), torch.float8_e5m2), 1)
        same(small.float(), values(1, (7,)))


def test_rooted_collectives(everywhere):
    @everywhere
    def _(rank, size):
        for (shape, lay_out), root in itertools.product(cases(), (0, size - 1)):
            own, is_root = values(rank, shape), rank == root
            dist.broadcast(tensor := lay_out(own), root)
            same(tensor, values(root, shape))
            dist.reduce(tensor := lay_out(own), root)
            same(tensor, sum(values(r, shape) for r in range(size)) if is_root else own)
            outputs = [lay_out(blank(shape)) for _ in range(size)] if is_root else None
            dist.gather(lay_out(own), outputs, root)
            same(outputs, [values(r, shape) for r in range(size)] if is_root else None)
            inputs = [lay_out(values(rank, shape, to=r)) for r in range(size)] if is_root else None
            dist.scatter(tensor := lay_out(blank(shape)), inputs, root)
            same(tensor, values(root, shape, to=rank))


def test_lists_and_flat_forms(everywhere):
    @everywhere
    def _(rank, size):
        for shape, lay_out in cases():
            sent = [values(rank, shape, to=r) for r in range(size)]
            meant_for_me = [values(r, shape, to=rank) for r in range(size)]
            firsts = [values(r, shape) for r in range(size)]
            dist.all_gather(outputs := [lay_out(blank(shape)) for _ in sent], lay_out(sent[0]))
            same(outputs, firsts)
            all_gather_single(flat := lay_out(blank((size, *shape))), lay_out(sent[0]))
            same(flat, torch.stack(firsts))
            dist.reduce_scatter(part := lay_out(blank(shape)), [*map(lay_out, sent)])
            same(part, sum(meant_for_me))
            reduce_scatter_single(part := lay_out(blank(shape)), lay_out(torch.stack(sent)))
            same(part, sum(meant_for_me))
            dist.all_to_all(outputs, [*map(lay_out, sent)])
            same(outputs, meant_for_me)
            dist.all_to_all_single(flat, lay_out(torch.stack(sent)))
            same(flat, torch.stack(meant_for_me))


def test_uneven_sizes(everywhere):
    @everywhere
    def _(rank, size):
        shapes = [(r * 20_000, 2) for r in range(size)]
        dist.all_gather(outputs := [*map(blank, shapes)], values(rank, shapes[rank]))
        same(outputs, [values(r, shapes[r]) for r in range(size)])
        dist.reduce_scatter(part := blank(shapes[rank]), [values(rank, each) for each in shapes])
        same(part, sum(values(r, shapes[rank]) for r in range(size)))

        def rows(source, target):
            return values(source, ((source + 2 * target) % 3 * 9000, 2), to=target)

        sent, expected = [rows(rank, r) for r in range(size)], [rows(r, rank) for r in range(size)]
        dist.all_to_all(outputs := [blank(each.shape) for each in expected], sent)
        same(outputs, expected)
        flat = blank(torch.cat(expected).shape)
        dist.all_to_all_single(flat, torch.cat(sent), [*map(len, expected)], [*map(len, sent)])
        same(flat, torch.cat(expected))


def test_an_input_may_overlap_its_output(everywhere):
    @everywhere
    def _(rank, size):
        shape = (size, 50_000)
        for at in rank, (rank + 1) % size:
            whole = values(rank, shape)
            all_gather_single(whole.view(-1), whole[at])
            same(
                whole, torch.stack([values(r, shape)[(r + at - rank) % size] for r in range(size)])
            )
            whole = values(rank, shape)
            reduce_scatter_single(whole[at], whole.view(-1))
            same(whole[at], sum(values(r, shape)[rank] for r in range(size)))
        dist.all_to_all_single(whole := values(rank, shape), whole)
        same(whole, torch.stack([values(r, shape)[rank] for r in range(size)]))


def test_coalesced_forms(everywhere):
    @everywhere
    def _(rank, size):
        kinds = ((3,), torch.float), ((0,), torch.float), ((40_000,), torch.float)
        for device in None, torch.device("cpu"):
            tensors = [values(rank, *kind) for kind in kinds]
            wholes = [blank((size * len(each),)) for each in tensors]
            with _coalescing_manager(device=device, async_ops=True) as calls:
                for whole, tensor in zip(wholes, tensors, strict=True):
                    all_gather_single(whole, tensor)
            calls.wait()
            same(wholes, [torch.cat([values(r, *kind) for r in range(size)]) for kind in kinds])
            with _coalescing_manager(device=device):
                for whole, tensor in zip(wholes, tensors, strict=True):
                    reduce_scatter_single(tensor, whole)
            same(tensors, [size * values(rank, *kind) for kind in kinds])
            with _coalescing_manager(device=device):
                for tensor in tensors:
                    dist.all_reduce(tensor, ReduceOp.AVG)
            same(tensors, [sum(values(r, *kind) for r in range(size)) for kind in kinds])
        outputs = [[blank(*kind) for kind in kinds] for _ in range(size)]
        dist.group.WORLD.allgather_coalesced(
            outputs, [values(rank, *kind) for kind in kinds]
        ).wait()
        same(outputs, [[values(r, *kind) for kind in kinds] for r in range(size)])


def test_sparse_tensors_and_objects(everywhere):
    @everywhere
    def _(rank, size):
        def dense(rank):
            return values(rank, (30, 2)) * (values(rank, (30, 1), to=1) < 2 * rank)

        dist.all_reduce(sparse := dense(rank).to_sparse(1))
        same(sparse.to_dense(), sum(map(dense, range(size))))
        dist.all_gather_object(objects := [None] * size, {"rank": "x" * rank})
        assert objects == [{"rank": "x" * r} for r in range(size)]


def test_ops_on_one_tensor_run_in_the_order_of_their_calls(everywhere):
    @everywhere
    def _(rank, size):
        for lay_out in torch.clone, strided:
            tensor, whole = lay_out(values(rank, (300_000,))), blank((size, 300_000))
            for _ in range(3):
                dist.all_reduce(tensor, async_op=True)
            all_gather_single(whole, tensor, async_op=True)
            dist.barrier()
            expected = size**2 * sum(values(r, (300_000,)) for r in range(size))
            same(whole, expected.expand(size, -1))
        groups = dist.group.WORLD, dist.new_group()
        for tensor in values(rank, (300_000,)), values(rank, (300_000,)).to_sparse():
            for work in [
                dist.all_reduce(tensor, group=g, async_op=True) for g in (*groups, groups[1])
            ]:
                work.wait()
            same(tensor.to_dense(), expected)


def test_sends_with_tags_and_from_any_rank(everywhere):
    @everywhere
    def _(rank, size):
        after, before = (rank + 1) % size, (rank - 1) % size
        for shape, lay_out in cases():
            inboxes = [lay_out(blank(shape)) for _ in range(3)]
            sends = [
                dist.P2POp(dist.isend, lay_out(values(rank, shape, to=i)), after, tag=i % 2)
                for i in range(3)
            ]
            # Against the order of the sends, except within one tag.
            receives = [dist.P2POp(dist.irecv, inboxes[i], before, tag=i % 2) for i in (1, 0, 2)]
            for work in dist.batch_isend_irecv(sends + receives):
                work.wait()
            same(inboxes, [values(before, shape, to=i) for i in range(3)])
        if rank != 1:
            dist.send(values(rank, (300_000,)), 1, tag=7)
            return
        senders = []
        for _ in range(size - 1):
            senders.append(dist.recv(inbox := blank((300_000,)), tag=7))
            same(inbox, values(senders[-1], (300_000,)))
        assert sorted(senders) == [r for r in range(size) if r != 1]


def test_all_send_to_all_at_once(everywhere):
    @everywhere
    def _(rank, size):
        inboxes, group = [blank((200_003,)) for _ in range(size)], dist.group.WORLD
        works = [group.send([values(rank, (200_003,), to=r)], r, 0) for r in range(size)]
        works += [group.recv([inboxes[r]], r, 0) for r in range(size)]
        dist.all_reduce(total := torch.ones(1))
        for work in works:
            work.wait()
        same(inboxes, [values(r, (200_003,), to=rank) for r in range(size)])
        assert total == size


def test_bad_arguments_are_refused_and_use_up_no_turn(on_ranks):
    @on_ranks
    def _(rank, size):
        x = torch.ones(4)
        refusals = {
            "list has 2 tensors, for a group of 3": lambda: dist.all_gather([x, x], x),
            "must have 12 elements": lambda: all_gather_single(torch.ones(11), x),
            "must have one dtype": lambda: all_gather_single(torch.ones(12).long(), x),
            "4 rows do not divide among 3": lambda: dist.all_to_all_single(x.clone(), x),
            "must not be negative": lambda: dist.all_to_all_single(
                x.clone(), x, [5, -1, 0], [4, 0, 0]
            ),
            "the root is 3": lambda: dist.group.WORLD.broadcast(x, 3),
            "the peer is 3": lambda: dist.group.WORLD.send([x], 3, 0),
            "after expand": lambda: dist.all_reduce(x.expand(2, 4)),
            "only SUM and AVG": lambda: dist.all_reduce(x.to_sparse(), ReduceOp.MAX),
        }
        for text, call in refusals.items() if rank == 1 else ():
            with pytest.raises(RuntimeError, match=text):
                call()
        dist.all_reduce(x)
        same(x, torch.full((4,), 3.0))
