"""Changes the members of a group whose ranks and store come from a launcher."""

import gc
import itertools
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store

import halay.distributed  # noqa: F401

OWN = int(os.environ.get("HALAYRUN_WORKER") or os.environ["RANK"])
handles = {}


def start(*known):
    dist.init_process_group("halay", timeout=timedelta(seconds=60), enable_reconfigure=True)
    _get_default_store().set(f"handle/{OWN}", dist._get_reconfigure_handle())
    learn(*known)


def learn(*workers):
    for worker in workers:
        handles[worker] = _get_default_store().get(f"handle/{worker}").decode()


def regroup(uuid, members):
    dist._reconfigure(uuid, [handles[each] for each in members]).wait()
    assert (dist.get_rank(), dist.get_world_size()) == (members.index(OWN), len(members))
    total = torch.tensor(10**OWN)
    dist.all_reduce(total)
    assert total.item() == sum(10**each for each in members)


def lose_rank_0():
    """It dies once the others have finished their last op."""
    Path(f"ready.{OWN}").touch()
    if OWN == 0:
        await_files(*(f"ready.{each}" for each in handles))
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="rank 0"):
        dist.barrier()


def await_files(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.01)


def without_a_death():
    start(0, 1, 2)
    regroup(1, [0, 1, 2])  # These are the launcher's own ranks.
    regroup(2, [2, 0, 1])
    if OWN == 0:
        dist.destroy_process_group()
        gc.collect()
        Path("left").touch()
        return
    await_files("left")
    regroup(3, [2, 1])


def in_fixed_job():
    start(0, 1)
    regroup(1, [0, 1])
    lose_rank_0()
    with pytest.raises(RuntimeError, match=r"(?s)rank 0 .* signal 9.*Use halayrun --min-np"):
        for uuid in itertools.count(2):  # halayrun's news may come a moment after the failure.
            regroup(uuid, [1])


def in_elastic_job():
    with pytest.raises(ValueError, match="needs enable_reconfigure=True"):
        dist.init_process_group("halay")
    start(0, 1, 2)
    if OWN < 3:
        regroup(1, [0, 1, 2])
        lose_rank_0()
        regroup(2, [2, 1])
    learn(3)
    regroup(3, [3, 1, 2])

    store = _get_default_store()
    store.set("known", "")
    assert store.check(["known"]) and not store.check(["known", "other"])
    with pytest.raises(dist.DistStoreError, match="no rank has set '.*other'"):
        store.wait(["other"], timedelta(seconds=0.01))
    with pytest.raises(NotImplementedError, match="only set, get, check and wait"):
        store.add("count", 1)
    store.set(f"own/{OWN}", "old")
    store.get(f"own/{OWN}")
    store.set(f"own/{OWN}", "new")
    assert store.get(f"own/{OWN}") == b"new"


globals()[sys.argv[1]]()
Path(f"done.{OWN}").touch()
