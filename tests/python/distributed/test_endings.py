"""Ctrl-C, and programs that end in the middle of things."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

CLEAN = [
    "futures_in_flight",
    "ops_that_never_match",
    "callback_that_waits",
    "daemon_thread_that_waits",
    "ops_on_numpy_arrays",
    "future_in_an_exit_handler",
]
CAUSE = "ValueError: the real cause"
# The status of rank 1, and the end of its traceback.
FAILING = {
    "exception": (1, CAUSE),
    "exception_before_destroy": (1, CAUSE),
    "exit_status": (7, None),
    "interrupt": (-signal.SIGINT, "KeyboardInterrupt"),
    "exception_in_backward": (1, CAUSE),  # Last, since its imports slow each later exit.
}


@pytest.fixture(scope="module")
def ending(tmp_path_factory):
    """Gives the statuses and the outputs of the ranks in one of the script's endings."""
    folder = tmp_path_factory.mktemp("endings")
    script = Path(__file__).parent / "scripts" / "endings.py"
    subprocess.run([sys.executable, script, *CLEAN, *FAILING], cwd=folder, timeout=300, check=True)

    def read(name, kind):
        return [(folder / f"{name}.{rank}.{kind}").read_text() for rank in range(3)]

    return lambda name: (list(map(int, read(name, "status"))), read(name, "output"))


@pytest.mark.parametrize("name", CLEAN)
def test_a_program_may_end_without_waiting(ending, name):
    statuses, outputs = ending(name)
    assert statuses == [0, 0, 0], outputs


def test_an_exit_handler_may_wait_for_futures(ending):
    assert ending("future_in_an_exit_handler")[1] == ["sums 3.0 3.0\n"] * 3


@pytest.mark.parametrize("name", FAILING)
def test_a_failing_rank_shows_its_own_error_and_the_others_name_it(ending, name):
    (status, error), (statuses, outputs) = FAILING[name], ending(name)
    assert statuses == [1, status, 1], outputs
    assert outputs[1].count("Traceback") == (error is not None)
    assert error is None or (error in outputs[1] and f"in {name}\n" in outputs[1])
    for output in outputs[::2]:
        assert "rank 1" in output.partition("Traceback")[2]


def test_ctrl_c_ends_a_wait_and_leaves_the_op_in_flight(everywhere):
    @everywhere
    def _(rank, size):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        store = dist.distributed_c10d._get_default_store()
        tensors = [torch.ones(3) for _ in range(3)]
        waits = [
            lambda: dist.all_reduce(tensors[0]),
            lambda: dist.all_reduce(tensors[1], async_op=True).wait(),
            dist.barrier,
        ]
        if rank == 0:
            for wait in waits:
                with pytest.raises(KeyboardInterrupt):
                    threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
                    wait()
            store.set("interrupted", "")
        else:
            store.wait(["interrupted"])
            for wait in waits:
                wait()
        dist.all_reduce(tensors[2])
        dist.barrier()
        assert torch.cat(tensors).eq(size).all()


def test_ctrl_c_ends_the_wait_for_ranks_that_do_not_come(on_ranks):
    def body(rank, size):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            dist.init_process_group("halay", store=dist.HashStore(), rank=0, world_size=2)

    on_ranks(body, "a", backend=None)
