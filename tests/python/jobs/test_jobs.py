"""How a job of Python ranks starts, is interrupted and ends."""

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]


def test_the_example_learns(run):
    job = run(2, (ROOT / "examples" / "train.py").read_text())
    assert job.returncode == 0, job.stdout
    assert float(re.search(r"\[0\] epoch 3: accuracy (\S+)", job.stdout)[1]) > 0.95


def test_the_code_in_the_docs_runs(run):
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    blocks = [
        b for page in pages for b in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    ]
    assert blocks
    job = run(3, "\n".join(blocks))
    assert job.returncode == 0, job.stdout


def test_another_torch_is_refused_with_the_remedy():
    script = "import torch; torch.__version__ = '2.99.0'; import halay.torch"
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=100
    )
    assert "ImportError: Halay was built for torch 2." in result.stderr
    assert "this is torch 2.99.0" in result.stderr
    assert "pip install --force-reinstall" in result.stderr


def test_ctrl_c_interrupts_each_kind_of_wait(run):
    job = run(
        2,
        """
        import os, signal, threading, time, torch
        import halay.torch as hvd

        def interrupted(label, wait):
            # Another thread sends it, which it could not if the wait held the GIL.
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                wait()
                time.sleep(5)
            except KeyboardInterrupt:
                print("interrupted", label)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        hvd.init()
        x = torch.ones(2, requires_grad=True)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([x], 0.1))
        total = hvd.allreduce(x, name="forward").sum()
        if hvd.rank() == 0:
            handle = hvd.allreduce_async(torch.ones(1), name="late", op=hvd.Sum)
            interrupted("synchronize", lambda: hvd.synchronize(handle))
            interrupted("allreduce", lambda: hvd.allreduce(torch.ones(9), name="never"))
            interrupted("backward", total.backward)
            interrupted("step", optimizer.step)
            interrupted("barrier", hvd.barrier)
            open("go", "w").close()
            print("then", hvd.synchronize(handle).item())
            interrupted("shutdown", hvd.shutdown)
            open("end", "w").close()
        else:
            while not os.path.exists("go"):
                time.sleep(0.05)
            hvd.allreduce(torch.ones(1), name="late", op=hvd.Sum)
            while not os.path.exists("end"):
                time.sleep(0.05)
        """,
    )
    assert job.returncode == 0, job.stdout
    kinds = re.findall(r"interrupted (\w+)", job.stdout)
    assert kinds == ["synchronize", "allreduce", "backward", "step", "barrier", "shutdown"]
    assert "then 2.0" in job.stdout


def test_an_exception_on_one_rank_ends_the_job(run):
    job = run(
        3,
        """
        import time, torch
        import halay.torch as hvd
        hvd.init()
        hvd.allreduce_async_(torch.ones(3), name=f"pending{hvd.rank()}")
        if hvd.rank() == 1:
            raise KeyError("a bug")
        time.sleep(500)
        """,
    )
    assert job.returncode == 1
    assert "[1] KeyError: 'a bug'" in job.stdout
    assert re.search(r"rank 1 \(\S+\) failed first", job.stdout.splitlines()[-1])


def test_daemon_threads_may_be_inside_ops_at_exit(run):
    job = run(
        2,
        """
        import threading, time, torch
        import halay.torch as hvd

        def beat(name, op):
            while True:
                op(torch.ones(1), name=name)

        hvd.init()
        own = str(hvd.rank())
        for arguments in ("a", hvd.allreduce), ("b", hvd.allreduce_), (own, hvd.allreduce):
            threading.Thread(target=beat, args=arguments, daemon=True).start()
        time.sleep(0.5)
        hvd.barrier()
        """,
    )
    assert job.returncode == 0, job.stdout


def test_a_job_restarts_among_some_ranks_and_leaves_ops_behind(run, tmp_path):
    job = run(
        3,
        """
        import pathlib, numpy, pytest, torch
        import halay.torch as hvd
        hvd.init(process_sets="dynamic")
        rank, pair = hvd.rank(), hvd.add_process_set([0, 1])
        hvd.start_timeline(pathlib.Path("timeline.json"))
        model = torch.nn.Linear(4, 4)
        hvd.broadcast_parameters(model.state_dict(), 0)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
        for _ in range(20):
            optimizer.zero_grad()
            model(torch.randn(2, 4)).sum().backward()
            optimizer.step()
        hvd.shutdown()
        assert pair.process_set_id is None
        with pytest.raises(hvd.HorovodInternalError):
            hvd.allreduce(torch.ones(1))
        with pytest.raises(ValueError, match="no rank 7"):
            hvd.init(process_sets=[hvd.ProcessSet([7])])
        if rank != 1:
            hvd.init([2, 0])
            print("now", hvd.rank(), hvd.allgather_object(rank))
            hvd.allreduce_async_(torch.from_numpy(numpy.ones(1_000_000)))
        """,
    )
    assert job.returncode == 0, job.stdout
    assert sorted(job.stdout.splitlines()) == ["[0] now 1 [2, 0]", "[2] now 0 [2, 0]"]
    command = ["halay-report", "--json", tmp_path / "timeline.json"]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert (report["ranks"], report["steps"]) == (3, 20)


def test_communicators_make_a_job_and_a_set(run):
    if not importlib.util.find_spec("mpi4py"):
        pytest.skip("needs mpi4py")
    job = run(
        4,
        """
        import torch
        from mpi4py import MPI
        import halay.torch as hvd
        rank = MPI.COMM_WORLD.rank
        three = MPI.COMM_WORLD.Split(0 if rank else MPI.UNDEFINED, -rank)
        if three:
            part = hvd.ProcessSet(three.Split(rank % 2))
            hvd.init(three, [part])
            total = hvd.allreduce(torch.tensor(rank), op=hvd.Sum).item()
            gathered = hvd.allgather(torch.tensor([rank]), process_set=part)
            print(hvd.rank(), total, part.ranks, gathered.tolist())
        """,
    )
    assert job.returncode == 0, job.stdout
    assert sorted(job.stdout.splitlines()) == [
        "[1] 2 6 [0, 2] [3, 1]",
        "[2] 1 6 [1] [2]",
        "[3] 0 6 [0, 2] [3, 1]",
    ]
