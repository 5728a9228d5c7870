"""Groups whose members change, with real processes."""

import json
import signal
import sys

import pytest
import torch.distributed as dist
from launching import SCRIPTS, run

pytestmark = pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="needs torch 2.14")


def play(scenario, folder, **variables):
    return run([sys.executable, SCRIPTS / "reconfigure.py", scenario], folder, **variables)


def test_ddp_goes_on_after_kills_and_with_a_newcomer(tmp_path):
    play("train", tmp_path, HALAY_TIMELINE="t.json")
    for uuid, size in enumerate([3, 2, 3, 2]):
        events = json.loads((tmp_path / f"t.{uuid}.json").read_text())
        assert all(e["args"]["ranks"] == size for e in events if e["name"] == "process_name")


def test_many_changes_leak_nothing(tmp_path):
    assert play("churn", tmp_path) == ""


def test_bad_arguments_and_a_stopped_member_leave_the_group_usable(tmp_path):
    play("mistakes", tmp_path)


def launch(launcher, scenario, folder, **options):
    """Returns the output, and the processes that have come to their end."""
    output = run([*launcher, SCRIPTS / "reconfigure_in_job.py", scenario], folder, **options)
    return output, sorted(int(path.suffix[1:]) for path in folder.glob("done.*"))


def test_ranks_of_halayrun_regroup_also_after_rank_0_has_left(tmp_path):
    launcher = ["halayrun", "-np", 3, sys.executable]
    assert launch(launcher, "without_a_death", tmp_path) == ("", [0, 1, 2])


def test_ranks_of_torchrun_regroup_also_after_rank_0_has_left(tmp_path, port):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    assert launch(launcher, "without_a_death", tmp_path)[1] == [0, 1, 2]


def test_a_death_in_a_fixed_job_names_the_way_out(tmp_path):
    launcher = ["halayrun", "-np", 2, "--gloo", sys.executable]
    output, done = launch(launcher, "in_fixed_job", tmp_path, status=128 + signal.SIGKILL)
    assert done == [1], output


def test_an_elastic_job_outlives_rank_0_and_takes_its_replacement(tmp_path):
    launcher = ["halayrun", "-np", 3, "--min-np", 2, sys.executable]
    output, done = launch(launcher, "in_elastic_job", tmp_path)
    assert done == [1, 2, 3], output
