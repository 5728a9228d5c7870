"""These tests run on all ranks at once: halayrun -np 3 python -m pytest -x tests/python/ranks"""

import gc
import os
import sys

import pytest
import torch

import halay.torch as hvd

hvd.init()


def pytest_collection_finish():
    # The first optimizer would import it, and site/sitecustomize.py would then freeze its test.
    import torch._dynamo  # noqa: F401

    gc.freeze()


def pytest_runtest_setup():
    # Each new optimizer runs the collector, which need not walk what earlier tests have left.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_random_numbers():
    torch.manual_seed(hvd.rank())


def pytest_runtest_logreport(report):
    # At once, since the other ranks may be waiting for this one.
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", file=sys.__stderr__, flush=True)
        os._exit(1)
