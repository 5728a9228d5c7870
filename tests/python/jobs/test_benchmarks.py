"""The comparisons of benchmarks/peers, as far as they need no other library installed."""

import json
import runpy
import sys
from pathlib import Path

import pytest

PEERS = Path(__file__).resolve().parents[3] / "benchmarks" / "peers"
sys.path.append(str(PEERS))
from sum_job import Contender, Job, NotMeasured  # noqa: E402


def test_every_collective_is_timed_beside_gloo_and_mpi(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PEERS), prepend=":")
    script = (PEERS / "collectives.py").read_text()
    job = run(3, script, "--sizes", "4,64KiB", "--seconds", 0, "--json", "points.json")
    assert job.returncode == ("MISSED" in job.stdout), job.stdout
    assert "3 ranks on one host" in job.stdout
    targets = [job.stdout.count(f"target {target}x") for target in (0.6, 1.5, 1.1)]
    assert targets == [5, 3, 2]
    points = json.loads((tmp_path / "points.json").read_text())
    assert len({(each["library"], each["collective"], each["bytes"]) for each in points}) == 30


def test_the_sharded_update_is_measured(run, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PEERS), prepend=":")
    script = (PEERS / "sharded.py").read_text()
    job = run(2, script, "--contender", "Halay, sharded", "--turns", 1, "--workload", "train-deep")
    assert job.returncode == 0, job.stdout
    ratio, _, state = map(float, job.stdout.split()[-3:])
    assert ratio > 0
    assert state == pytest.approx(100 * 65 * 64 * 4 / 2**20, rel=0.02)  # Half of two moments.


def test_power_sgd_is_timed_beside_its_peers(run, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PEERS), prepend=":")
    job = run(2, (PEERS / "power_sgd.py").read_text(), "--model", "deep", "--turns", 1)
    assert job.returncode == 0, job.stdout
    assert job.stdout.count(" ms ") == 4


def test_the_reports_forecast_is_measured(run):
    job = run(2, (PEERS.parent / "advice.py").read_text(), "deep,adamw", "--seconds", 0)
    assert job.returncode == 0, job.stdout
    figures = job.stdout.split("deep,adamw")[1].replace("*", "").split()
    assert [float(figure) > 0 for figure in figures] == [True] * 3


def test_strongest_times_right_sums_and_refuses_wrong_ones():
    measure = runpy.run_path(str(PEERS / "strongest"))["measure"]
    with Job(Contender("halay.torch", "halay", None, "halay"), 3) as job:
        ((_, microseconds),) = measure([job], "bfloat16", 4100, 1)
        assert microseconds > 0
        job.ask = lambda *request: ["right", "wrong", "right"]
        with pytest.raises(NotMeasured, match="wrong sum of 4 bytes"):
            measure([job], "float32", 4, 1)
    assert job.launcher.returncode == 0


def test_a_rank_notices_a_sum_that_is_wrong_in_one_place():
    import sum_rank

    class Spoiler(sum_rank.Library):
        rank, size = 0, 1

        def make_sum(self, tensor):
            return lambda: tensor[place : place + 1].add_(1)

    verdicts = []
    for place in (0, 2000, 2999, 3000):  # noqa: B007
        verdicts.append(sum_rank.Rank(Spoiler()).prepare("float32", 4 * 3000))
    assert verdicts == ["wrong", "wrong", "wrong", "right"]
