"""Seeded random training loops, in which each rank does something else, against one process.

HALAY_TEST_LOOPS sets how many.
"""

import contextlib
import copy
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import RANK, SIZE

import halay.torch as hvd


class Net(nn.Module):
    """Has sparse, channels_last, tied and scalar parameters, and two whose gradients are views."""

    def __init__(self, sparse):
        super().__init__()
        self.table = nn.Embedding(9, 4, sparse=sparse)
        self.conv = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.layers[2].weight = self.layers[1].weight
        self.left, self.right = (nn.Parameter(torch.randn(2, 2)) for _ in range(2))
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.double()

    def forward(self, x, seed, recompute):
        choose, data = random.Random(seed), torch.Generator().manual_seed(seed)
        parts = [
            lambda x: x + self.table(torch.randint(9, (3,), generator=data)),
            lambda x: x + self.conv(torch.randn(3, 2, 2, 3, generator=data).double()).flatten(1),
            *(
                lambda x, f=f: (checkpoint(f, x, use_reentrant=True) if recompute else f(x)).tanh()
                for f in self.layers
            ),
            lambda x: x + (self.left.view(4) + 2 * self.right.view(4)),
            lambda x: x * self.gain,
        ]
        for part in parts:
            if choose.random() < 0.65:
                x = part(x)
        return x.square().mean()


def fail(_gradient):
    raise ZeroDivisionError


def run_pass(net, seed, scale, fails=False):
    kind = random.Random(-seed).choice(["plain", "grad", "twice", "some", "recompute", "threads"])
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(seed)).double().requires_grad_()
    trainable = [x, *(p for p in net.parameters() if p.requires_grad)]
    loss = net(x, seed, kind == "recompute") * scale
    if fails:
        x.register_hook(fail)
        with pytest.raises(ZeroDivisionError):
            loss.backward()
    elif kind == "grad":
        torch.autograd.grad(loss, trainable, allow_unused=True)
    elif kind == "threads":
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(torch.Tensor.backward, [loss, net(x, seed, False) * scale]))
    else:
        if kind == "twice":
            loss.backward(retain_graph=True)
        loss.backward(inputs=trainable[::2] if kind == "some" else None)


def halve_gradients(net):
    for parameter in net.parameters():
        if parameter.grad is not None:
            parameter.grad.mul_(0.5)


class Loop:
    def __init__(self, seed):
        self.choose = choose = random.Random(seed)
        torch.manual_seed(seed)
        self.net = Net(sparse=choose.random() < 0.5)
        self.twin = copy.deepcopy(self.net)
        count, op = choose.choice([1, 2, 3]), choose.choice([hvd.Average, hvd.Sum])
        self.scale = 1 / SIZE if op == hvd.Average else 1
        options = {
            "op": op,
            "backward_passes_per_step": choose.choice([1, 1, 2]),
            "groups": choose.choice([None, 1, 3]),
            "sparse_as_dense": choose.random() < 0.3,
        }
        self.plain = torch.optim.SGD(self.twin.parameters(), 0.01)
        parameters = list(self.net.parameters())
        self.optimizers = [
            hvd.DistributedOptimizer(torch.optim.SGD(parameters[i::count], 0.01), **options)
            for i in range(count)
        ]

    def step(self, ranks, may_keep):
        """`ranks` have not joined. Every rank draws the same random numbers."""
        choose, takes_part = self.choose, RANK in ranks
        clear = choose.choice(["optimizer", "model", "zeros", "keep"][: 4 if may_keep else 3])
        if clear != "keep":
            owners = self.optimizers if clear == "optimizer" else [self.net]
            for owner in [self.twin, *owners]:
                owner.zero_grad(set_to_none=clear != "zeros")
        if choose.random() < 0.25:
            name = choose.choice(list(dict(self.net.named_parameters())))
            for parameter in self.net.get_parameter(name), self.twin.get_parameter(name):
                parameter.requires_grad_(not parameter.requires_grad)
        for rank in ranks:
            drops = clear in ("optimizer", "model") and choose.random() < 0.2
            if drops and rank == RANK:
                run_pass(self.net, rank, 1, fails=True)
                self.net.zero_grad()
            for seed in [choose.getrandbits(30) for _ in range(choose.choice([0, 1, 1, 2, 3]))]:
                run_pass(self.twin, seed, self.scale)
                if rank == RANK:
                    run_pass(self.net, seed, 1)
        clips = choose.random() < 0.3
        if clips:
            halve_gradients(self.twin)
        self.plain.step()
        if not takes_part:
            return
        if clips:
            for optimizer in self.optimizers:
                optimizer.synchronize()
            halve_gradients(self.net)
        for optimizer in self.optimizers:
            with optimizer.skip_synchronize() if clips else contextlib.nullcontext():
                optimizer.step()
        self.check()

    def check(self):
        assert_close(self.net.state_dict(), self.twin.state_dict(), atol=1e-11, rtol=1e-9)


@pytest.mark.parametrize("seed", range(int(os.environ.get("HALAY_TEST_LOOPS", "60"))))
def test_a_random_loop_trains_like_one_process(seed):
    loop = Loop(seed)
    steps, joins = loop.choose.randint(2, 7), seed % 3 == 0
    last = [loop.choose.randint(0, steps) if joins else steps for _ in range(SIZE)]
    for step in range(max(last)):
        loop.step([rank for rank in range(SIZE) if step < last[rank]], may_keep=not joins)
    hvd.join()
    loop.check()
