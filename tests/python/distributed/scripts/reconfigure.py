"""Plays through changes of a group's members. The processes are forks, and meet in a file."""

import copy
import gc
import os
import signal
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import halay.distributed  # noqa: F401

LIMIT = timedelta(seconds=60)


class Process:
    def __init__(self, name):
        self.name = name
        self.store = dist.FileStore("store")
        self.store.set_timeout(LIMIT)
        dist.init_process_group(
            "halay", store=self.store, rank=0, world_size=1, timeout=LIMIT, enable_reconfigure=True
        )
        self.store.set(f"handle/{name}", dist._get_reconfigure_handle())

    def handles(self, names):
        return [self.store.get(f"handle/{name}").decode() for name in names]

    def join(self, uuid, names, **options):
        dist._reconfigure(uuid, self.handles(names), **options).wait()
        assert (dist.get_rank(), dist.get_world_size()) == (names.index(self.name), len(names))
        self.check_sum(names)

    def check_sum(self, names):
        tensor = torch.arange(100_000) * ord(self.name)
        dist.all_reduce(tensor)
        assert torch.equal(tensor, torch.arange(100_000) * sum(map(ord, names)))


def loss_of(model, name, step):
    generator = torch.Generator().manual_seed(100 * step + ord(name))
    return model(torch.randn(4, 5, generator=generator, dtype=torch.float64)).square().mean()


def new_model(name):
    torch.manual_seed(ord(name))
    return torch.nn.Linear(5, 3, dtype=torch.float64)


def train(name):
    """Rank 0 is killed, a newcomer comes, and a rank in the middle is killed."""
    rounds = [("abc", "a"), ("bc", None), ("bcd", "c"), ("db", None)]
    process, model, alone = Process(name), new_model(name), new_model("a")
    for number, (names, victim) in enumerate(rounds):
        steps = range(3 * number, 3 * number + 3)
        optimizer = torch.optim.SGD(alone.parameters(), 0.1)
        for step in steps:
            optimizer.zero_grad()
            (sum(loss_of(alone, each, step) for each in names) / len(names)).backward()
            optimizer.step()
        if name not in names:
            continue

        process.join(number, names)
        network = DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in steps:
            optimizer.zero_grad()
            loss_of(network, name, step).backward()
            optimizer.step()
        torch.testing.assert_close(model.state_dict(), alone.state_dict())
        if victim:
            before = copy.deepcopy(model.state_dict())
            loss = loss_of(network, name, 99)
            process.store.set(f"trained/{number}/{name}", "")
            if name == victim:
                process.store.wait([f"trained/{number}/{each}" for each in names])
                os.kill(os.getpid(), signal.SIGKILL)
            with pytest.raises(RuntimeError, match=f"rank {names.index(victim)}"):
                loss.backward()
            torch.testing.assert_close(model.state_dict(), before)
            del loss
        del network
        gc.collect()


def count_resources():
    maps = Path("/proc/self/maps").read_text()
    return (
        len(os.listdir("/proc/self/fd")),
        len(os.listdir("/proc/self/task")),
        maps.count("/dev/shm/") + maps.count("/memfd:"),
    )


def churn(name):
    """The members change 30 times, with no leak and no failure of a finished op."""
    process = Process(name)
    process.join(0, "abc")
    first = count_resources()
    for uuid in range(1, 31):
        names = ["abc", "cb", "b", "ca", "bca"][uuid % 5]
        if name in names:
            process.join(uuid, names)
    deadline = time.monotonic() + 30  # The old groups end in the background.
    while any(now > then for now, then in zip(count_resources(), first, strict=True)):
        assert time.monotonic() < deadline, (count_resources(), first)
        time.sleep(0.02)
    process.check_sum("abc")


def mistakes(name):
    process = Process(name)
    assert dist._supports_reconfigure()
    with pytest.raises(RuntimeError, match="no members until a reconfigure"):
        dist.barrier()
    dist._reconfigure(1, set(process.handles("abc"))).wait()
    own, other = process.handles(name + "abc".replace(name, "")[0])
    for uuid, handles, reason in [
        (1, [own], "uuid 1 has been used"),
        (2, [other], "lack this group's own"),
        (2, [own, own], "given twice"),
        (2, [own, "gloo:0"], "no handle of Halay's"),
    ]:
        with pytest.raises(RuntimeError, match=reason):
            dist._reconfigure(uuid, handles)
    process.check_sum("abc")

    # "c" is stopped while an op waits for it, and one attempt still counts on it.
    process.store.set(f"summed/{name}", str(os.getpid()))
    process.store.wait([f"summed/{each}" for each in "abc"])
    if name == "c":
        os.kill(os.getpid(), signal.SIGSTOP)
    pending = dist.all_reduce(torch.ones(4), async_op=True)
    with pytest.raises(RuntimeError, match="rank 2"):
        process.join(2, "abc", timeout=timedelta(seconds=0.3))
    with pytest.raises(RuntimeError):
        pending.wait()
    process.join(3, "ba")
    group = dist.new_group([0, 1])
    dist.barrier(group)
    if name == "a":
        os.kill(int(process.store.get("summed/c")), signal.SIGKILL)


def fork(scenario, name):
    if (pid := os.fork()) != 0:
        return pid
    try:
        scenario(name)
        dist.destroy_process_group()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    sys.exit(0)


def main():
    scenario = globals()[sys.argv[1]]
    endings = {
        train: {"a": -signal.SIGKILL, "b": 0, "c": -signal.SIGKILL, "d": 0},
        churn: dict.fromkeys("abc", 0),
        mistakes: {"a": 0, "b": 0, "c": -signal.SIGKILL},
    }[scenario]
    torch.optim.SGD(new_model("a").parameters())  # So that the forks need not import for it.
    pids = {name: fork(scenario, name) for name in endings}
    found = {name: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for name, pid in pids.items()}
    assert found == endings, found


main()
