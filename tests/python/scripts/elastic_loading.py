"""An elastic job whose ranks 1 and 2 have loaders of every kind. It trains until the file `end`.

Those ranks print their processes, and wait in mid-step for the file `signalled`.
"""

import os
import time
from pathlib import Path

if os.environ.get("NEVER_FINISHES_STARTING"):
    time.sleep(1000)

import torch
from torch.utils.data import DataLoader

import halay.torch as hvd


def make_loader(method, persists):
    return DataLoader(
        range(8), 1, num_workers=1, multiprocessing_context=method, persistent_workers=persists
    )


def read(batches):
    assert [int(batch) for batch in batches] == list(range(8))


def terminate(batches):
    """As torch does with a worker that does not end in time."""
    torch._C._remove_worker_pids(id(batches))
    batches._worker_pids_set = False
    for worker in batches._workers:
        worker.terminate()
        worker.join()


def load_across_the_signal(lasting):
    for loader in lasting:
        read(loader)
    passing = [iter(make_loader(method, persists=False)) for method in ("fork", "forkserver")]
    os.environ["NEVER_FINISHES_STARTING"] = "1"
    starting = iter(make_loader("spawn", persists=False))
    del os.environ["NEVER_FINISHES_STARTING"]
    print(f"rank {hvd.rank()} is process {os.getpid()}.", flush=True)
    while not Path("signalled").exists():
        time.sleep(0.01)
    for batches in *lasting, *passing:
        read(batches)
    assert starting._workers[0].is_alive()
    terminate(starting)
    for method in "fork", "forkserver":
        next(batches := iter(make_loader(method, persists=False)))
        terminate(batches)


@hvd.elastic.run
def train(state, lasting):
    if hvd.size() == 3 and lasting:
        load_across_the_signal(lasting)
    while not hvd.broadcast_object(Path("end").exists()):
        state.commit()
        time.sleep(0.01)


if __name__ == "__main__":
    hvd.init()
    methods = [(), ("fork", "forkserver"), ("fork", "forkserver", "spawn")][hvd.rank()]
    loaders = [make_loader(method, persists=True) for method in methods]
    train(hvd.elastic.TorchState(step=0), loaders)
