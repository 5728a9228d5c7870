"""Each fault is planted in a plain DDP script. The report must find it, and nothing else.

A run that shares its cores with other tests is not a healthy one, so these traces were recorded on
an idle machine with two cores. To record them again, run this file as root with
HALAY_RECORD_TRACES=1. test_traces.py shows that today's traces still tell what these do.
"""

import gzip
import json
import os
import re
import subprocess
import sys

import pytest
from reports import ROOT, SCRIPT, Report

TRACES = ROOT / "tests/report/traces/ddp"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
# $0 is benchmarks/hosts, $1 the number of hosts, and the rest the ranks' command.
ON_HOSTS = """
    mount --make-rprivate / && mount -t tmpfs none /run
    "$0" up "$1" 100mbit && count=$1 && shift
    "$0" 10.77.0.1 mpirun --allow-run-as-root -np $count -H $(seq -s, -f 10.77.0.%g $count) \\
      --prtemca plm_ssh_agent "$0" --prtemca plm_ssh_no_tree_spawn 1 \\
      --mca pml ob1 --mca btl self,tcp --bind-to none "$@"
"""
recorded_now = set()


def record(name, path):
    ranks, *words = name.split(".")
    environment = os.environ | {"HALAY_TIMELINE": str(path), "OMP_NUM_THREADS": "1"}
    if "hosts" in words:
        hosts = ROOT / "benchmarks/hosts"
        launcher = ["unshare", "-m", "sh", "-ec", ON_HOSTS, hosts, ranks, sys.executable]
    else:
        launcher = [*TORCHRUN, "--standalone", f"--nproc-per-node={ranks}"]
    subprocess.run([*launcher, SCRIPT, *words], env=environment, check=True, timeout=100)
    # Without the events of single chunks, which are many, and which the report does not read.
    lines = [line for line in path.read_bytes().splitlines(True) if b'"cat":"engine"' not in line]
    (TRACES / f"{name}.json.gz").write_bytes(gzip.compress(b"".join(lines), mtime=0))
    recorded_now.add(name)


@pytest.fixture
def trace(tmp_path):
    """The trace of a name: the number of ranks, and the script's arguments, with dots between."""

    def trace(name):
        path = tmp_path / f"{name}.json"
        if os.environ.get("HALAY_RECORD_TRACES") and name not in recorded_now:
            record(name, path)
        path.write_bytes(gzip.decompress((TRACES / f"{name}.json.gz").read_bytes()))
        return path

    return trace


def names_a_line(report, finding, before):
    """The recordings outlive edits of the script, so test_traces.py checks the numbers."""
    return re.search(rf'{re.escape(before)} "?ddp_script\.py:\d+', report.findings[finding])


def test_a_healthy_run_has_all_figures_and_no_finding(trace):
    report = Report(trace("2"))
    report.finds_nothing()
    assert "unknown" not in report.text
    assert (report["basis"], report["steps"], report["notes"]) == ("steps", 12, [])
    assert 10 <= report["step"]["forward_ms"] < 12
    assert 20 <= report["step"]["backward_ms"] < 22
    assert report["step"]["update_ms"] > 0
    assert report["link"] is None


def test_a_model_that_was_never_wrapped(trace):
    report = Report(trace("2.unwrapped"))
    report.finds("no_gradients", "model = DistributedDataParallel(model)")
    assert names_a_line(report, "no_gradients", "backward 12 times at")


def test_a_slow_rank_shows_in_the_wait_of_ddp(trace):
    report = Report(trace("2.straggler"))
    report.finds("straggler", "Rank 1 on", "most in forward")
    assert report["by_rank"][0]["step"]["waiting_ms"] == pytest.approx(30, abs=2)
    assert report["by_rank"][0]["step"]["backward_ms"] < 22


def with_link_speed(path, megabits):
    """The test hosts' interfaces report 10 Gbit/s, though their traffic is capped at 100 Mbit/s."""
    text, count = re.subn(r'"link_mbits":\d+', f'"link_mbits":{megabits}', path.read_text())
    assert count > 0
    path.write_text(text)
    return path


def test_backward_that_grows_because_it_hides_the_reduction(trace):
    two = with_link_speed(trace("2.hosts.large-model"), 100)
    report = Report(two)
    report.finds("communication_bound", "no_sync()", "fp16_compress_hook", "its link is full")
    assert names_a_line(report, "communication_bound", "inside backward() at")
    assert report["step"]["backward_ms"] < 25
    assert report["step"]["communication_ms"] > 70
    Report(trace("1.large-model"), two).finds("communication_bound", "With it, backward takes")


def test_half_the_expected_bandwidth_between_two_hosts(trace):
    report = Report(with_link_speed(trace("2.hosts.large-model"), 200))
    assert set(report.findings) == {"slow_link", "communication_bound"}
    assert re.search(r"at (4[5-9]|5[0-5])% of the link's speed", report.findings["slow_link"])
    assert '"eth0" reports 200 Mbit/s' in report.findings["slow_link"]
    assert report["link"]["bytes_per_second"] == pytest.approx(100e6 / 8, rel=0.1)

    unknown = Report(with_link_speed(trace("2.hosts.large-model"), 0))
    unknown.finds("communication_bound", "A host sends")
    assert unknown["link"]["reported_bytes_per_second"] is None


def test_a_full_link_that_only_seems_slow(trace):
    report = Report(with_link_speed(trace("3.hosts.large-model"), 100))
    assert "slow_link" not in report.findings
    assert "2(N-1)/N" in report.findings["communication_bound"]
    assert report["link"]["bytes_per_second"] == pytest.approx(100e6 / 8, rel=0.15)


def test_too_many_threads(trace):
    Report(trace("2.many-threads")).finds("too_many_threads", "4 threads", "OMP_NUM_THREADS=1")


def test_too_few_threads(trace):
    Report(trace("1.large-model")).finds("few_threads", "OMP_NUM_THREADS=2", "torchrun sets it")


def test_a_rank_that_is_pinned_to_one_core(trace):
    Report(trace("1.pinned")).finds("pinned", "os.sched_setaffinity()", "--bind-to none")


def test_a_broadcast_of_one_number_in_each_step(trace):
    report = Report(trace("2.uneven.broadcast"))
    report.finds("small_collective", "drop the broadcast", "async_op=True")
    assert names_a_line(report, "small_collective", "broadcast at")
    Report(trace("2.uneven")).finds_nothing()


def test_all_ranks_on_one_gpu(trace):
    """The run was on CPUs. It gets the rows with which a rank's first work on a GPU is recorded."""

    def on_gpus(*uuids):
        path = trace("2")
        events = json.loads(path.read_text())
        for pid, uuid in enumerate(uuids, 1):
            row = {"ph": "M", "name": "thread_name", "pid": pid, "tid": 3_000_000 + pid}
            events.append(row | {"args": {"uuid": uuid, "name": f"rank {pid - 1}: GPU 0"}})
        path.write_text(json.dumps(events))
        return Report(path)

    on_gpus("GPU-a", "GPU-a").finds("shared_gpu", "ranks 0-1", "torch.cuda.set_device(")
    on_gpus("GPU-a", "GPU-b").finds_nothing()


def test_a_loader_without_a_distributed_sampler(trace):
    report = Report(trace("2.no-sampler"))
    report.finds("unsharded", "all 48 samples", "RandomSampler", "DistributedSampler(dataset)")
    assert names_a_line(report, "unsharded", "the loop at")


def test_time_outside_the_model_has_the_name_of_its_record_function(trace):
    Report(trace("2.slow-data")).finds("outside", 'the span "augment"', "num_workers")
