"""A rank of recovery.py: recovery_rank.py LIBRARY FOLDER. It trains until it is ended."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed.rendezvous import rendezvous

WIDTH, BATCH_SIZE = 256, 32


def make_model() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    layers = torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU(), torch.nn.Linear(WIDTH, WIDTH)
    model = torch.nn.Sequential(*layers)
    return model, torch.optim.Adam(model.parameters())


def step(model: Any, optimizer: Any) -> None:
    optimizer.zero_grad()
    model(torch.randn(BATCH_SIZE, WIDTH)).square().mean().backward()
    optimizer.step()


def note_step(folder: Path, rank: int, size: int) -> None:
    with open(folder / "steps", "a") as steps:
        steps.write(f"{time.monotonic()} {os.getpid()} {rank} {size}\n")


def train_with_halay(folder: Path) -> None:
    import halay.torch as hvd

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> None:
        while True:
            step(state.model, state.optimizer)
            state.commit()
            note_step(folder, hvd.rank(), hvd.size())

    hvd.init()
    model, adam = make_model()
    train(hvd.elastic.TorchState(model, hvd.DistributedOptimizer(adam, model.named_parameters())))


def train_with_torchrun(folder: Path) -> None:
    # The store outlives a restart, and still has the addresses of the ranks before it.
    store, rank, size = next(rendezvous("env://"))
    own_keys = PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=own_keys, rank=rank, world_size=size)
    model, adam = make_model()
    if (path := folder / "checkpoint").exists():
        weights, moments = torch.load(path)
        model.load_state_dict(weights)
        adam.load_state_dict(moments)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    while True:
        for _ in range(10):
            step(wrapped, adam)
            note_step(folder, rank, size)
        if rank == 0:
            torch.save((model.state_dict(), adam.state_dict()), folder / "unfinished")
            os.replace(folder / "unfinished", path)


def train_with_torchft(folder: Path) -> None:
    import torchft  # type: ignore[import-not-found]

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        adam.load_state_dict(state["adam"])

    model, adam = make_model()
    replica = int(os.environ["REPLICA"])
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=60)),
        load,
        lambda: {"model": model.state_dict(), "adam": adam.state_dict()},
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=str(replica),
        hostname="127.0.0.1",
    )
    optimizer = torchft.Optimizer(manager, adam)
    while True:
        before = manager.current_step()
        optimizer.zero_grad()
        model(torch.randn(BATCH_SIZE, WIDTH)).square().mean().backward()
        # By hand, since an assertion in the DDP wrapper of torchft 0.2.0 fails when a peer dies.
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        manager.allreduce(flat).wait()
        parts = flat.split([gradient.numel() for gradient in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view_as(gradient))
        optimizer.step()
        if manager.current_step() > before:
            note_step(folder, replica, manager.num_participants())


if __name__ == "__main__":
    torch.set_num_threads(1)
    trainers = {
        "halay": train_with_halay,
        "torchrun": train_with_torchrun,
        "torchft": train_with_torchft,
    }
    trainers[sys.argv[1]](Path(sys.argv[2]))
