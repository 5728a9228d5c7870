"""What the tests of hvd.elastic's states share."""

import copy
import dataclasses

import torch
from torch.testing import assert_close

import halay.torch as hvd


def assert_equal(actual, expected):
    assert_close(actual, expected, atol=0, rtol=0)


def of_root(value):
    return hvd.broadcast_object(copy.deepcopy(value))


def step(model, optimizer, shape=(5, 4)):
    optimizer.zero_grad()
    model(torch.randn(shape)).square().mean().backward()
    optimizer.step()


@dataclasses.dataclass
class Meter:
    total: float
    seen: list
