"""`python -m halay` beside plain Python, and the variables that it takes from a launcher."""

import json
import os
import sys
import types
from pathlib import Path

import pytest
import torch
from launching import NOTICE, run

import halay
from halay import _launcher, _redirect

ROOT = Path(__file__).resolve().parents[3]
SELF_PORTRAIT = """
import json, sys
import sitecustomize
flags = sys.flags.optimize, sys.flags.safe_path if sys.version_info >= (3, 11) else 0
print(json.dumps([__name__, sys.argv, sys.path, flags, sys.warnoptions, sitecustomize.RUNS]))
sys.exit(5 if "torch" not in sys.modules else 1)
"""


@pytest.mark.parametrize(
    "options, with_halay, arguments",
    [
        ([], ["-m", "halay"], ["own/script.py", "-m", "halay", "", "two words", "--help"]),
        (["-O", "-W", "error"], ["-O", "-W", "error", "-mhalay"], ["-m", "script", "-h"]),
        (["-O"], ["-Om", "halay"], ["-c", SELF_PORTRAIT, "x"]),
    ],
)
def test_a_script_sees_what_it_would_under_python(tmp_path, options, with_halay, arguments):
    (own := tmp_path / "own").mkdir()
    (own / "script.py").write_text(SELF_PORTRAIT)
    (own / "sitecustomize.py").write_text(
        "import sys\nsys.runs = RUNS = getattr(sys, 'runs', 0) + 1"
    )
    path = os.pathsep.join([str(own), str(Path(halay.__file__).parents[1])])

    def portrait(*words):
        return json.loads(
            run([sys.executable, *words, *arguments], tmp_path, status=5, PYTHONPATH=path)
        )

    plain = portrait(*options)
    assert portrait(*with_halay) == plain
    assert portrait(*options, "-m", "halay", "-m", "halay") == plain


def test_errors_are_those_of_python(tmp_path):
    (tmp_path / "fails.py").write_text("raise ValueError('its own')")
    for script, status in ("fails.py", 1), ("missing.py", 2):
        plain = run([sys.executable, script], tmp_path, status=status)
        assert run([sys.executable, "-m", "halay", script], tmp_path, status=status) == plain
    assert "usage: python -m halay" in run([sys.executable, "-m", "halay"], tmp_path, status=2)
    assert "cannot run with" in run([sys.executable, "-S", "-m", "halay", "x"], tmp_path, status=1)
    assert "cannot run with" in run([sys.executable, "-m", "halay", "-uI", "x"], tmp_path, status=1)


def test_variables_set_before_the_import_of_torch_count(tmp_path):
    script = """if True:
        import importlib.util, os
        assert importlib.util.find_spec("torch")
        os.environ.update(TORCH_DISTRIBUTED_DEBUG="INFO", HALAY_TIMELINE="trace.json")
        import torch.distributed as dist
        assert dist.get_debug_level() == dist.DebugLevel.INFO
        dist.init_process_group("GLOO", store=dist.HashStore(), rank=0, world_size=1)
        dist.barrier()
    """
    output = run([sys.executable, "-m", "halay", "-c", script], tmp_path)
    assert output == f'{NOTICE} instead of "gloo"\n'
    assert "barrier" in (tmp_path / "trace.json").read_text()


@pytest.mark.skipif(torch.__version__ < (2, 14), reason="torch has this entry point from 2.14 on")
def test_the_entry_point_makes_the_import_needless(tmp_path):
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (installed := tmp_path / "halay-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: halay\nVersion: 0\n")
    with open(installed / "entry_points.txt", "w") as file:
        for group, points in project["entry-points"].items():
            print(f"[{group}]", *map(" = ".join, points.items()), sep="\n", file=file)
    script = """if True:
        import torch, torch.distributed as dist
        dist.init_process_group("halay", store=dist.HashStore(), rank=0, world_size=1)
        print(dist.group.WORLD._get_backend(torch.device("cpu")).name())
    """
    assert run([sys.executable, "-c", script], tmp_path) == "halay\n"


@pytest.mark.parametrize(
    "asked, used",
    [
        ("nccl", "halay"),
        ("cpu:gloo", "halay"),
        ("cuda:nccl,cpu:gloo", "halay"),
        ("cpu:gloo,xpu:xccl", "cpu:halay,xpu:xccl"),
        ("mpi", "mpi"),
        ("fake", "fake"),
    ],
)
def test_only_gloo_and_nccl_are_replaced(asked, used):
    assert _redirect.translate(asked) == used


@pytest.fixture
def variables(monkeypatch):
    monkeypatch.setattr(_launcher, "os", types.SimpleNamespace(environ={}))
    return _launcher.os.environ


def place_in(variables):
    return [
        variables.get(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    ]


SLURM_STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "rack[2-3]-n[007-009,012],other",
    "SLURM_STEP_NUM_TASKS": "11",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_NODEID": "2",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
}


def test_a_step_of_slurm_meets_on_its_first_host(variables):
    variables.update(SLURM_STEP)
    _launcher.set_variables()
    assert place_in(variables) == ["9", "11", "1", "3"]
    assert variables["MASTER_ADDR"] == "rack2-n007"


@pytest.mark.parametrize("more", [{"TORCHELASTIC_RUN_ID": "x"}, {"SLURM_STEP_NUM_TASKS": "1"}])
def test_a_task_that_starts_ranks_by_itself_gets_no_variables(variables, more):
    variables.update(SLURM_STEP | more)
    _launcher.set_variables()
    assert variables == SLURM_STEP | more


def test_a_world_of_one_counts_only_if_the_script_has_set_it(variables):
    variables.update(SLURM_STEP, RANK="0", WORLD_SIZE="1", MASTER_PORT="1234")
    _launcher.set_variables()
    assert (place_in(variables), variables["MASTER_PORT"]) == (["9", "11", "1", "3"], "1234")
    variables.update(RANK="0", WORLD_SIZE="1")
    _launcher.set_variables()  # As in a process that the rank starts.
    assert place_in(variables)[:2] == ["0", "1"]
