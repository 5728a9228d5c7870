"""What handles and optimizers keep alive."""

import copy
import gc
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from twins import RANK, SIZE, Twins

import halay.torch as hvd


@pytest.mark.parametrize("polled", [False, True])
@pytest.mark.parametrize("start", [hvd.allreduce_async_, hvd.allgather_async])
def test_a_dropped_handle_frees_its_tensors_and_its_name(start, polled):
    for _ in range(3):
        tensor = torch.ones(100)
        storage = StorageWeakRef(tensor.untyped_storage())
        handle = start(tensor, name="dropped")
        while polled and not hvd.poll(handle):
            pass
        del tensor, handle
        # A later op can overtake it, so the ranks go on until it has finished everywhere.
        for _ in range(1000):
            if hvd.allreduce_(torch.tensor(storage.expired()), op=hvd.Min):
                break
        assert storage.expired()


def test_a_handle_is_an_int_that_stays_valid_after_poll():
    handle = hvd.allreduce_async(torch.ones(1), op=hvd.Sum)
    while not hvd.poll(handle):
        pass
    assert isinstance(handle, int)
    assert copy.copy(handle) == handle
    handle = int(handle)
    assert hvd.synchronize(handle).item() == SIZE


def test_the_number_of_a_dropped_handle_is_refused():
    number = hvd.allreduce_async(torch.ones(1)) + 0
    with pytest.raises(ValueError, match="was dropped"):
        hvd.synchronize(number)


def test_an_input_may_lose_its_memory_while_the_op_waits():
    changes = [lambda x: x.untyped_storage().resize_(0), torch.Tensor.share_memory_]
    for change in changes:
        x = torch.full((100_000,), RANK + 1.0)
        if RANK != 0:
            hvd.barrier()
        handle = hvd.allreduce_async(x, name="moved", op=hvd.Max)
        if RANK == 0:
            change(x)
            junk = [torch.full((100_000,), 777.0) for _ in range(4)]
            hvd.barrier()
            del junk
        assert hvd.synchronize(handle).eq(SIZE).all()


def test_an_optimizer_in_a_cycle_with_its_parameters_is_collected():
    twins = Twins()
    twins.train(2)
    twins.model[0].weight.owner = twins.optimizer
    if RANK == 0:
        twins.losses()[0].backward()
    weight = weakref.ref(twins.model[0].weight)
    gradient = StorageWeakRef(twins.model[0].weight.grad.untyped_storage())
    del twins
    gc.collect()
    assert weight() is None
    assert gradient.expired()
