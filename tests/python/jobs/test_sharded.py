"""A sharded optimizer's checkpoint, which one rank saves while the others are elsewhere."""

import pytest
import torch
from torch.testing import assert_close

MODEL = """
    import sys, time, torch

    def train(wrap, rows_of):
        torch.manual_seed(0)
        model = torch.nn.Linear(50, 20).double()
        optimizer = wrap(torch.optim.Adam(model.parameters()))
        for rows in torch.randn(3, 3, 4, 50, dtype=torch.float64):
            optimizer.zero_grad()
            model(rows_of(rows)).square().mean().backward()
            optimizer.step()
        return optimizer
"""
JOB = (
    MODEL
    + """
    import halay.torch as hvd

    def main():
        wrap = lambda adam: hvd.DistributedOptimizer(adam, sharded=True)
        optimizer = train(wrap, lambda rows: rows[rank])
        if sys.argv[1] == "too late":
            hvd.shutdown()
        if rank == 0:
            time.sleep(0.5)
            torch.save(optimizer.state_dict(), "checkpoint.pt")
        if sys.argv[1] == "join":
            hvd.join()

    hvd.init()
    rank = hvd.rank()
    main()
"""
)


@pytest.mark.parametrize("others", ["exit", "join"])
def test_rank_0_saves_the_whole_state_alone(run, tmp_path, plain_python, others):
    job = run(3, JOB, others)
    assert (job.returncode, job.stdout) == (0, "")
    names = {}
    exec("if True:" + MODEL, names)
    expected = names["train"](lambda adam: adam, lambda rows: rows).state_dict()
    assert_close(torch.load(tmp_path / "checkpoint.pt")["state"], expected["state"])


def test_after_shutdown_no_part_is_saved(run, tmp_path):
    job = run(3, JOB, "too late")
    assert job.returncode != 0
    assert "Save the optimizer before shutdown()" in job.stdout
    assert not (tmp_path / "checkpoint.pt").exists()


def test_an_elastic_job_is_refused_at_the_start(run):
    job = run(2, JOB, "exit", flags=["--min-np", "2"])
    assert job.returncode != 0
    assert "an elastic job cannot be sharded" in job.stdout
