"""A rank of hold_up.py: hold_up_rank.py LAYERS WIDTH FOLDER. It trains until it is ended."""

import os
import signal
import sys
from pathlib import Path

import torch
from recovery_rank import note_step

import halay.torch as hvd

STEPS_BEFORE_KILL = 4


@hvd.elastic.run
def train(state: hvd.elastic.TorchState, width: int, folder: Path) -> None:
    note_step(folder, hvd.rank(), hvd.size())
    is_victim = state.steps == 0 and hvd.rank() == hvd.size() - 1
    while True:
        state.optimizer.zero_grad()
        state.model(torch.randn(1, width)).square().mean().backward()
        state.optimizer.step()
        state.steps += 1
        hvd.barrier()  # So that the others notice the kill at once.
        note_step(folder, hvd.rank(), hvd.size())
        if is_victim and state.steps == STEPS_BEFORE_KILL:
            os.kill(os.getpid(), signal.SIGKILL)
        state.commit()


def main(layers: int, width: int, folder: Path) -> None:
    hvd.init()
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    adam = torch.optim.Adam(model.parameters(), 1e-6)
    optimizer = hvd.DistributedOptimizer(adam, model.named_parameters())
    train(hvd.elastic.TorchState(model, optimizer, steps=0), width, folder)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
