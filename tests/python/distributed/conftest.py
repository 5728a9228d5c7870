"""These tests fork their ranks, which is much quicker than importing torch in each."""

import gc
import multiprocessing
import os
import socket
import time
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import halay.distributed  # noqa: F401

torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.

LIMIT = 120


def pytest_configure(config):
    config.addinivalue_line("markers", "external: runs only under the ctest label of that name")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def run_rank(body, rank, hosts, store, timeout, backend):
    if len(set(hosts)) > 1:
        os.environ["HALAY_HOST_ID"] = hosts[rank]
    torch.manual_seed(rank)
    try:
        if backend is not None:
            dist.init_process_group(backend, f"file://{store}", timeout, len(hosts), rank)
        body(rank, len(hosts))
    except BaseException:  # pytest's own failures are no Exception.
        traceback.print_exc()
        raise SystemExit(1) from None


@pytest.fixture
def on_ranks(tmp_path):
    """Runs body(rank, size) in a group. `hosts` has a letter for each rank's pretended host.

    With backend=None, the body has to start the group.
    """

    def on_ranks(body, hosts="aaa", timeout=timedelta(seconds=60), statuses=None, backend="halay"):
        store = tmp_path / f"store-{time.monotonic_ns()}"
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=run_rank, args=(body, rank, hosts, store, timeout, backend))
            for rank in range(len(hosts))
        ]
        gc.freeze()  # Otherwise a rank's collector would copy each page of this process.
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


@pytest.fixture
def port():
    """A free one. It stays bound, so that only a server that asks for this number can get it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
