"""Halay gives what Horovod gives for the same scripts."""

import json

import horovod_results
import pytest

pytestmark = pytest.mark.skipif(
    not horovod_results.is_wanted(),
    reason="needs Horovod: python benchmarks/peers/environments.py horovod",
)


@pytest.fixture
def both(run, tmp_path):
    def both(name, ranks, *arguments):
        theirs = horovod_results.folder() / f"{name}.{ranks}"
        job = run(ranks, (horovod_results.SCRIPTS / name).read_text(), tmp_path, *arguments)
        assert job.returncode == 0, job.stdout
        return [
            [json.loads((f / f"{r}.json").read_text()) for f in (theirs, tmp_path)]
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
    names = (horovod_results.folder() / "names").read_text()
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
