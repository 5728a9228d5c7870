"""Times a training step with PowerSGD, beside an uncompressed one and DDP's PowerSGD hook on Gloo.

    benchmarks/link -r 100 1,1 -- python "$PWD/benchmarks/peers/power_sgd.py" [--rank 4]

They take turns in the same processes, and a figure is the slowest rank's median. The targets are
those for the wide model on a link of 100 Mbit/s, and the exit status is 1 if one is missed.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from workloads import TRAIN

import halay.torch as hvd

Step = Callable[[], None]
EXACT_STEPS = 2  # The least that DDP's hook takes.
OURS, UNCOMPRESSED, DDP, ALONE = "PowerSGD", "uncompressed", "DDP's hook", "no averaging"
TARGETS = {UNCOMPRESSED: 10, DDP: 1}


def make_step(way: str, workload: str, rank: int) -> Step:
    layers, width, batch, _ = TRAIN[f"train-{workload}"]
    torch.manual_seed(0)
    parts = [part for _ in range(layers) for part in (nn.Linear(width, width), nn.ReLU())]
    model: nn.Module = nn.Sequential(*parts[:-1])
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if way == DDP:
        # With several buckets, the hook's ops start in different orders, and Gloo aborts.
        model = nn.parallel.DistributedDataParallel(
            model, bucket_cap_mb=1024, gradient_as_bucket_view=True
        )
        state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=EXACT_STEPS)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif way != ALONE:
        low_rank = hvd.Compression.power_sgd(rank, warm_up_steps=0)
        compression = low_rank if way == OURS else hvd.Compression.none
        optimizer = hvd.DistributedOptimizer(optimizer, compression=compression)
    torch.manual_seed(1 + hvd.rank())
    inputs, targets = torch.randn(2, batch, width)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    return step


def time_steps(step: Step, count: int) -> list[float]:
    hvd.barrier()
    times = []
    for _ in range(count):
        begin = time.perf_counter()
        step()
        times.append((time.perf_counter() - begin) * 1e3)
    return times


def measure(workload: str, rank: int, turns: int) -> dict[str, float]:
    steps = {way: make_step(way, workload, rank) for way in (OURS, DDP, UNCOMPRESSED, ALONE)}
    for way, step in steps.items():
        time_steps(step, 1 if way == UNCOMPRESSED else EXACT_STEPS + 2)
    times: dict[str, list[float]] = {way: [] for way in steps}
    for _ in range(turns):
        for way, step in steps.items():
            times[way] += time_steps(step, 1 if way == UNCOMPRESSED else 10)
    return {way: max(hvd.allgather_object(statistics.median(times[way]))) for way in steps}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rank", type=int, default=4, help="of the factors")
    parser.add_argument("--model", choices=("wide", "deep"), default="wide")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    if min(options.rank, options.turns) < 1:
        parser.error("--rank and --turns must be at least 1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    hvd.init()
    with tempfile.TemporaryDirectory() as folder:
        store = hvd.broadcast_object(f"file://{folder}/store")
        dist.init_process_group("gloo", store, rank=hvd.rank(), world_size=hvd.size())
        medians = measure(options.model, options.rank, options.turns)
        dist.destroy_process_group()
        hvd.barrier()
    if hvd.rank() != 0:
        return 0
    print(f"The {options.model} model on {hvd.size()} ranks, with factors of rank {options.rank}:")
    has_missed = False
    for way, milliseconds in medians.items():
        ratio, note = milliseconds / medians[OURS], ""
        if way in TARGETS and options.model == "wide":
            has_missed |= ratio < TARGETS[way]
            note = f"  target {TARGETS[way]}x " + ("MISSED" if ratio < TARGETS[way] else "met")
        print(f"{way:14}{milliseconds:9.1f} ms{ratio:8.2f}x{note}")
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main())
