"""Tensors in shared memory, and the fresh memory of large results."""

import copy
import io
import os
import resource
import time
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from twins import RANK, SIZE, Twins, several

import halay.torch as hvd

COUNT = 50_001
ONE_HOST = hvd.local_size() == SIZE


def values(rank, count=COUNT):
    return torch.randn(count, generator=torch.Generator().manual_seed(rank))


def shared(tensor):
    return hvd.empty_shared(tensor.shape, dtype=tensor.dtype).copy_(tensor)


def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0)


def test_it_is_made_like_an_empty_tensor():
    for shape in (), (0, 3), (2, 3):
        tensor = hvd.empty_shared(shape, dtype=torch.int16)
        assert (tensor.shape, tensor.dtype) == (shape, torch.int16)
        assert hvd.in_shared_memory(tensor)
    assert hvd.empty_shared(2, 3, requires_grad=True).requires_grad
    assert not hvd.in_shared_memory(torch.empty(3))
    with pytest.raises(ValueError, match="No space left"):
        hvd.empty_shared(1 << 45)
    with pytest.raises(RuntimeError, match="negative"):
        hvd.empty_shared(-1)


def test_a_tensor_moves_there_with_its_views_and_stays_when_it_grows():
    tensor = torch.arange(6.0)
    view = tensor[2:]
    assert hvd.move_to_shared_(tensor) is tensor
    assert hvd.in_shared_memory(view)
    tensor.resize_(COUNT)
    assert hvd.in_shared_memory(tensor)
    assert view.tolist() == [2, 3, 4, 5]
    array = torch.ones(2).numpy()
    for unmovable in torch.from_numpy(array), torch.ones(2).to_sparse():
        with pytest.raises(ValueError, match="move_to_shared_"):
            hvd.move_to_shared_(unmovable)


def test_it_can_be_copied_and_saved():
    tensor = shared(values(RANK))
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    for other in copy.deepcopy(tensor), torch.load(file), tensor.share_memory_():
        same(other, values(RANK))
        assert not hvd.in_shared_memory(other)


def test_every_op_gives_the_bits_that_it_gives_for_ordinary_tensors():
    own = values(RANK, SIZE * COUNT)
    for op in (
        hvd.allreduce_,
        hvd.allreduce,
        hvd.allgather,
        hvd.alltoall,
        hvd.reducescatter,
        lambda x: hvd.broadcast_(x, SIZE - 1),
        lambda x: hvd.allreduce_(x[3:-5]),
        lambda x: hvd.allreduce_(x[::2]),
        lambda x: hvd.grouped_allreduce_([x[COUNT // 2 :], x[:7]]),
        # In more places than an offer can list.
        lambda x: hvd.grouped_allreduce_([x[i * 100 : i * 100 + 50] for i in range(300)]),
    ):
        tensor, ordinary = shared(own), own.clone()
        same(op(tensor), op(ordinary))
        same(tensor, ordinary)


@several
def test_ranks_work_in_each_others_tensors_on_one_host():
    def mapped_bytes():
        lines = Path("/proc/self/maps").read_text().splitlines()
        ranges = [line.split()[0].split("-") for line in lines if "/dev/shm/" in line]
        return sum(int(end, 16) - int(begin, 16) for begin, end in ranges)

    tensor = hvd.empty_shared(12 << 20).fill_(RANK)
    before = mapped_bytes()
    assert hvd.allreduce_(tensor, op=hvd.Max).eq(SIZE - 1).all()
    assert hvd.allreduce_(torch.tensor(mapped_bytes() > before), op=hvd.Max) == ONE_HOST


@several
def test_it_works_in_a_process_set_and_beside_a_rank_that_has_joined():
    tensor = shared(values(RANK))
    expected = sum(values(rank) for rank in range(1, SIZE))
    if RANK > 0:
        same(hvd.allreduce_(tensor, op=hvd.Sum), expected)
    hvd.join()
    others = hvd.add_process_set(range(1, SIZE))
    if RANK > 0:
        same(hvd.allreduce_(tensor.copy_(values(RANK)), op=hvd.Sum, process_set=others), expected)
    hvd.remove_process_set(others)


def test_parameters_and_gradients_may_lie_there():
    twins = Twins()
    for parameter in twins.model.parameters():
        hvd.move_to_shared_(parameter)
    twins.model[0].weight.register_hook(shared)
    twins.train(3)
    assert all(map(hvd.in_shared_memory, twins.model.parameters()))


def test_a_large_result_takes_few_page_faults_and_is_an_ordinary_tensor():
    def faults_of(action):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        result = action()
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, result

    def huge_pages_were_short():
        lines = Path("/proc/vmstat").read_text().splitlines()
        return [line for line in lines if line.startswith("thp_fault_fallback ")]

    share = torch.full(((12 << 20) // SIZE,), float(RANK))
    shortage = huge_pages_were_short()
    faults, result = faults_of(lambda: hvd.allgather(share))
    modes = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if (
        modes.exists()
        and "[never]" not in modes.read_text()
        and shortage == huge_pages_were_short()
    ):
        assert faults < result.nbytes / os.sysconf("SC_PAGESIZE") / 2
    assert result.resize_(result.numel() + 1)[-2] == SIZE - 1


def test_the_memory_of_a_large_result_is_not_reused_while_in_use_and_is_given_back():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    share = torch.full(((9 << 20) // SIZE,), float(RANK))
    first = hvd.allgather(share)
    view, address = first[-1:], first.data_ptr()
    del first
    second = hvd.allgather(share + 1)
    assert second.data_ptr() != address and view == SIZE - 1 and second[-1] == SIZE
    held = resident()
    del view, second
    deadline = time.monotonic() + 60
    while resident() > held - (64 << 20):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_memory_that_another_process_may_write_does_not_move():
    tensor = torch.zeros(4).share_memory_()
    with pytest.raises(ValueError, match="share_memory_"):
        hvd.move_to_shared_(tensor)
    assert tensor.is_shared()


def test_an_op_needs_no_free_descriptor():
    tensor = hvd.empty_shared(5 << 20).fill_(RANK)  # It reaches parts that no rank has mapped yet.
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    lowest_free = os.open(os.devnull, os.O_RDONLY)
    os.close(lowest_free)
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
    try:
        hvd.allreduce_(tensor, op=hvd.Sum)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert tensor.eq(sum(range(SIZE))).all()
