"""Joins a job once for each back end on the command line, and leaves what it saw in RANK.json.

"default" names no back end, and NAME@file meets through a file. Halay is imported only if one of
them is "halay". "hvd" is a process group with hvd.init() beside it.
"""

import ctypes
import json
import os
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist

if "halay" in sys.argv:
    import halay.distributed  # noqa: F401


def has_mpi_started():
    loaded = [word for word in Path("/proc/self/maps").read_text().split() if "/libmpi.so" in word]
    if not loaded:
        return False
    ctypes.CDLL(loaded[0]).MPI_Initialized(ctypes.byref(flag := ctypes.c_int()))
    return bool(flag.value)


def total(rank, group=None):
    dist.all_reduce(tensor := torch.tensor(rank + 1), group=group)
    return tensor.item()


def join(argument, **place):
    backend, _, store = argument.partition("@")
    if store:
        place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    if store == "file":
        place["init_method"] = f"file://{Path.cwd()}/store"
    elif store == "tcp":
        place["init_method"] = "tcp://{MASTER_ADDR}:{MASTER_PORT}".format(**os.environ)
    dist.init_process_group({"default": None, "hvd": "halay"}.get(backend, backend), **place)
    groups = dist.group.WORLD, dist.new_group()
    rank = dist.get_rank()
    seen = {
        "runs on": [group._get_backend(torch.device("cpu")).name() for group in groups],
        "named": [dist.get_backend(group) for group in groups],
        "totals": [total(rank, group) for group in groups],
        "mpi": has_mpi_started(),
    }
    if backend == "hvd":
        import halay.torch as hvd

        hvd.init()
        handle = hvd.allreduce_async(torch.tensor(rank + 1), op=hvd.Sum)
        seen["totals"] = [total(hvd.rank()), hvd.synchronize(handle).item()]
        seen["mpi"] = has_mpi_started()
        hvd.shutdown()
        dist.barrier()
    # The first attempt leaves its keys in the store of torchrun's agent.
    if rank == 1 and os.environ.get("TORCHELASTIC_RESTART_COUNT") != os.environ.get(
        "TORCHELASTIC_MAX_RESTARTS"
    ):
        os._exit(3)
    dist.barrier()
    dist.destroy_process_group()
    return rank, seen


def main(arguments, **place):
    ranks, groups = zip(*(join(argument, **place) for argument in arguments), strict=True)
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"
    seen = {name: os.environ.get(name) for name in names}
    Path(f"{ranks[0]}.json").write_text(
        json.dumps({"host": socket.gethostname(), "groups": groups, **seen})
    )


if __name__ == "__main__":
    main(sys.argv[1:])
