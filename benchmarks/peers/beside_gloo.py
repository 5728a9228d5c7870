"""Times Halay's back end beside Gloo's, through the same calls of torch.distributed.

    halayrun -np 2 python benchmarks/peers/beside_gloo.py [--sizes 4,65536] [CALL or STEP...]

Any launcher will do. The two take turns in the same processes, and a figure is the slowest rank's
median, in microseconds. The exit status is 1 if a target is missed.
"""

import argparse
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from workloads import TRAIN

import halay.distributed  # noqa: F401

Step = Callable[[], object]
REDUCTIONS = "all_reduce", "reduce_scatter", "reduce"
CALLS = (*REDUCTIONS, "broadcast", "all_gather", "all_gather_list", "all_to_all", "gather", "scatter", "send")  # fmt: skip
STEPS = tuple(
    f"{wrapper}-{model.removeprefix('train-')}" for wrapper in ("ddp", "fsdp2") for model in TRAIN
)
TURNS = 7


def make_call(name: str, size: int, group: Any) -> Step:
    """`size` is the bytes of the largest tensor. A rooted call runs once for each of two roots."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    part = torch.zeros(max(size // 4 // ranks, 1))
    tensor, whole, other = torch.zeros(size // 4), part.repeat(ranks), part.repeat(ranks)
    parts, roots = [part.clone() for _ in range(ranks)], (0, ranks - 1)
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

    def there_and_back() -> None:
        for call in {0: (dist.send, dist.recv), ranks - 1: (dist.recv, dist.send)}.get(rank, ()):
            call(tensor, ranks - 1 - rank, group)

    calls: dict[str, Step] = {
        "all_reduce": lambda: dist.all_reduce(tensor, group=group),
        "reduce_scatter": lambda: reduce_scatter(part, whole, group=group),
        "reduce": lambda: [dist.reduce(tensor, r, group=group) for r in roots],
        "broadcast": lambda: [dist.broadcast(tensor, r, group) for r in roots],
        "all_gather": lambda: all_gather(whole, part, group),
        "all_gather_list": lambda: dist.all_gather(parts, part, group),
        "all_to_all": lambda: dist.all_to_all_single(other, whole, group=group),
        "gather": lambda: [
            dist.gather(part, parts if r == rank else None, r, group) for r in roots
        ],
        "scatter": lambda: [
            dist.scatter(part, parts if r == rank else None, r, group) for r in roots
        ],
        "send": there_and_back,
    }
    return calls[name]


def make_step(name: str, group: Any) -> Step:
    wrapper, _, kind = name.partition("-")
    layers, width, batch, _ = TRAIN[f"train-{kind}"]
    torch.manual_seed(0)
    blocks = [
        torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.ReLU()) for _ in range(layers)
    ]
    for block in blocks:
        torch.nn.init.kaiming_normal_(block.get_parameter("0.weight"))  # No denormal numbers.
    model: torch.nn.Module = torch.nn.Sequential(*blocks)
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    else:
        mesh = DeviceMesh.from_group(group, "cpu")
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
    optimizer, rows = torch.optim.SGD(model.parameters(), 1e-5), torch.randn(batch, width)

    def step() -> None:
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()

    return step


def slowest(*own: float) -> list[float]:
    dist.all_reduce(all_ranks := torch.tensor(own, dtype=torch.float64), dist.ReduceOp.MAX)
    return all_ranks.tolist()


def seconds_of(step: Step) -> float:
    begin = time.perf_counter()
    step()
    return time.perf_counter() - begin


def in_turns(steps: list[Step], seconds: float) -> list[float]:
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(TURNS):
        for step, times in zip(steps, samples, strict=True):
            step()
            (once,) = slowest(seconds_of(step))
            repeats = max(1, min(300, int(seconds / TURNS / len(steps) / once)))
            times += [seconds_of(step) for _ in range(repeats)]
    return slowest(*(statistics.median(times) * 1e6 for times in samples))


def target_of(name: str, size: int, is_one_host: bool) -> float:
    if not is_one_host or name in (*STEPS, "send"):
        return 1
    return 5 if size <= 1 << 16 else 4 if name in REDUCTIONS else 2


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "names", nargs="*", default=[*CALLS, *STEPS], help=", ".join((*CALLS, *STEPS))
    )
    parser.add_argument(
        "--sizes", default=f"4,{1 << 16},{1 << 20},{1 << 24},{1 << 27}", help="in bytes"
    )
    parser.add_argument(
        "--seconds", type=float, default=0.5, help="for each call; a step gets 6 times that"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*CALLS, *STEPS}:
        parser.error(f"unknown: {', '.join(unknown)}")
    torch.set_num_threads(1)
    dist.init_process_group("halay")
    hosts = [""] * dist.get_world_size()
    dist.all_gather_object(hosts, socket.gethostname())
    if is_one_host := len(set(hosts)) == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    missed = 0
    for name in arguments.names:
        for size in [0] if name in STEPS else map(int, arguments.sizes.split(",")):
            steps = [
                make_call(name, size, group) if size else make_step(name, group) for group in groups
            ]
            own, gloo = in_turns(steps, arguments.seconds * (1 if size else 6))
            target = target_of(name, size, is_one_host)
            missed += gloo / own < target
            verdict = (
                f"{gloo / own:6.2f}x, target {target}x{'' if gloo / own >= target else '  MISSED'}"
            )
            if dist.get_rank() == 0:
                print(
                    f"{name:16}{size or '':>10}  Halay {own:10,.1f}  Gloo {gloo:10,.1f} {verdict}",
                    flush=True,
                )
    dist.destroy_process_group()
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
