"""A plain DDP script, with the faults that its arguments name. Halay is only its back end's name.

As in trainer.py, sleep stands for most of the computation.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

import halay.distributed  # noqa: F401

words = set(sys.argv[1:])
SECONDS = 0 if "quick" in words else 0.01
WIDTH = 512 if "large-model" in words else 8


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, inputs):
        output = self.layer(inputs)
        forward, backward = 4 if "straggler" in words and rank == 1 else 1, 2
        if "uneven" in words:  # The passes vary, but add up to the same on all ranks.
            forward, backward = (1, 4) if (step + rank) % 2 else (4, 1)
        time.sleep(forward * SECONDS)
        if output.requires_grad:
            output.register_hook(lambda _: time.sleep(backward * SECONDS))
        return output.square().mean()


if "many-threads" in words:
    torch.set_num_threads(os.cpu_count())
if "pinned" in words:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
if not dist.is_initialized():
    dist.init_process_group("halay")
rank, size = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
dataset = TensorDataset(torch.randn(48, WIDTH))
if "no-sampler" in words:
    torch.manual_seed(rank)
    loader = DataLoader(dataset, 4, shuffle=True)
elif "own-shards" in words:
    loader = DataLoader(Subset(dataset, range(rank, 48, size)), 4, shuffle=True)
else:
    loader = DataLoader(dataset, 4, sampler=DistributedSampler(dataset))

model = Model() if "unwrapped" in words else DistributedDataParallel(Model())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for epoch in range(2):
    for step, (inputs,) in enumerate(loader):
        if "slow-data" in words:
            with torch.profiler.record_function("augment"):
                time.sleep(3 * SECONDS)
        optimizer.zero_grad()
        loss = model(inputs)
        if "broadcast" in words:
            dist.broadcast(loss.detach().clone(), 0)
        loss.backward()
        optimizer.step()
        if (epoch, step, rank) == (0, 4, 1) and "raises" in words:
            raise RuntimeError("a bug in the script")
        if (epoch, step, rank) == (1, 2, 1) and "stops-early" in words:
            break
    if "evaluates" in words:
        with torch.no_grad():
            for (inputs,) in DataLoader(dataset, 12):
                model(inputs)
if "no-destroy" not in words:
    dist.destroy_process_group()
