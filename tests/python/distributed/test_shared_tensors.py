"""torch.distributed recognises tensors in shared memory by their addresses."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from test_collectives import all_gather_single, reduce_scatter_single, same, values

import halay.torch as hvd

COUNT = 70_001


def files_in_use():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "/dev/shm/" in line}


@pytest.mark.parametrize("hosts", ["aa", "aaa"])
def test_collectives_work_in_the_other_ranks_tensors(on_ranks, hosts):
    def body(rank, size):
        of_all = torch.stack([values(each, (size, COUNT)) for each in range(size)])
        tensor = hvd.move_to_shared_(of_all[rank].clone())
        before = files_in_use()
        dist.all_reduce(tensor)
        same(tensor, of_all.sum(0))
        assert len(files_in_use() - before) == size - 1

        reduce_scatter_single(tensor[rank], tensor.copy_(of_all[rank]).view(-1))
        same(tensor[rank], of_all.sum(0)[rank])
        all_gather_single(tensor.view(-1), tensor[rank])
        same(tensor, of_all.sum(0))
        output = torch.empty(size, COUNT)
        dist.all_to_all_single(output, tensor.copy_(of_all[rank]))
        same(output, of_all[:, rank])
        dist.reduce(tensor, 1)
        same(tensor, of_all.sum(0) if rank == 1 else of_all[rank])

        ends = dist.new_group([0, size - 1])
        if rank in (0, size - 1):
            dist.all_reduce(tensor.copy_(of_all[rank]), group=ends)
            same(tensor, of_all[0] + of_all[-1])
        dist.destroy_process_group()
        assert hvd.in_shared_memory(tensor)
        del tensor
        deadline = time.monotonic() + 30  # The groups end in the background.
        while files_in_use() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not files_in_use()

    on_ranks(body, hosts)


def test_a_peer_that_was_stopped_writes_nothing_after_the_timeout(on_ranks):
    def body(rank, size):
        pids = [None] * size
        dist.all_gather_object(pids, os.getpid())
        group = dist.new_group(timeout=timedelta(seconds=1))
        tensor = hvd.empty_shared(8 << 20).fill_(1)
        dist.barrier()
        if rank == 1:
            with pytest.raises(RuntimeError, match="halay"):
                while True:
                    dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
                    assert tensor[-1] == 1
        else:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
            work = dist.all_reduce(tensor, dist.ReduceOp.MAX, group, async_op=True)
            time.sleep(0.001)
            os.kill(pids[1], signal.SIGSTOP)
            try:
                with pytest.raises(RuntimeError, match="halay"):
                    work.wait()
                    dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
                tensor[::2] = 0
            finally:
                os.kill(pids[1], signal.SIGCONT)
        dist.barrier()
        if rank == 0:
            assert tensor[::2].eq(0).all()

    on_ranks(body, "aa")
