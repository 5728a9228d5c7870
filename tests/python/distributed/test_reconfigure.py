"""Groups whose members change, with real processes."""

import json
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
