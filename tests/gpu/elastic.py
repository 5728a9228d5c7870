"""Elastic training on a GPU: halayrun -np 3 --min-np 2 python elastic.py EMPTY_FOLDER

Two ranks are killed while the others' NCCL kernels wait for them, and a newcomer joins in between.
Each step has the same joint batch at any size, so the weights must be those of one process.
Before that, an accumulation by a CUDA graph outlasts a failed round. --rehearse leaves that out.
"""

import os
import pathlib
import signal
import sys
import time

import torch
from one_card import use_nccl
from torch import nn
from torch.testing import assert_close

import halay.torch as hvd

use_nccl(3)
hvd.init()
DEVICE = hvd.device()
ON_GPU = DEVICE.type == "cuda"
FOLDER = pathlib.Path(sys.argv[1])
if not ON_GPU and "--rehearse" not in sys.argv:
    sys.exit("torch finds no GPU; --rehearse runs on CPUs")


def make_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)).to(DEVICE, torch.float64)
    return model, torch.optim.Adam(model.parameters(), 1e-3, eps=1e-3, fused=True)


def batch(step, rank, size):
    rows = torch.randn(12, 64, generator=torch.Generator().manual_seed(step))
    return rows.chunk(size)[rank].to(DEVICE, torch.float64)


def backward(model, rows):
    (model(rows) - rows.sin()).square().mean().backward()


def take_step(model, optimizer, rows):
    optimizer.zero_grad()
    backward(model, rows)
    optimizer.step()


@hvd.elastic.run
def accumulate(state, graph, rows, fatal_batches):
    while state.batch < 8:
        rows.copy_(batch(state.batch, hvd.rank(), hvd.size()))
        graph.replay()
        state.batch += 1
        if state.batch % 4 == 0:
            state.optimizer.step()
            state.optimizer.zero_grad(set_to_none=False)
        state.commit()
        if state.batch in fatal_batches:
            fatal_batches.remove(state.batch)
            hvd.barrier()
            raise hvd.HorovodInternalError("the script gives the round up")
    alone, plain = make_model(seed=0)  # In here, since a newcomer skips the call.
    for index in range(8):
        backward(alone, batch(index, 0, 1))
        if index % 4 == 3:
            plain.step()
            plain.zero_grad()
    assert_close(state.model.state_dict(), alone.state_dict())


def accumulate_by_replays():
    model, optimizer = make_model(seed=0)
    rows, side = batch(0, 0, 3).clone(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        backward(model, rows)
    torch.cuda.current_stream().wait_stream(side)
    optimizer.zero_grad(set_to_none=False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        backward(model, rows)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    accumulate(hvd.elastic.TorchState(model, optimizer, batch=0), graph, rows, [2, 6])


def die_in_a_step(rows, mark):
    """The others have queued the step's ops and their update, but this rank's part never comes."""
    if ON_GPU:
        torch.cuda._sleep(2_000_000_000)
        take_step(model, optimizer, rows)
        time.sleep(0.2)
    mark.touch()
    os.kill(os.getpid(), signal.SIGKILL)


@hvd.elastic.run
def train(state):
    """Kills the last rank, waits for its successor, and kills rank 0."""
    steps_in_round = 0
    while state.losses < 2 or steps_in_round < 4:
        mark = FOLDER / str(state.losses)
        rows = batch(state.step, hvd.rank(), hvd.size())
        if hvd.size() == 3 and steps_in_round == 4 and hvd.rank() == (2, 0)[state.losses]:
            die_in_a_step(rows, mark)
        take_step(model, optimizer, rows)
        state.step += 1
        state.commit()
        steps_in_round += 1
        if steps_in_round == 1 and hvd.broadcast_object(mark.exists()):
            state.losses += 1
            if hvd.rank() == 0:
                print(
                    f"  from a kill to the next commit: {time.time() - mark.stat().st_mtime:.2f} s"
                )
        time.sleep(0.05)


if ON_GPU:
    accumulate_by_replays()
model, optimizer = make_model(seed=hvd.rank())
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
state = hvd.elastic.TorchState(model, optimizer, step=0, losses=0)
train(state)

alone, plain = make_model(seed=0)
for step in range(state.step):
    take_step(alone, plain, batch(step, 0, 1))
assert_close(model.state_dict(), alone.state_dict())
if hvd.rank() == 0:
    print(f"{state.step} steps and {state.losses} lost ranks: the weights are those of one process")
