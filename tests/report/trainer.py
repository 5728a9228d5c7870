"""A training run in the style, and with the faults, that the arguments name.

As in trainer.cpp, sleep stands for most of the computation.
"""

import contextlib
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

import halay.torch as hvd

STEPS = 24
words = set(sys.argv[1:])


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def forward(self, seconds: float = 0.01) -> Tensor:
        output: Tensor = self.layer(torch.randn(4, 8))
        time.sleep(seconds)
        if output.requires_grad:
            output.register_hook(lambda _: time.sleep(2 * seconds))
        return output.square().mean()


@contextlib.contextmanager
def gloo() -> Iterator[None]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        store = hvd.broadcast_object(f"file://{folder}/store")
        dist.init_process_group("gloo", store, rank=hvd.rank(), world_size=hvd.size())
        yield
        dist.destroy_process_group()
        hvd.barrier()


def pause_between(step: int, model: torch.nn.Module) -> None:
    if "checkpoint" in words and step == 15:
        with torch.no_grad():
            model()
        if hvd.rank() == 0:
            time.sleep(1)
    if "evaluations" in words and step % 6 == 0:
        with torch.no_grad():
            hvd.allreduce(sum(model() for _ in range(20)), name="accuracy")
    if "evaluation-with-autograd" in words and step == 15:
        for _ in range(50):
            model()
    if "saves" in words and step % 6 == 0 and hvd.rank() == 1:
        with hvd.Span("save <model>"):
            time.sleep(0.3)


def train_with_ddp() -> None:
    with gloo():
        model = torch.nn.parallel.DistributedDataParallel(Model())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(1, STEPS + 1):
            if "accumulation" in words and step % 4 != 0:
                with model.no_sync():
                    model().backward()
                continue
            if "slow-data" in words:
                time.sleep(0.03)
            model(0.03 if "straggler" in words and hvd.rank() == 1 else 0.01).backward()
            optimizer.step()
            optimizer.zero_grad()
            if "accumulation" in words:
                time.sleep(0.04)  # The update of a large model.
            pause_between(step, model.module)


def train_by_hand() -> None:
    with gloo() if "c10d" in words else contextlib.nullcontext():
        model = Model()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(0.03 if "straggler" in words and hvd.rank() == 1 else 0.01).backward()
            for parameter in model.parameters():
                if "c10d" in words:
                    dist.all_reduce(parameter.grad)
            optimizer.step()


def train_two_models() -> None:
    models = Model(), Model()
    names = ("<critic>", "generator") if "named" in words else ("", "")
    kinds = torch.optim.SGD, torch.optim.Adam
    optimizers = []
    for model, kind, name in zip(models, kinds, names, strict=True):
        hvd.broadcast_parameters(model.state_dict(), 0)
        inner = kind(model.parameters(), 0.01)
        optimizers.append(hvd.DistributedOptimizer(inner, model.named_parameters(), name=name))
    for _ in range(STEPS // 2):
        with torch.no_grad():
            models[1]()
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            model().backward()
            optimizer.step()


def train() -> None:
    model, backbone = Model(), Model().requires_grad_(False)
    hvd.broadcast_parameters(model.state_dict(), 0)
    inner = torch.optim.SGD(model.parameters(), 0.01)
    optimizer = hvd.DistributedOptimizer(inner, model.named_parameters())
    lengths = random.Random(1)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        if "frozen" in words:
            backbone(0.03)
        seconds = lengths.choice([0.01] * 5 + [0.03]) if "long-batches" in words else 0.01
        if "straggler" in words and hvd.rank() == 1:
            seconds *= 2
        if "compiles" in words and step <= 3:
            seconds = 0.1
        for _ in range(3 if "accumulation" in words else 1):
            loss = model(seconds)
            if "hiccup" in words and step == 9 and hvd.rank() == 1:
                time.sleep(0.5)
            loss.backward()
        optimizer.step()
        pause_between(step, model)
        if step == 5 and hvd.rank() == 1 and "raises" in words:
            raise RuntimeError("a bug in the application")
        if step == 5 and hvd.rank() == 0 and "stops-early" in words:
            break


hvd.init()
try:
    if "ddp" in words:
        train_with_ddp()
    elif words & {"c10d", "plain-optimizer"}:
        train_by_hand()
    elif "two-models" in words:
        train_two_models()
    else:
        train()
finally:
    if "shuts-down" in words:
        hvd.shutdown()
