"""Times every collective of halay.torch beside Gloo's and bare MPI's, in the same processes.

    halayrun -np 2 python benchmarks/peers/collectives.py [--sizes 4,64KiB] [COLLECTIVE...]
    benchmarks/link -r none 1,1 -- python benchmarks/peers/collectives.py

It needs an MPI launcher. The three take turns, and a figure is rank 0's median, in microseconds.
The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from mpi4py import MPI
from sizes import format_size, parse_sizes
from torch._C._distributed_c10d import TCPStore

import halay.torch as hvd

Step = Callable[[], object]
world = MPI.COMM_WORLD
HALAY, GLOO, BARE_MPI = "halay.torch", "Gloo", "mpi4py"
COLLECTIVES = "allreduce", "broadcast", "reducescatter", "allgather", "alltoall"
ROUNDS = 5


def target_of(collective: str, size: int, is_one_host: bool) -> float:
    """Halay's least speed over that of the faster of the two others."""
    only_copies = collective in ("allgather", "alltoall")
    if size < 1 << 16:
        return 0.6
    if size < 1 << 20:
        return 0.9 if not is_one_host else 1.1 if only_copies else 1.5
    if only_copies:
        return 1.1 if is_one_host else 1.0
    return 1.8 if is_one_host else 1.5


def make_steps(collective: str, size: int) -> dict[str, Step]:
    """`size` is the bytes of the largest tensor. A broadcast runs once for each of two roots."""
    count = size // 4
    if collective not in ("allreduce", "broadcast"):
        count += -count % world.size
    whole, share = torch.zeros(count), torch.zeros(count // world.size)
    whole_array, share_array = whole.numpy(), share.numpy()
    name, roots = f"{collective}.{count}", (0, world.size - 1)
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

    # Halay returns a new tensor from these calls, so the others get one too.
    def new_whole() -> Any:
        return torch.empty(count)

    def new_share() -> Any:
        return torch.empty(len(share))

    steps: dict[str, dict[str, Step]] = {
        "allreduce": {
            HALAY: lambda: hvd.allreduce_(whole, name=name, op=hvd.Sum),
            GLOO: lambda: dist.all_reduce(whole),
            BARE_MPI: lambda: world.Allreduce(MPI.IN_PLACE, whole_array),
        },
        "broadcast": {
            HALAY: lambda: [hvd.broadcast_(whole, r, name=f"{name}.{r}") for r in roots],
            GLOO: lambda: [dist.broadcast(whole, r) for r in roots],
            BARE_MPI: lambda: [world.Bcast(whole_array, r) for r in roots],  # type: ignore[func-returns-value]
        },
        "reducescatter": {
            HALAY: lambda: hvd.reducescatter(whole, name=name, op=hvd.Sum),
            GLOO: lambda: reduce_scatter(new_share(), whole),
            BARE_MPI: lambda: world.Reduce_scatter_block(whole_array, new_share().numpy()),
        },
        "allgather": {
            HALAY: lambda: hvd.allgather(share, name=name),
            GLOO: lambda: all_gather(new_whole(), share),
            BARE_MPI: lambda: world.Allgather(share_array, new_whole().numpy()),
        },
        "alltoall": {
            HALAY: lambda: hvd.alltoall(whole, name=name),
            GLOO: lambda: dist.all_to_all_single(new_whole(), whole),
            BARE_MPI: lambda: world.Alltoall(whole_array, new_whole().numpy()),
        },
    }
    return steps[collective]


def in_turns(steps: dict[str, Step], seconds: float) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            step()
            begin = time.perf_counter()
            step()
            once = world.allreduce(time.perf_counter() - begin, MPI.MAX)
            for _ in range(max(1, min(200, int(seconds / ROUNDS / len(steps) / once)))):
                begin = time.perf_counter()
                step()
                samples[name].append(time.perf_counter() - begin)
    medians = {name: statistics.median(times) * 1e6 for name, times in samples.items()}
    return dict(world.bcast(medians))


def start_gloo(is_one_host: bool) -> None:
    if is_one_host:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    own_address = "127.0.0.1" if is_one_host else socket.gethostname()
    address = world.bcast(os.environ.get("MASTER_ADDR", own_address))
    if world.rank == 0:
        store = TCPStore(address, 0, world.size, is_master=True, wait_for_workers=False)
        world.bcast(store.port)
    else:
        store = TCPStore(address, world.bcast(None), world.size)
    dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size)


def report(text: str) -> None:
    if world.rank == 0:
        print(text, flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("collectives", nargs="*", default=COLLECTIVES, help=", ".join(COLLECTIVES))
    parser.add_argument(
        "--sizes",
        type=parse_sizes,
        default="4,64KiB,1MiB,16MiB,128MiB",
        help="default: %(default)s",
    )
    parser.add_argument("--seconds", type=float, default=1.5, help="for each line (default: 1.5)")
    parser.add_argument("--json", type=Path, help="a file for halay-bench --also-draw")
    arguments = parser.parse_args()
    if unknown := set(arguments.collectives) - set(COLLECTIVES):
        parser.error(f"unknown: {', '.join(unknown)}")
    if not 0 <= arguments.seconds <= 3600:
        parser.error("--seconds must be from 0 to 3600")
    if world.size < 2:
        parser.error("start it on 2 or more ranks, with halayrun or mpirun")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    torch.set_num_threads(1)
    hvd.init()
    is_one_host = hvd.local_size() == hvd.size()
    start_gloo(is_one_host)
    report(f"{world.size} ranks on {'one host' if is_one_host else 'several hosts'}, microseconds:")
    report(f"{'':22}{HALAY:>12}{GLOO:>12}{BARE_MPI:>12}  over the best other")
    missed, points = [], []
    for collective in arguments.collectives:
        for size in arguments.sizes:
            times = in_turns(make_steps(collective, size), arguments.seconds)
            lead = min(times[GLOO], times[BARE_MPI]) / times[HALAY]
            target = target_of(collective, size, is_one_host)
            verdict = f"{lead:.2f}x, target {target}x"
            if lead < target:
                missed.append(f"{collective} {format_size(size)}")
                verdict += "  MISSED"
            cells = "".join(f"{us:12,.1f}" for us in times.values())
            report(f"{collective:14}{format_size(size):>8}{cells}  {verdict}")
            calls = 2 if collective == "broadcast" else 1
            case = {"collective": collective, "dtype": "float32", "bytes": size}
            points += [{"library": name, **case, "us": us / calls} for name, us in times.items()]
    report("missed: " + ", ".join(missed) if missed else "every target met")
    if arguments.json and world.rank == 0:
        arguments.json.write_text(json.dumps(points))
    dist.destroy_process_group()
    # A rank that ends with status 1 ends the job, so all output must be written by then.
    hvd.shutdown()
    return 1 if missed and world.rank == 0 else 0


if __name__ == "__main__":
    sys.exit(main())
