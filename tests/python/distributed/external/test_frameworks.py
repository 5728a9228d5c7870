"""Lightning, Accelerate and Hugging Face's Trainer on distilgpt2, each against one process."""

import functools
import sys
from pathlib import Path

import pytest
import torch
from launching import NOTICE, run

SCRIPT = Path(__file__).with_name("train_gpt2.py")
UNEDITED = [sys.executable, "-m", "halay", SCRIPT]
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--master-addr=127.0.0.1",
    "--master-port={port}",
]

pytestmark = pytest.mark.external


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    @functools.cache
    def alone(framework):
        run(
            [sys.executable, SCRIPT, framework, 1],
            folder := tmp_path_factory.mktemp(framework),
            600,
        )
        return torch.load(folder / "0.pt")

    return alone


@pytest.mark.parametrize(
    "framework, ranks, start, backend",
    [
        # Lightning starts the other ranks by itself.
        pytest.param("lightning", 3, UNEDITED, [], id="lightning-unedited"),
        pytest.param("lightning", 2, [sys.executable, SCRIPT], ["halay"], id="lightning-named"),
        pytest.param(
            "lightning", 2, ["halayrun", "-np", 2, *UNEDITED], [], id="lightning-halayrun"
        ),
        pytest.param(
            "accelerate", 3, ["halayrun", "-np", 3, *UNEDITED], [], id="accelerate-halayrun"
        ),
        pytest.param(
            "trainer",
            2,
            [*TORCHRUN, "--nproc-per-node=2", *UNEDITED[1:]],
            [],
            id="trainer-torchrun",
        ),
    ],
)
def test_a_short_run_on_distilgpt2(tmp_path, port, alone, framework, ranks, start, backend):
    expected = alone(framework)
    assert expected["runs on"] is None and expected["change"].abs().max() > 1e-3
    command = [
        str(word).replace("{port}", str(port)) for word in [*start, framework, ranks, *backend]
    ]
    output = run(command, tmp_path, 600)
    assert output.count(NOTICE) == (0 if backend else 1), output
    for rank in range(ranks):
        found = torch.load(tmp_path / f"{rank}.pt")
        assert found["runs on"] == "halay"
        assert found["loss"] == pytest.approx(expected["loss"], rel=1e-4)
        assert (found["change"] - expected["change"]).norm() < 1e-3 * expected["change"].norm()
