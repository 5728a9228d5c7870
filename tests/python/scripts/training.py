"""Trains in each of Horovod's styles, and writes the weights. It runs under Horovod and Halay."""

import json
import sys

import numpy as np
import torch

import halay.torch as hvd

hvd.init()
torch.set_num_threads(1)
random = np.random.RandomState(hvd.rank())  # The same numbers under any torch.


def draw(*shape):
    return torch.from_numpy(random.randn(*shape)).float()


class Net(torch.nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.embedding = torch.nn.Embedding(12, 6, sparse=sparse)
        self.hidden, self.out = torch.nn.Linear(6, 8), torch.nn.Linear(8, 3)
        for parameter in self.parameters():
            parameter.data.copy_(draw(*parameter.shape) / 2)

    def forward(self, tokens):
        return self.out(self.hidden(self.embedding(tokens)).tanh())


class Halved:
    @staticmethod
    def compress(tensor):
        return tensor.double() / 2, tensor.dtype

    @staticmethod
    def decompress(tensor, ctx):
        return (tensor * 2).to(ctx)


def train(label, kind=torch.optim.SGD, sparse=False, clip=False, gather=False, **options):
    model = Net(sparse)
    extra = {"momentum": 0.9} if kind is torch.optim.SGD and not sparse else {}
    inner = kind(model.parameters(), lr=0.05 / (1 + hvd.rank()), **extra)
    optimizer = hvd.DistributedOptimizer(inner, model.named_parameters(prefix=label), **options)
    hvd.broadcast_parameters(model.state_dict(), root_rank=1)
    for group in optimizer.param_groups:
        group["lr"] = hvd.broadcast_object(group["lr"], root_rank=0, name="lr")
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5)
    for step in range(8):
        optimizer.zero_grad()
        for _ in range(options.get("backward_passes_per_step", 1)):
            output = model(torch.from_numpy(random.randint(12, size=5)))
            if gather:  # As a contrastive loss does.
                output = output @ hvd.allgather(output, name="outputs").t()
            (output - draw(*output.shape)).square().mean().backward()
        if clip:
            optimizer.synchronize()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            with optimizer.skip_synchronize():
                optimizer.step()
        else:
            optimizer.step()
        scheduler.step()
        if step == 4 and not sparse and options.get("op") != hvd.Adasum:
            hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    weights[label] = torch.cat([p.detach().flatten() for p in model.parameters()]).tolist()


weights = {}
train("plain")
train("adam", torch.optim.AdamW)
train("clipped", clip=True)
train("accumulated", backward_passes_per_step=3)
train("summed", op=hvd.Sum)
train("predivided", gradient_predivide_factor=4.0)
train("grouped", groups=2)
train("sparse", sparse=True)
train("densified", sparse=True, sparse_as_dense=True)
train("gathered", gather=True)
train("own compressor", compression=Halved, clip=True)
train("fp16", compression=hvd.Compression.fp16)
if hvd.size() == 2:
    train("adasum", op=hvd.Adasum)
with open(f"{sys.argv[1]}/{hvd.rank()}.json", "w") as file:
    json.dump(weights, file)
