"""Training on a GPU, against one process and beside DDP: halayrun -np 2 python training.py

With --rehearse it runs on CPUs too, and leaves out what needs CUDA graphs. Ranks that must share a
card talk through sockets, so their times say nothing of NCCL's speed.
"""

import contextlib
import copy
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
import traceback

import torch
import torch.distributed as dist
from one_card import use_nccl
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from torch.testing import assert_close

import halay.distributed  # noqa: F401
import halay.torch as hvd

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
use_nccl(int(os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"]))
hvd.init()
RANK, SIZE, DEVICE = hvd.rank(), hvd.size(), hvd.device()
ON_GPU = DEVICE.type == "cuda"
STEPS = 6
if not ON_GPU and "--rehearse" not in sys.argv:
    sys.exit("torch finds no GPU; --rehearse runs on CPUs")


def make_model(width=64, layers=3):
    torch.manual_seed(0)
    blocks = [part for _ in range(layers) for part in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(*blocks).to(DEVICE)


def batches(step, width=64):
    """One for each rank."""
    rows = torch.randn(SIZE, 8, width, generator=torch.Generator().manual_seed(step))
    return rows.to(DEVICE)


def loss_of(model, rows):
    return (model(rows).float() - rows.sin()).square().mean()


def momentum(model, **options):
    return torch.optim.SGD(model.parameters(), 0.5, momentum=0.9, **options)


def require_one_process(model, skipped=None, tolerance=1e-5):
    alone = make_model()
    optimizer = momentum(alone)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(alone, batches(step)).backward()
        if step != skipped:
            optimizer.step()
    hvd.check_replicas(model)
    assert_close(model.state_dict(), alone.state_dict(), atol=tolerance, rtol=0)


def with_a_grad_scaler(fused, **options):
    model = make_model()
    optimizer = hvd.DistributedOptimizer(
        momentum(model, fused=fused), model.named_parameters(), **options
    )
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1024)
    for step in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.float16):
            loss = loss_of(model, batches(step)[RANK])
        scaler.scale(loss * float("inf") if (step, RANK) == (2, 1) else loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    require_one_process(model, skipped=2, tolerance=5e-4)


def amp():
    with_a_grad_scaler(fused=False)


def amp_and_a_fused_optimizer():
    with_a_grad_scaler(fused=True)


def power_sgd():
    """What arrives, and what a checkpoint holds back, add up to the exact gradients."""
    model = make_model()
    compression = hvd.Compression.power_sgd(2, warm_up_steps=1)
    optimizer = hvd.DistributedOptimizer(momentum(model), compression=compression)
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1024)
    weight, missing = model[0].weight, 0
    for step in range(STEPS):
        (exact,) = torch.autograd.grad(loss_of(model, batches(step)), weight)
        optimizer.zero_grad()
        loss = loss_of(model, batches(step)[RANK])
        scaler.scale(loss * float("inf") if (step, RANK) == (2, 1) else loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if step != 2:
            missing = missing + exact - weight.grad
    assert scaler.get_scale() == 512
    assert torch.linalg.matrix_rank(weight.grad.cpu(), rtol=1e-4) == 2
    hvd.check_replicas(model)
    if RANK == 0:
        error = optimizer.state_dict()["state"]["power_sgd"]["error.0"]
        assert_close(error, missing.cpu(), atol=1e-3 * missing.abs().max().item(), rtol=0)


def a_sharded_update():
    with_a_grad_scaler(fused=True, sharded=True)
    for options in {}, {"fused": True}, {"capturable": ON_GPU}:
        model, alone = make_model(), make_model()
        optimizer, plain = (torch.optim.AdamW(m.parameters(), **options) for m in (model, alone))
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), sharded=True)
        for step in range(STEPS):
            for each, loss in (
                (optimizer, loss_of(model, batches(step)[RANK])),
                (plain, loss_of(alone, batches(step))),
            ):
                each.zero_grad()
                loss.backward()
                each.step()
            if step == 2:
                optimizer.load_state_dict(optimizer.state_dict())
        hvd.check_replicas(model)
        assert_close(model.state_dict(), alone.state_dict(), atol=1e-4, rtol=0)
        if RANK == 0:
            states = (each.state_dict()["state"] for each in (optimizer, plain))
            assert_close(*states, atol=1e-5, rtol=0, check_device=False)


def a_captured_backward():
    model = make_model()
    optimizer = hvd.DistributedOptimizer(momentum(model), model.named_parameters())
    rows, side = batches(0)[RANK].clone(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        loss_of(model, rows).backward()
    torch.cuda.current_stream().wait_stream(side)
    optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss_of(model, rows).backward()
    for step in range(STEPS):
        rows.copy_(batches(step)[RANK])
        graph.replay()
        optimizer.step()
    require_one_process(model)


def compiled(**settings):
    torch.compiler.reset()
    model = make_model()
    optimizer = hvd.DistributedOptimizer(momentum(model), model.named_parameters())

    @torch.compile(**settings)
    def losses(rows):
        loss = loss_of(model, rows)
        return loss, hvd.allreduce(loss.detach(), name="loss")

    for step in range(STEPS):
        optimizer.zero_grad()
        loss, mean = losses(batches(step)[RANK])
        assert_close(mean, hvd.allreduce(loss.detach()))
        loss.backward()
        optimizer.step()
    require_one_process(model)


def reduce_overhead():
    compiled(mode="reduce-overhead")


def the_compile_backend():
    compiled(backend=hvd.compile_backend("inductor" if ON_GPU else "aot_eager", 1))


def objects_with_tensors():
    for tensor in hvd.allgather_object(torch.ones(1, device=DEVICE)):
        assert tensor.device == DEVICE


def finish():
    if ON_GPU:
        torch.cuda.synchronize()
    hvd.barrier()


def measure(wrap, width):
    """The weights after training, the median milliseconds of a step, and the peak MiB."""
    finish()
    held = torch.cuda.memory_allocated() if ON_GPU else 0
    model = make_model(width, layers=8)
    forward, optimizer = wrap(model, momentum(model))
    rows, times = batches(0, width)[RANK], []
    for turn in range(6):
        finish()
        if turn == 1 and ON_GPU:  # Both lay their buckets out anew in the first steps.
            torch.cuda.reset_peak_memory_stats()
        begin = time.perf_counter()
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(forward, rows).backward()
            optimizer.step()
        finish()
        times.append((time.perf_counter() - begin) / 3)
    peak = torch.cuda.max_memory_allocated() - held if ON_GPU else 0
    return copy.deepcopy(model).cpu().state_dict(), statistics.median(times[1:]) * 1e3, peak / 2**20


def beside_ddp():
    with tempfile.TemporaryDirectory() as folder:
        store = hvd.broadcast_object(f"file://{folder}/store")
        backend, width = ("nccl", 1024) if ON_GPU else ("gloo", 64)
        dist.init_process_group(backend, store, rank=RANK, world_size=SIZE)
        ours = measure(lambda model, sgd: (model, hvd.DistributedOptimizer(sgd)), width)
        ddp = measure(lambda model, sgd: (nn.parallel.DistributedDataParallel(model), sgd), width)
        dist.destroy_process_group()
        hvd.barrier()
    if RANK == 0:
        for name, (_, milliseconds, peak) in ("Halay", ours), ("DDP", ddp):
            print(f"  {name}: {milliseconds:.2f} ms a step, peak {peak:.0f} MiB")
    assert_close(ours[0], ddp[0], atol=1e-5, rtol=0)
    assert ours[2] <= 1.05 * ddp[2], "Halay takes more memory than DDP"


@contextlib.contextmanager
def a_process_group():
    dist.init_process_group("halay", device_id=DEVICE if ON_GPU else None)
    try:
        yield
    finally:
        dist.destroy_process_group()


def as_a_back_end(wrap, tolerance=1e-5):
    with a_process_group():
        model = make_model()
        forward = wrap(model)
        optimizer = momentum(model)
        for step in range(STEPS):
            optimizer.zero_grad()
            loss_of(forward, batches(step)[RANK]).backward()
            optimizer.step()
        trained, weights = make_model(), model.state_dict()
        trained.load_state_dict(
            {k: getattr(v, "full_tensor", v.clone)() for k, v in weights.items()}
        )
    require_one_process(trained, tolerance=tolerance)


def ddp_on_halay():
    as_a_back_end(lambda model: nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01))


def ddp_with_a_hook_and_bucket_views():
    def wrap(model):
        ddp = nn.parallel.DistributedDataParallel(
            model, bucket_cap_mb=0.01, gradient_as_bucket_view=True
        )
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
        return ddp

    as_a_back_end(wrap, tolerance=5e-4)


def fsdp2_on_halay():
    def shard(model):
        # Two dimensions, so that the mesh makes groups of its own.
        mesh = init_device_mesh(DEVICE.type, (1, SIZE), mesh_dim_names=("copies", "shards"))
        for module in (*model[::2], model):
            fully_shard(module, mesh=mesh)
        return model

    as_a_back_end(shard)


def tensor_parallel_on_halay():
    with a_process_group():
        whole, model, rows = make_model(layers=2), make_model(layers=2), batches(0)[0]
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, init_device_mesh(DEVICE.type, (SIZE,)), plan)
        for each in whole, model:
            loss_of(each, rows).backward()
        for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
            assert_close(ours.grad.full_tensor(), theirs.grad)


def late(tensor):
    """A copy that the device gets to only after the host has gone on."""
    if ON_GPU:
        torch.cuda._sleep(20_000_000)
    return tensor.clone()


def calls_of_torch_distributed_on_a_side_stream():
    rows = batches(0)[:, :SIZE].contiguous()
    own, before, after = rows[RANK], (RANK - 1) % SIZE, (RANK + 1) % SIZE
    finish()
    with a_process_group(), torch.cuda.stream(torch.cuda.Stream() if ON_GPU else None):
        future = dist.all_reduce(late(own), async_op=True).get_future()
        assert_close(future.then(lambda done: 2 * done.value()[0]).wait(), 2 * rows.sum(0))
        dist.broadcast(got := late(own), 1)
        assert_close(got, rows[1])
        dist.all_gather(parts := [torch.empty_like(own) for _ in rows], late(own))
        assert_close(torch.stack(parts), rows)
        dist.reduce_scatter(got := torch.empty_like(own[0]), list(late(own)), dist.ReduceOp.AVG)
        assert_close(got, rows.mean(0)[RANK])
        dist.all_to_all_single(got := torch.empty_like(own), late(own))
        assert_close(got, rows[:, RANK])
        pair = dist.P2POp(dist.isend, late(own), after), dist.P2POp(dist.irecv, got, before)
        for work in dist.batch_isend_irecv(list(pair)):
            work.wait()
        assert_close(got, rows[before])
        dist.all_gather_object(names := [None] * SIZE, f"rank {RANK}")
        assert names == [f"rank {rank}" for rank in range(SIZE)]


def a_timeline():
    model = make_model()
    optimizer = hvd.DistributedOptimizer(momentum(model), model.named_parameters())
    with tempfile.TemporaryDirectory() as folder:
        trace = pathlib.Path(hvd.broadcast_object(folder), "trace.json")
        hvd.start_timeline(str(trace))
        for step in range(STEPS):
            optimizer.zero_grad()
            loss_of(model, batches(step)[RANK]).backward()
            optimizer.step()
        finish()
        hvd.stop_timeline()
        if RANK == 0:
            events = json.loads(trace.read_text())
            assert ("NCCL_ALLREDUCE" in {event.get("name") for event in events}) == ON_GPU
            subprocess.run(["halay-report", trace], check=True)
    require_one_process(model)


CASES = [amp, amp_and_a_fused_optimizer, objects_with_tensors, beside_ddp, the_compile_backend]
CASES += [ddp_on_halay, ddp_with_a_hook_and_bucket_views, fsdp2_on_halay, tensor_parallel_on_halay]
CASES += [calls_of_torch_distributed_on_a_side_stream, a_timeline, power_sgd, a_sharded_update]
failed = False
for case in CASES + ([a_captured_backward, reduce_overhead] if ON_GPU else []):
    try:
        case()
        passed = True
    except Exception:  # A card is rare, so the other cases still run.
        traceback.print_exc()
        passed = False
    passed = all(hvd.allgather_object(passed, "passed"))
    failed |= not passed
    if RANK == 0:
        print(case.__name__.replace("_", " "), "passed" if passed else "FAILED", flush=True)
sys.exit(int(failed))
