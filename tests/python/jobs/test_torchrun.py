"""hvd.init() in jobs that RANK and WORLD_SIZE announce."""

import os
import socket
import subprocess
import sys
import textwrap

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def write_script(folder, text):
    path = folder / "script.py"
    path.write_text(textwrap.dedent(text))
    return str(path)


def test_torchruns_ranks_form_one_job_also_after_a_restart_and_under_mpirun(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, signal, subprocess, sys, torch
        import halay.torch as hvd

        def say(text):
            os.write(1, f"{text}\\n".encode())

        hvd.init()
        if sys.argv[1:]:
            say(f"the child is {hvd.rank()} of {hvd.size()}")
            sys.exit()
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        total = hvd.allreduce(torch.tensor(hvd.rank() + 1.0), op=hvd.Sum).item()
        say(f"attempt {attempt}: {hvd.rank()} of {hvd.size()}, {total}, MPI {hvd.mpi_enabled()}")
        hvd.barrier()
        if hvd.rank() == 1 and attempt == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        if hvd.rank() == 1:
            subprocess.run([sys.executable, __file__, "child"], check=True)
        """,
    )
    command = ["halayrun", "-np", "1", *TORCHRUN, script]
    job = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert job.returncode == 0, job.stderr
    for attempt in range(2):
        for rank in range(2):
            assert f"attempt {attempt}: {rank} of 2, 3.0, MPI False" in job.stdout
    assert "the child is 0 of 1" in job.stdout
    assert "was started by rank 1 and is no part of its job" in job.stderr


def test_rank_0_hosts_the_store_and_shares_it_with_torch(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch, torch.distributed as dist
        import halay.torch as hvd
        for _ in range(2):
            hvd.shutdown()
            hvd.init()
            print("halay", hvd.allreduce(torch.tensor(hvd.rank() + 1.0), op=hvd.Sum).item())
        dist.init_process_group("gloo")
        one = torch.ones(1)
        dist.all_reduce(one)
        print("gloo", one.item())
        dist.destroy_process_group()
        """,
    )
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    ranks = [
        subprocess.Popen(
            [sys.executable, script],
            env={**os.environ, **shared, "RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        for rank in ranks:
            assert "halay 3.0\nhalay 3.0\n" in (output := rank.communicate(timeout=200)[0])
            assert "gloo 2.0" in output
            assert rank.returncode == 0
    finally:
        for rank in ranks:
            rank.kill()
