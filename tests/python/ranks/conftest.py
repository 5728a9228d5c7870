"""These tests run on all ranks at once: halayrun -np 3 python -m pytest -x tests/python/ranks"""

import os
import sys

import pytest
import torch

import halay.torch as hvd

hvd.init()


@pytest.fixture(autouse=True)
def own_random_numbers():
    torch.manual_seed(hvd.rank())


def pytest_runtest_logreport(report):
    # At once, since the other ranks may be waiting for this one.
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", file=sys.__stderr__, flush=True)
        os._exit(1)
