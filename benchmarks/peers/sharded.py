"""A sharded AdamW step beside ZeroRedundancyOptimizer and FSDP2 on Gloo: python sharded.py

Each contender gets a job of its own. There it first trains alone, which gives the peak memory. Then
it takes turns with the same step that averages nothing and only waits for the other ranks.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import AdamW, Optimizer
from workloads import TRAIN

import halay.torch as hvd

TARGET = 0.90
RATE = 1e-5
Wrapped = tuple[nn.Module, Optimizer]


def alone(model: nn.Sequential) -> Wrapped:
    optimizer = AdamW(model.parameters(), RATE)
    optimizer.register_step_pre_hook(lambda *_: hvd.barrier())
    return model, optimizer


def halay(model: nn.Sequential, sharded: bool = False) -> Wrapped:
    inner = AdamW(model.parameters(), RATE)
    return model, hvd.DistributedOptimizer(inner, model.named_parameters(), sharded=sharded)


def synchronized(model: nn.Sequential) -> Wrapped:
    """A step hook makes it average the whole gradients, as synchronize() does before clipping."""
    _, optimizer = halay(model, sharded=True)
    optimizer.register_step_pre_hook(lambda *_: None)
    return model, optimizer


def zero_redundancy(model: nn.Sequential) -> Wrapped:
    ddp = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return ddp, ZeroRedundancyOptimizer(ddp.parameters(), AdamW, lr=RATE)


def fsdp2(model: nn.Sequential, reshard: bool = False) -> Wrapped:
    mesh = init_device_mesh("cpu", (hvd.size(),))
    for module in (*list(model)[::2], model):
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
    return model, AdamW(model.parameters(), RATE)


CONTENDERS: dict[str, Callable[[nn.Sequential], Wrapped]] = {
    "no averaging": alone,
    "Halay": halay,
    "Halay, sharded": lambda model: halay(model, sharded=True),
    "Halay, synchronized": synchronized,
    "ZeroRedundancyOptimizer": zero_redundancy,
    "FSDP2": fsdp2,
    "FSDP2, resharding": lambda model: fsdp2(model, reshard=True),
}


class Trainer:
    def __init__(self, contender: str, workload: str) -> None:
        layers, width, batch, _ = TRAIN[workload]
        torch.manual_seed(0)
        linear = [nn.Linear(width, width) for _ in range(layers)]
        for layer in linear:
            nn.init.kaiming_normal_(layer.weight)
        parts = [part for layer in linear for part in (layer, nn.ReLU())]
        self.model, self.optimizer = CONTENDERS[contender](nn.Sequential(*parts[:-1]))
        self.rows = torch.randn(batch, width, generator=torch.manual_seed(hvd.rank()))

    def seconds(self, steps: int) -> float:
        begin = time.perf_counter()
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.model(self.rows).square().mean().backward()
            self.optimizer.step()
        return time.perf_counter() - begin

    def state_mib(self) -> float:
        state: dict[Any, Any] = getattr(self.optimizer, "optim", self.optimizer).state
        tensors = [value for entry in state.values() for value in entry.values()]
        local = [each.to_local() if hasattr(each, "to_local") else each for each in tensors]
        return float(sum(each.nbytes for each in local) / 2**20)


def memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(contender: str, workload: str, turns: int) -> None:
    """Prints the step's ratio, and the peak and the state in MiB of the rank that has the most."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    hvd.init()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        store = hvd.broadcast_object(f"file://{folder}/store")
        dist.init_process_group("gloo", store, rank=hvd.rank(), world_size=hvd.size())
        AdamW([torch.zeros(1)]).step()  # It imports much.
        before = memory_mib("VmRSS")
        trainer = Trainer(contender, workload)
        trainer.seconds(6)
        own = torch.tensor([memory_mib("VmHWM") - before, trainer.state_mib()])
        pair, ratios = (trainer, Trainer("no averaging", workload)), []
        for _ in range(turns):
            ours, theirs = ((each.seconds(1), each.seconds(4))[1] for each in pair)
            ratios.append(ours / theirs)
        dist.destroy_process_group()
        most = hvd.allreduce(own, op=hvd.Max).tolist()
    if hvd.rank() == 0:
        print(statistics.median(ratios), *most)


def main() -> int:
    parser = argparse.ArgumentParser(description="A sharded AdamW step beside PyTorch's.")
    parser.add_argument("--ranks", default="2")
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--workload", choices=TRAIN, default="train-wide")
    parser.add_argument("--contender", choices=CONTENDERS, help="be a rank of this one's job")
    options = parser.parse_args()
    if options.contender:
        measure(options.contender, options.workload, options.turns)
        return 0

    print(f"{'':24}{'step':>6}{'peak, MiB':>11}{'state, MiB':>12}")
    ratios = {}
    for name in CONTENDERS:
        job = ["halayrun", "-np", options.ranks, sys.executable, *sys.argv, "--contender", name]
        output = subprocess.run(job, stdout=subprocess.PIPE, text=True, check=True).stdout
        ratios[name], peak, state = map(float, output.split()[-3:])
        print(f"{name:24}{ratios[name]:6.2f}{peak:11.0f}{state:12.1f}", flush=True)
    if (options.ranks, options.workload) != ("2", "train-wide"):
        return 0
    is_missed = ratios["Halay, sharded"] > TARGET
    print(f"target of {TARGET} {'MISSED' if is_missed else 'met'}")
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
