"""What Python's ranks can still do when their job is interrupted, and what their children can."""

import signal
import subprocess
import sys
import textwrap

import pytest

TRAIN = """
    import signal, sys, time, torch
    import halay.torch as hvd

    def save(*_):
        for _ in batches:  # The loader's worker must still be alive.
            time.sleep(0.1)
        print("saved with", hvd.allreduce(torch.tensor(hvd.rank() + 1), op=hvd.Sum).item())
        sys.exit()

    hvd.init()
    batches = iter(torch.utils.data.DataLoader(range(10), num_workers=1))
    if sys.argv[1] == "SIGTERM":
        signal.signal(signal.SIGTERM, save)
    try:
        hvd.barrier()
        print("up", flush=True)
        time.sleep(100)
    except KeyboardInterrupt:
        save()
"""


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_ranks_save_in_a_handler_or_after_a_keyboard_interrupt(name):
    command = ["halayrun", "-np", "2", sys.executable, "-c", textwrap.dedent(TRAIN), name]
    with subprocess.Popen(
        ["env", "--default-signal", *command], stdout=subprocess.PIPE, text=True, bufsize=1
    ) as job:
        assert job.stdout.readline().endswith("up\n") and job.stdout.readline().endswith("up\n")
        job.send_signal(signal.Signals[name])
        assert job.communicate(timeout=100)[0].count("saved with 3") == 2
    assert job.returncode == -signal.Signals[name]


def test_process_sets_stay_consistent_through_ctrl_c(run):
    job = run(
        2,
        """
        import os, signal, threading, torch
        import halay.torch as hvd

        def interrupted(change):
            if hvd.rank() == 0:
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
                try:
                    change()
                except KeyboardInterrupt:
                    print("interrupted")
            hvd.barrier()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        hvd.init()
        interrupted(lambda: hvd.add_process_set([1]))
        group = hvd.add_process_set([1])
        assert group.process_set_id == 1
        interrupted(lambda: hvd.remove_process_set(group))
        assert group.process_set_id is None or hvd.remove_process_set(group)
        print("next", hvd.add_process_set([1]).process_set_id, hvd.allreduce(torch.ones(())).item())
        """,
    )
    assert job.returncode == 0, job.stdout
    assert job.stdout.count("interrupted") == 2
    assert job.stdout.count("next 2 1.0") == 2


def test_a_spawned_loader_may_run_init_again(run):
    job = run(
        2,
        """
        import torch
        import halay.torch as hvd

        hvd.init()
        if __name__ == "__main__":
            if hvd.rank() == 0:
                data = torch.utils.data.DataLoader(
                    range(8), num_workers=1, multiprocessing_context="spawn"
                )
                print("loaded", sum(data).item())
            print("sum", hvd.allreduce(torch.tensor(hvd.rank() + 1), op=hvd.Sum).item())
        """,
    )
    assert job.returncode == 0, job.stdout
    assert "loaded 28" in job.stdout and job.stdout.count("sum 3") == 2
