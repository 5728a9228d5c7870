"""Groups, futures, errors and the end."""

import copy
import multiprocessing
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.distributed_c10d import _abort_process_group


def total(value, group=None):
    dist.all_reduce(tensor := torch.tensor(value), group=group)
    return tensor.item()


def here(lines_on=0):
    return f"test_groups.py:{sys._getframe(1).f_lineno + lines_on}"


def meet_without_halay(name, size):
    store = dist.distributed_c10d._get_default_store()
    store.add(name, 1)
    while store.add(name, 0) < size:
        time.sleep(0.01)


def test_a_group_splits_with_a_copy_of_its_options(on_ranks):
    """As split_group and a device mesh do it, which call this only for a group with a GPU."""

    def body(rank, size):
        world = dist.group.WORLD
        options = copy.deepcopy(world._get_backend(torch.device("cuda")).options)
        members = [1] if rank == 1 else [0, 2]
        part = world.split_group(members, opts=options, group_name=str(members))
        part.allreduce([tensor := torch.tensor(10**rank)]).wait()
        assert tensor.item() == (10 if rank == 1 else 101)

    on_ranks(body)


@pytest.mark.parametrize("hosts", ["aaaa", "abba"])
def test_only_members_make_a_group(on_ranks, hosts):
    def body(rank, size):
        if rank != 0:
            odd = dist.new_group([1, 2, 3], use_local_synchronization=True)
            assert total(rank, odd) == 6
            if rank != 2:
                dist.send(torch.ones(9000), 2, odd, tag=rank)
            else:
                assert [dist.recv(torch.ones(9000), group=odd, tag=tag) for tag in (3, 1)] == [3, 1]
            dist.destroy_process_group(odd)
        lists = [0, 2], [0, 2], [1], [0, 1, 2, 3]
        groups = [(ranks, dist.new_group(ranks)) for ranks in lists]
        # Each group has an order of its own.
        own = [(ranks, group) for ranks, group in groups if rank in ranks][:: 1 if rank else -1]
        tensors = [torch.tensor(rank + 1) for _ in own]
        works = [
            dist.all_reduce(t, group=g, async_op=True)
            for t, (_, g) in zip(tensors, own, strict=True)
        ]
        for work, tensor, (ranks, _) in zip(works, tensors, own, strict=True):
            work.wait()
            assert tensor == sum(ranks) + len(ranks)

    on_ranks(body, hosts)


def test_a_group_keeps_the_order_of_its_list(on_ranks):
    @on_ranks
    def _(rank, size):
        group = dist.group.WORLD._get_backend(torch.device("cpu")).new_group(
            [2, 0, 1], timedelta(minutes=1)
        )
        outputs = [torch.zeros(1) for _ in range(size)]
        group.allgather(outputs, torch.tensor([float(rank)])).wait()
        assert torch.cat(outputs).tolist() == [2, 0, 1]


def test_groups_leave_nothing_behind(on_ranks):
    def count():
        with open("/proc/self/maps") as maps:
            segments = maps.read().count("/dev/shm/")
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), segments

    @on_ranks
    def _(rank, size):
        before = count()
        for _ in range(10):
            group = dist.new_group()
            assert total(rank, group) == 3
            dist.destroy_process_group(group)
        while count() != before:  # They end in the background.
            time.sleep(0.01)


def test_a_new_start_with_the_same_store_and_other_ranks(on_ranks, tmp_path):
    @on_ranks
    def _(rank, size):
        for ranks in [0, 1, 2], [2, 1, 0], [1, 2]:
            dist.destroy_process_group()
            if rank not in ranks:
                return
            store = dist.FileStore(str(tmp_path / "again"), -1)
            dist.init_process_group(
                "halay", store=store, rank=ranks.index(rank), world_size=len(ranks)
            )
            assert total(rank) == sum(ranks)
            assert total(rank, dist.new_group()) == sum(ranks)


def test_futures_complete_without_a_waiter_and_callbacks_may_wait(everywhere):
    @everywhere
    def _(rank, size):
        done, results = threading.Event(), []

        def again(future):
            (tensor,) = future.value()
            dist.all_reduce(tensor)
            results.append(dist.all_reduce(tensor, async_op=True).get_future().wait()[0].clone())
            done.set()

        tensor = torch.ones(4, 2)[:, 0]
        if rank == 0:
            meet_without_halay("attached", size)
        dist.all_reduce(tensor, async_op=True).get_future().then(again)
        if rank != 0:
            meet_without_halay("attached", size)
        assert done.wait(60)
        assert results[0].tolist() == [size**3] * 4


def test_mismatches_name_both_values_and_lines(everywhere):
    def error_of(call, *arguments):
        with pytest.raises(RuntimeError) as caught:
            call(*arguments)
        return str(caught.value)

    @everywhere
    def _(rank, size):
        odd, x = rank == 1, torch.ones(2, 3)
        first, second = here(4), here(2)
        with pytest.raises(RuntimeError) as caught:
            dist.all_reduce(x.view(3, 2)) if odd else None
            # On another line.
            dist.all_reduce(x)
        for part in "[2, 3]", "[3, 2]", f'is at "{first}", rank 1 at "{second}"':
            assert part in str(caught.value)
        assert x.eq(1).all()

        assert "float64" in error_of(dist.broadcast, x.double() if odd else x, 0)
        assert "Max" in error_of(
            dist.all_reduce, x, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM
        )
        assert "root 1" in error_of(dist.broadcast, x, int(odd)).replace("has 1", "root 1")
        text = error_of(lambda: dist.barrier() if odd else dist.reduce(x, 0))
        assert "barrier" in text and "reduce" in text
        y = torch.ones(2 if odd else 1)
        assert "[2]" in error_of(dist.all_gather, [y.clone() for _ in range(size)], y)
        text = error_of(dist.all_to_all_single, y.repeat(size), y.repeat(size))
        assert "rank 0 sends 1 elements to rank 1, which expects 2" in text
        if rank < 2:
            text = error_of(dist.recv if odd else dist.send, y, 1 - rank)
            assert "rank 0 sends float32 [1]" in text and "on rank 1 expects float32 [2]" in text
        future = dist.all_reduce(y, async_op=True).get_future()
        assert "[2]" in error_of(future.wait)
        small = x.to(torch.float8_e5m2 if odd else torch.float8_e4m3fn)
        # From torch 2.16 on, dist.broadcast hands float8 over as bytes.
        text = error_of(lambda: dist.group.WORLD.broadcast(small, 0).wait())
        assert "rank 1 has dtype float8_e5m2" in text.replace("1 has f", "1 has dtype f")
        assert total(1.0 if odd else [1.0]) == size


def test_messages_of_a_group_name_the_ranks_of_the_job(on_ranks):
    @on_ranks
    def _(rank, size):
        group = dist.new_group([1, 2])
        if rank > 0:
            with pytest.raises(RuntimeError, match=r"rank 1 has shape \[1\], rank 2 has \[2\]"):
                dist.all_reduce(torch.ones(rank), group=group)


def test_a_timeout_names_the_missing_rank_and_ends_only_its_group(everywhere):
    @everywhere
    def _(rank, size):
        groups = [dist.new_group() for _ in range(3)]
        short = timedelta(seconds=0.2)
        for group in groups[:2]:
            group._get_backend(torch.device("cpu"))._set_default_timeout(short)
        calls = (
            lambda: dist.all_reduce(torch.ones(1), group=groups[0]),
            lambda: dist.recv(torch.ones(1), 1, groups[1]),
            lambda: dist.monitored_barrier(groups[2], short),
        )
        for call in calls if rank != 1 else ():
            with pytest.raises(
                RuntimeError, match=r'(?s)"test_groups.py:\d+" has waited .* for rank 1 .*timeout'
            ):
                call()
        assert total(1) == size


def test_a_wait_with_a_limit_leaves_the_op_in_flight(on_ranks):
    @on_ranks
    def _(rank, size):
        tensor = torch.ones(1)
        if rank == 0:
            work = dist.all_reduce(tensor, async_op=True)
            with pytest.raises(RuntimeError, match="timed out after 50 ms"):
                work.wait(timedelta(milliseconds=50))
            assert not work.is_completed()
        meet_without_halay("waited", size)
        if rank != 0:
            work = dist.all_reduce(tensor, async_op=True)
        while not work.is_completed():
            pass
        assert tensor == size


def test_a_wait_may_have_a_longer_limit_than_its_group(on_ranks):
    @on_ranks
    def _(rank, size):
        dist.group.WORLD._get_backend(torch.device("cpu"))._set_default_timeout(
            timedelta(seconds=0.1)
        )
        time.sleep(0.5 * rank)
        dist.all_reduce(tensor := torch.ones(1), async_op=True).wait(timedelta(seconds=60))
        assert tensor == size


def test_a_group_names_the_member_that_does_not_come_and_later_ones_work(everywhere):
    @everywhere
    def _(rank, size):
        world = dist.group.WORLD._get_backend(torch.device("cpu"))

        def attempt(absent, seconds, named):
            dist.barrier()  # A member that is later than the timeout is rightly named too.
            if rank != absent:
                with pytest.raises(RuntimeError, match=rf"ranks 0-. has waited . s for {named}"):
                    world.new_group([*range(size)], timedelta(seconds=seconds))

        for absent in size - 1, 0:
            attempt(absent, 0.1, "rank")  # It leaves messages behind for the next.
            attempt(absent, 1, f"rank {absent} " if 0 in (rank, absent) else "rank")
            dist.barrier()
            assert total(1, dist.new_group()) == size
        with pytest.raises(RuntimeError, match="different lists"):
            world.new_group([*range(size)][:: 1 if rank else -1], timedelta(seconds=60))
        assert total(1, dist.new_group()) == size
        if rank != size - 1:
            with pytest.raises(RuntimeError, match=rf"needs rank {size - 1} .* has left"):
                dist.new_group()


@pytest.mark.parametrize("parent", [0, 2])
def test_a_rank_may_wait_for_the_processes_of_the_others(on_ranks, tmp_path, parent):
    def join(rank):
        dist.init_process_group("halay", f"file://{tmp_path}/family", rank=rank, world_size=3)
        assert total(1) == total(1, dist.new_group()) == 3
        if rank == 1:
            dist.irecv(torch.ones(1), parent)

    def body(rank, size):
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=join, args=(each,)) for each in {0, 1, 2} - {parent}]
        for child in children:
            child.start()
        join(parent)
        for child in children:
            child.join()
        assert [child.exitcode for child in children] == [0, 0]
        with pytest.raises(RuntimeError, match="have all left"):
            dist.barrier()
        assert total(1, dist.new_group([parent], use_local_synchronization=True)) == 1

    on_ranks(body, "a", backend=None)


def test_only_ops_that_share_memory_hold_each_other_up(on_ranks):
    """Rank 1 makes its calls only after rank 0 has made them all."""

    def plain_hook(parameter):
        futures.append(dist.all_reduce(parameter.grad, async_op=True).get_future())

    futures = []

    def body(rank, size):
        matrix, model = torch.ones(5, 6), torch.nn.Linear(2, 2)
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(plain_hook)
        if rank == 1:
            dist.recv(torch.ones(1), 0)
        works = [dist.all_reduce(part, async_op=True) for part in matrix.split(2, dim=1)]
        model(torch.ones(2)).sum().backward()
        if rank == 0:
            dist.send(torch.ones(1), 1)
        for each in works + futures:
            each.wait()
        assert matrix.eq(2).all() and model.bias.grad.eq(2).all()

    on_ranks(body, "aa")


def test_the_default_hooks_of_ddp_do_not_hold_up_backward(on_ranks):
    """Rank 1 starts its backward only once rank 0 has got to its first layer."""

    def body(rank, size):
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(5)))
        ddp = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
        for _ in range(2):
            ddp(torch.ones(64)).sum().backward()
        loss = ddp(torch.ones(64)).sum()
        if rank == 0:
            model[0].bias.register_hook(lambda _: dist.send(torch.ones(1), 1))
        else:
            dist.recv(torch.ones(1), 0)
        loss.backward()
        assert model[4].bias.grad.eq(3).all()

    on_ranks(body, "aa")


def test_abort_fails_the_ops_of_all_ranks(everywhere):
    @everywhere
    def _(rank, size):
        group = dist.new_group()
        work = dist.irecv(torch.ones(1), group=group)
        dist.barrier()
        if rank == 1:
            _abort_process_group(group)
        with pytest.raises(RuntimeError, match=r"rank 1 .* has called abort"):
            work.wait()
        assert total(1) == size


def test_ops_that_need_a_rank_that_has_left_fail(everywhere):
    @everywhere
    def _(rank, size):
        if rank == 1:
            dist.irecv(torch.ones(1), 0, tag=5)  # Never matched, which must not hold up the exit.
            return
        for call in (
            dist.barrier,
            lambda: dist.send(torch.ones(1), 1),
            lambda: dist.recv(torch.ones(1), 1),
        ):
            with pytest.raises(RuntimeError, match=r"needs rank 1 .* has left"):
                call()
        if size == 3:  # The others can still talk.
            (dist.send if rank == 0 else dist.recv)(
                tensor := torch.full((9000,), rank + 1), 2 - rank
            )
            assert tensor.eq(1).all()


@pytest.mark.parametrize("hosts", ["aaa", "aba"])
def test_a_killed_rank_fails_only_its_groups(on_ranks, hosts):
    def body(rank, size):
        others = dist.new_group([0, 2])
        dist.barrier()
        meet_without_halay("ready", size)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="rank 1"):
            dist.all_reduce(torch.ones(100_000))
        assert total(1, others) == 2

    on_ranks(body, hosts, statuses=[0, -signal.SIGKILL, 0])


def test_destroying_waits_for_no_rank(on_ranks, tmp_path):
    @on_ranks
    def _(rank, size):
        tensor = torch.ones(200_000)
        work = dist.all_reduce(tensor, async_op=True) if rank == 1 else None
        if rank == 1:
            dist.destroy_process_group()
            (tmp_path / "destroyed").touch()
        while not (tmp_path / "destroyed").exists():
            time.sleep(0.01)
        (work or dist.all_reduce(tensor, async_op=True)).wait()
        assert tensor.eq(size).all()
