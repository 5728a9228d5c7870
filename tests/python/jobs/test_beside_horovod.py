"""The same scripts under Horovod itself, with only the import changed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[2] / "benchmarks" / "peers"))
import environments  # noqa: E402

LIST_NAMES = """
import inspect, horovod.torch as hvd
names = [n for n in dir(hvd) if n[0] != "_" and not inspect.ismodule(getattr(hvd, n))]
print(",".join(n for n in names if n != "check_extension"))
"""


@pytest.fixture
def both(run, tmp_path):
    if not environments.is_installed("horovod") and not os.environ.get("HALAY_TEST_NEEDS_HOROVOD"):
        pytest.skip("needs Horovod: python benchmarks/peers/environments.py horovod")

    def both(name, ranks, *arguments):
        script = (HERE.parent / "scripts" / name).read_text()
        theirs, ours = tmp_path / "theirs", tmp_path / "ours"
        for folder in theirs, ours:
            folder.mkdir()
        original = tmp_path / "original.py"
        original.write_text(script.replace("import halay.torch as", "import horovod.torch as"))
        command = [*environments.python_on_ranks("horovod", ranks), original, theirs, *arguments]
        subprocess.run(command, check=True, timeout=200, env={**os.environ, "OMP_NUM_THREADS": "1"})
        job = run(ranks, script, ours, *arguments)
        assert job.returncode == 0, job.stdout
        return [
            [json.loads((f / f"{r}.json").read_text()) for f in (theirs, ours)]
            for r in range(ranks)
        ]

    return both


def agree(theirs, ours):
    if isinstance(theirs, dict) and isinstance(ours, dict):  # An error may be of more types.
        return set(theirs["raised"]) <= set(ours["raised"])
    if isinstance(theirs, list) and isinstance(ours, list):
        return len(theirs) == len(ours) and all(map(agree, theirs, ours))
    return ours == (
        pytest.approx(theirs, rel=1e-6, abs=1e-6) if isinstance(theirs, float) else theirs
    )


def test_each_call_gives_the_same(both):
    command = [*environments.python_on_ranks("horovod", 1), "-W", "ignore", "-c", LIST_NAMES]
    names = subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout.strip()
    assert "grouped_reducescatter_async" in names
    for theirs, ours in both("calls.py", 3, names):
        assert theirs.keys() == ours.keys()
        assert len(theirs) > 300
        differences = [
            f"{k}: {theirs[k]} != {ours[k]}" for k in theirs if not agree(theirs[k], ours[k])
        ]
        assert not differences, "\n".join(differences)


@pytest.mark.parametrize("ranks", [2, 3])
def test_training_ends_with_the_same_weights(both, ranks):
    results = both("training.py", ranks)
    for theirs, ours in results:
        assert theirs.keys() == ours.keys()
        assert ours == results[0][1]
        for style, weights in theirs.items():
            rounding = 1e-3 if style == "fp16" else 1e-5
            assert ours[style] == pytest.approx(weights, abs=rounding), style
