import copy

import pytest
import torch
from torch.testing import assert_close

import halay.torch as hvd

RANK, SIZE = hvd.rank(), hvd.size()
several = pytest.mark.skipif(SIZE == 1, reason="needs other ranks")


class Twins:
    """`model` learns from this rank's batches, and `reference` from those of all."""

    def __init__(self, make=lambda p: torch.optim.AdamW(p, 0.01), wrap=True, **options):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2)]
        self.model = torch.nn.Sequential(*layers).double()
        self.reference = copy.deepcopy(self.model)
        self.inner, self.plain = make(self.model.parameters()), make(self.reference.parameters())
        self.data = torch.Generator().manual_seed(1)
        if wrap:
            self.wrap(**options)

    def wrap(self, **options):
        self.optimizer = hvd.DistributedOptimizer(
            self.inner, self.model.named_parameters(), **options
        )

    def batch(self):
        joint = torch.randn(SIZE, 5, 4, generator=self.data, dtype=torch.float64)
        return joint[RANK], joint

    def losses(self, forward=None):
        own, joint = self.batch()
        return (forward or self.model)(own).square().mean(), self.reference(joint).square().mean()

    def train(self, steps=3, forward=None):
        for _ in range(steps):
            for optimizer, loss in zip(
                (self.optimizer, self.plain), self.losses(forward), strict=True
            ):
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        self.check()

    def step_alone(self, root, steps=1, lr=None):
        """Steps the reference, and the model only on `root`, without involving other ranks."""
        pairs = [(self.reference, self.plain)]
        if root == RANK:
            pairs.append((self.model, self.inner))
        for model, optimizer in pairs * steps:
            if lr is not None:
                optimizer.param_groups[0]["lr"] = lr
            optimizer.zero_grad()
            model(torch.ones(4, dtype=torch.float64)).sum().backward()
            optimizer.step()

    def wrap_and_broadcast(self, root):
        self.wrap()
        hvd.broadcast_parameters(self.model.state_dict(), root)
        hvd.broadcast_optimizer_state(self.optimizer, root)

    def check(self, tolerance=1e-10):
        assert_close(self.model.state_dict(), self.reference.state_dict(), atol=tolerance, rtol=0)
