"""What goes beyond Horovod, or corrects it. test_beside_horovod.py has what is the same."""

import threading

import pytest
import torch
from torch.testing import assert_close

import halay.torch as hvd

RANK, SIZE = hvd.rank(), hvd.size()
TOTAL = SIZE * (SIZE + 1) // 2
several = pytest.mark.skipif(SIZE == 1, reason="needs other ranks")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.int8, torch.uint8])
def test_more_types_are_reduced(dtype):
    result = hvd.allreduce(torch.full((3,), RANK + 1, dtype=dtype), op=hvd.Sum)
    assert_close(result, torch.full((3,), TOTAL, dtype=dtype))


def test_any_layout_is_reduced_in_place():
    values = torch.arange(120.0).view(2, 3, 4, 5)
    image = (values * (RANK + 1)).contiguous(memory_format=torch.channels_last)
    assert hvd.allreduce_(image, op=hvd.Sum) is image
    assert image.is_contiguous(memory_format=torch.channels_last)
    assert_close(image, values * TOTAL)
    matrix = torch.full((2, 2), RANK + 1.0)
    hvd.grouped_allreduce_(iter([matrix[:, 0]]), op=hvd.Sum)
    assert matrix.tolist() == [[TOTAL, RANK + 1]] * 2


def test_the_gradient_of_a_sum_may_be_expanded():
    x = torch.ones(2, 2, requires_grad=True)
    hvd.allgather(x).sum().backward()
    assert_close(x.grad, torch.ones(2, 2))


def test_send_and_receive_pair_by_tag():
    after, before = (RANK + 1) % SIZE, (RANK - 1) % SIZE
    sends = [hvd.send_async(torch.full((9000,), RANK + tag), after, tag) for tag in (10, 20)]
    late, early = torch.zeros(9000, dtype=torch.long), torch.zeros(9000, 2, dtype=torch.long)[:, 0]
    assert hvd.receive(late, tag=20) == before
    assert hvd.synchronize(hvd.receive_async(early, before, tag=10)) == before
    for handle in sends:
        hvd.synchronize(handle)
    assert late.eq(before + 20).all() and early.eq(before + 10).all()
    receiving = hvd.receive_async(torch.zeros(2), before)
    with pytest.raises(
        hvd.HorovodInternalError, match=r"sends float32 \[3\].* expects float32 \[2\]"
    ):
        hvd.send(torch.zeros(3), after)
    with pytest.raises(hvd.HorovodInternalError):
        hvd.synchronize(receiving)
    with pytest.raises(ValueError, match=f"the peer is {SIZE}"):
        hvd.send(late, SIZE)


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="expected a tensor, not list"):
        hvd.allreduce_async([1.0])
    with pytest.raises(ValueError, match="add_process_set"):
        hvd.allreduce(torch.ones(1), process_set=hvd.ProcessSet([0]))
    with pytest.raises(ValueError, match="splits"):
        hvd.alltoall(torch.ones(SIZE + 1), [1] * SIZE)
    with pytest.raises(ValueError, match="splits"):
        hvd.alltoall(torch.ones(SIZE), [])
    with pytest.raises(hvd.HorovodInternalError, match="has no gradient"):
        hvd.allreduce(torch.ones(1, requires_grad=True), op=hvd.Max).backward()
    with pytest.raises(AttributeError, match="internal to Horovod"):
        _ = hvd.mpi_lib_v2


@several
def test_a_mismatch_is_named_also_in_backward():
    with pytest.raises(hvd.HorovodInternalError, match=r'"w": rank.* shape \['):
        hvd.allreduce(torch.ones(1 + RANK), name="w")
    result = hvd.allreduce(torch.ones(1, requires_grad=True), name="v")
    with pytest.raises(hvd.HorovodInternalError, match="v.backward"):
        result.backward() if RANK == 0 else hvd.allreduce(torch.ones(2), name="v.backward")


def test_threads_wait_side_by_side():
    results = {}

    def work(name):
        for _ in range(50):
            results[name] = hvd.allreduce(torch.tensor(RANK + 1), name=name, op=hvd.Sum).item()

    threads = [threading.Thread(target=work, args=(name,)) for name in "abc"]
    for thread in threads[:: -1 if RANK % 2 else 1]:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == dict.fromkeys("abc", TOTAL)


def test_objects_need_no_name_and_no_like_type():
    assert hvd.broadcast_object({"a": 1} if RANK == 0 else None) == {"a": 1}
    assert hvd.allgather_object(b"\xff" * RANK or None) == [
        b"\xff" * r or None for r in range(SIZE)
    ]


def test_parameters_may_come_from_a_generator():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    for params in model.parameters(), model.named_parameters(), model.state_dict():
        for parameter in model.parameters():
            parameter.data.fill_(RANK)
        hvd.broadcast_parameters(params, SIZE - 1)
        assert all(parameter.eq(SIZE - 1).all() for parameter in model.parameters())


def test_a_join_gives_identities_and_no_rows():
    if RANK > 0 or SIZE == 1:
        assert hvd.allreduce(torch.tensor(RANK + 5), op=hvd.Min).item() == min(SIZE + 4, 6)
        assert len(hvd.allgather(torch.ones(2))) == 2 * max(SIZE - 1, 1)
    assert hvd.join() in range(min(SIZE - 1, 1), SIZE)


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False, "track_running_stats": False}]
)
def test_sync_batch_norm_equals_one_process(options):
    batches = [torch.arange((r + 2) * 12.0).view(-1, 3, 4).sin() + r for r in range(SIZE)]
    joint, own = torch.cat(batches).requires_grad_(), batches[RANK].clone().requires_grad_()
    plain, layer = torch.nn.BatchNorm1d(3, **options), hvd.SyncBatchNorm(3, **options)
    first = sum(map(len, batches[:RANK]))
    rows = slice(first, first + len(own))
    for _ in range(2):
        expected, result = plain(joint), layer(own)
        (expected.exp() * joint.detach()).sum().backward()
        (result.exp() * own.detach()).sum().backward()
    assert_close(result, expected[rows])
    assert_close(own.grad, joint.grad[rows], atol=1e-4, rtol=1e-4)
    assert_close(layer.state_dict(), plain.state_dict())
    if layer.affine:
        assert_close(hvd.allreduce(layer.weight.grad, op=hvd.Sum), plain.weight.grad)
        assert_close(layer.eval()(own), plain.eval()(own))
