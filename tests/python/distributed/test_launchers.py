"""Each launcher, with a script that names Halay and with one that `python -m halay` runs.

An import of torch takes seconds, so the default run has each launcher in one of the two ways.
"""

import json
import os
import runpy
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from launching import HOSTS_SCRIPT, NOTICE, SCRIPTS, Hosts, run

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]


class Job:
    def __init__(self, is_unedited, folder):
        self.is_unedited, self.folder = is_unedited, folder
        self.backends = ["halay", "hvd"]
        if is_unedited:
            self.backends = ["gloo@file", "nccl", "cpu:gloo,cuda:nccl@tcp", "default"]

    def command(self, script="join.py"):
        return [
            sys.executable,
            *["-m", "halay"] * self.is_unedited,
            SCRIPTS / script,
            *self.backends,
        ]

    def check(self, output, hosts, mpi, starts=1):
        """`hosts` has a letter for each rank. Returns what the ranks have seen."""
        size = len(hosts)
        ranks = [json.loads((self.folder / f"{rank}.json").read_text()) for rank in range(size)]
        renamed = {"default": "undefined", "hvd": "halay"}
        for rank, seen in enumerate(ranks):
            for backend, group in zip(self.backends, seen["groups"], strict=True):
                name = backend.partition("@")[0]
                name = renamed.get(name, name)
                total = size * (size + 1) // 2
                assert group == {
                    "runs on": ["halay"] * 2,
                    "named": [name] * 2,
                    "totals": [total] * 2,
                    "mpi": mpi,
                }
            assert (seen["RANK"], seen["WORLD_SIZE"]) == (str(rank), str(size))
            assert (seen["host"] == ranks[0]["host"]) == (hosts[rank] == hosts[0])
        assert output.count(NOTICE) == starts * self.is_unedited, output
        return ranks

    def check_launched(self, output, hosts, mpi, starts=1):
        ranks = self.check(output, hosts, mpi, starts)
        for rank, (seen, host) in enumerate(zip(ranks, hosts, strict=True)):
            assert int(seen["LOCAL_RANK"]) == hosts[:rank].count(host)
            assert int(seen["LOCAL_WORLD_SIZE"]) == hosts.count(host)
        return ranks


@pytest.fixture
def job(request, tmp_path):
    return Job(request.param == "unedited", tmp_path)


def by_default(way):
    ways = [
        pytest.param(each, marks=[pytest.mark.external] * (each != way))
        for each in ("named", "unedited")
    ]
    return pytest.mark.parametrize("job", ways, indirect=True)


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    yield (hosts := Hosts(tmp_path_factory.mktemp("hosts")))
    hosts.close()


@pytest.mark.parametrize("store", ["tcp", "file", "env"])
def test_forked_processes(on_ranks, tmp_path, port, store):
    def body(rank, size):
        os.chdir(tmp_path)
        os.environ.update(
            RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
        )
        runpy.run_path(SCRIPTS / "join.py")["main"](job.backends)

    job = Job(False, tmp_path)
    job.backends = [f"hvd@{store}"]
    on_ranks(body, backend=None)
    job.check("", "aaa", mpi=False)


def test_new_starts_on_the_same_port(on_ranks, port):
    def body(rank, size):
        for start, backend in enumerate(
            ["halay"] * 4 + ["cpu:gloo,cuda:halay"] * 2 + ["halay", "gloo"]
        ):
            dist.init_process_group(
                backend, f"tcp://127.0.0.1:{port}", timedelta(seconds=60), size, rank
            )
            dist.all_reduce(total := torch.tensor(start))
            # Gloo would hang on the keys of an earlier world.
            dist.all_reduce(total, group=dist.new_group(None, timedelta(seconds=60), "gloo"))
            assert total == start * size**2
            time.sleep(0.03 * (rank == start % size))
            dist.destroy_process_group()
            time.sleep(0.03 * (rank == start // 2))

    on_ranks(body, backend=None)


@by_default("unedited")
def test_spawned_processes(job, port):
    output = run(job.command("spawn.py"), job.folder, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    job.check(output, "aaa", mpi=False)


@by_default(None)
def test_processes_that_the_only_rank_of_halayrun_spawns(job):
    job.check(run(["halayrun", "-np", 1, *job.command("spawn.py")], job.folder), "aaa", mpi=False)


@by_default(None)
def test_one_rank_of_halayrun(job):
    run(["halayrun", "-np", 1, *job.command()], job.folder)
    seen = json.loads((job.folder / "0.json").read_text())
    assert [group["totals"] for group in seen["groups"]] == [[1, 1]] * len(job.backends)
    assert (seen["LOCAL_RANK"], seen["LOCAL_WORLD_SIZE"]) == ("0", "1")


@by_default("unedited")
def test_torchrun_with_a_restart(job, port):
    job.backends = [backend.removesuffix("@file") for backend in job.backends]
    options = [
        "--nproc-per-node=2",
        "--max-restarts=1",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    output = run([*TORCHRUN, *options, *job.command()[1:]], job.folder)
    ranks = job.check_launched(output, "aa", mpi=False, starts=2)
    assert [seen["TORCHELASTIC_RESTART_COUNT"] for seen in ranks] == ["1", "1"]


@by_default("named")
def test_halayrun(job):
    job.check_launched(run(["halayrun", "-np", 2, *job.command()], job.folder), "aa", mpi=True)


@by_default("named")
def test_halayrun_without_mpi(job):
    stale = {"RANK": 0, "WORLD_SIZE": 4, "LOCAL_RANK": 0, "TORCHELASTIC_RUN_ID": "old"}
    output = run(["halayrun", "-np", 2, "--gloo", *job.command()], job.folder, **stale)
    job.check_launched(output, "aa", mpi=False)


@by_default(None)
def test_torchrun_and_spawned_processes_under_halayrun_without_mpi(job, port):
    halayrun = ["halayrun", "-np", 1, "--gloo"]
    job.check(run([*halayrun, *job.command("spawn.py")], job.folder), "aaa", mpi=False)
    (job.folder / "store").unlink(missing_ok=True)
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    output = run([*halayrun, *TORCHRUN, *options, *job.command()[1:]], job.folder)
    job.check_launched(output, "aa", mpi=False)


@by_default("named")
def test_mpirun(job):
    # As in many containers.
    output = run([*MPIRUN, "-np", 3, *job.command()], job.folder, RANK=0, WORLD_SIZE=1)
    job.check_launched(output, "aaa", mpi=True)


@by_default(None)
def test_torchrun_under_mpirun(job, port):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    output = run([*MPIRUN, "-np", 1, *TORCHRUN, *options, *job.command()[1:]], job.folder)
    job.check_launched(output, "aa", mpi=False)


@by_default("named")
def test_torchrun_on_two_hosts(job, hosts):
    def agent(host):
        options = [
            "--nnodes=2",
            f"--node-rank={host - 1}",
            f"--nproc-per-node={host}",
            "--master-addr=testhost1",
        ]
        (logs := job.folder / str(host)).mkdir()
        return run(hosts.on(host, [*TORCHRUN, *options, *job.command()[1:]], job.folder), logs)

    with ThreadPoolExecutor() as pool:
        job.check_launched("".join(pool.map(agent, [1, 2])), "abb", mpi=False)


@by_default("unedited")
def test_mpirun_on_two_hosts(job, hosts):
    options = ["-np", 2, "-H", "10.77.0.1,10.77.0.2", "--prtemca", "plm_ssh_agent", HOSTS_SCRIPT]
    options += ["--mca", "pml", "ob1", "--mca", "btl", "self,sm,tcp"]
    output = run(hosts.on(1, [*MPIRUN, *options, *job.command()], job.folder), job.folder)
    job.check_launched(output, "ab", mpi=True)


@pytest.mark.parametrize("use_gloo", [False, True], ids=["mpi", "direct"])
def test_a_function_reaches_a_host_that_shares_no_files(hosts, tmp_path, use_gloo):
    agent = tmp_path / "agent"
    hide = f"mount -t tmpfs none {tmp_path}; cd /"
    agent.write_text(f'#!/bin/sh\nhost=$1; shift; exec {HOSTS_SCRIPT} "$host" "{hide}; $*"\n')
    agent.chmod(0o755)
    script = f"""if True:
        import os, socket, halay

        def work(data):
            return socket.gethostname(), os.path.exists("agent"), data[int(os.environ["RANK"]) :]

        data = os.urandom(3_000_000)
        hosts = "10.77.0.1:1,10.77.0.2:2"
        assert halay.run(work, [data], np=3, hosts=hosts, use_gloo={use_gloo}) == [
            ("testhost1", True, data), *[("testhost2", False, data[r:]) for r in (1, 2)]
        ]
    """
    command = hosts.on(1, [sys.executable, "-c", script], tmp_path)
    run(command, tmp_path, TMPDIR=tmp_path, PRTE_MCA_plm_ssh_agent=agent)


def in_slurm(job, hosts, launcher):
    hosts.start_slurm()
    return run(hosts.on(1, [*launcher, *job.command()], job.folder), job.folder)


@by_default(None)
@pytest.mark.parametrize("flag", ["--mpi", "--gloo"])
def test_halayrun_on_two_hosts(job, hosts, flag):
    output = in_slurm(job, hosts, ["salloc", "-N2", "-n3", "halayrun", "-np", 3, flag])
    job.check_launched(output, "aab", mpi=flag == "--mpi")


@by_default("named")
@pytest.mark.parametrize("mpi", ["pmix", "none"])
@pytest.mark.parametrize("places", ["ab", pytest.param("aa", marks=pytest.mark.external)])
def test_srun(job, hosts, mpi, places):
    output = in_slurm(
        job, hosts, ["srun", f"--mpi={mpi}", f"-N{len(set(places))}", f"-n{len(places)}"]
    )
    job.check_launched(output, places, mpi=mpi == "pmix")
