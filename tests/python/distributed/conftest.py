"""These tests fork their ranks, which is much quicker than importing torch in each."""

import multiprocessing
import os
import time
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import halay.distributed  # noqa: F401

torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.

LIMIT = 120


def run_rank(body, rank, hosts, store, timeout):
    if len(set(hosts)) > 1:
        os.environ["HALAY_HOST_ID"] = hosts[rank]
    torch.manual_seed(rank)
    try:
        dist.init_process_group("halay", f"file://{store}", timeout, len(hosts), rank)
        body(rank, len(hosts))
    except BaseException:  # pytest's own failures are no Exception.
        traceback.print_exc()
        raise SystemExit(1) from None


@pytest.fixture
def on_ranks(tmp_path):
    """Runs body(rank, size) in a group. `hosts` has a letter for each rank's pretended host."""

    def on_ranks(body, hosts="aaa", timeout=timedelta(seconds=60), statuses=None):
        store = tmp_path / f"store-{time.monotonic_ns()}"
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=run_rank, args=(body, rank, hosts, store, timeout))
            for rank in range(len(hosts))
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + LIMIT
        for process in ranks:
            process.join(max(deadline - time.monotonic(), 0))
        found = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
        assert found == (statuses or [0] * len(hosts))

    return on_ranks


@pytest.fixture(params=["aa", "aaa", "aba"])
def everywhere(request, on_ranks):
    """As a decorator, it runs the function on one host and on two."""
    return lambda body: on_ranks(body, request.param)
