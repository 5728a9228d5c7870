"""Ends jobs of three ranks in several ways, and leaves NAME.RANK.{output,status} of each.

The ranks are forks, so that torch is imported once, but they end as any Python program does.
"""

import atexit
import gc
import importlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

# Registered before Halay's own handlers, so it runs after them.
at_the_very_end = []
atexit.register(lambda: [action() for action in at_the_very_end])

import halay.distributed  # noqa: E402, F401

SIZE = 3


def start_ops(count):
    def slow(future):
        time.sleep(0.01)
        return future.value()[0].sum()

    for _ in range(count):
        dist.all_reduce(torch.ones(100_000), async_op=True).get_future().then(slow)


def futures_in_flight(rank):
    time.sleep(0.1 * rank)
    start_ops(10)


def ops_that_never_match(rank):
    start_ops(rank)
    dist.irecv(torch.ones(1), tag=rank)


def callback_that_waits(rank):
    def again(future):
        dist.all_reduce(future.value()[0])

    time.sleep(0.1 * rank)
    dist.all_reduce(torch.ones(5), async_op=True).get_future().then(again)


def daemon_thread_that_waits(rank):
    threading.Thread(target=dist.recv, args=[torch.ones(1)], daemon=True).start()
    time.sleep(0.1 * (rank + 1))


def ops_on_numpy_arrays(rank):
    time.sleep(0.2 * (rank == 2))
    dist.all_reduce(torch.from_numpy(numpy.ones(100_000)), async_op=True)
    dist.irecv(torch.from_numpy(numpy.ones(1)), tag=rank)


def future_in_an_exit_handler(rank):
    def finish():
        later = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        print("sums", earlier.wait()[0].item(), later.wait()[0].item(), file=sys.stderr)

    time.sleep(0.1 * rank)
    earlier = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    at_the_very_end.append(finish)


def exception(rank):
    start_ops(3)
    if rank == 1:
        raise ValueError("the real cause")
    dist.barrier()


def exception_before_destroy(rank):
    try:
        exception(rank)
    finally:
        dist.destroy_process_group()


def exception_in_backward(rank):
    def fail(gradient):
        raise ValueError("the real cause")

    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
    model = DistributedDataParallel(layers, bucket_cap_mb=0.01)
    for step in range(3):
        if step == 2 and rank == 1:
            layers[0].weight.register_hook(fail)
        model(torch.ones(64)).sum().backward()


def exit_status(rank):
    start_ops(3)
    if rank == 1:
        sys.exit(7)
    dist.barrier()


def interrupt(rank):
    if rank == 1:
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    dist.recv(torch.ones(1), 0 if rank == 1 else 1)


def fork_ranks(names):
    """Returns only in a rank."""
    for name in names:
        if name == "exception_in_backward":  # DDP would import it in each rank.
            importlib.import_module("torch._dynamo")
        gc.freeze()  # Otherwise each rank would take a second to end.
        children = []
        for rank in range(SIZE):
            if (child := os.fork()) == 0:
                return name, rank
            children.append(child)
        for rank, child in enumerate(children):
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            Path(f"{name}.{rank}.status").write_text(str(status))
    os._exit(0)


torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
name, rank = fork_ranks(sys.argv[1:])
signal.alarm(60)
os.dup2(os.open(f"{name}.{rank}.output", os.O_WRONLY | os.O_CREAT), 2)
dist.init_process_group("halay", f"file://{Path.cwd()}/{name}.store", world_size=SIZE, rank=rank)
dist.barrier()
globals()[name](rank)
