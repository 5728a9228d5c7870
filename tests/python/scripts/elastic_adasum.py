"""Trains under Adasum on three ranks, each of which has moments of its own, through changes."""

import os
import signal
import time
from pathlib import Path

import torch

import halay.torch as hvd

STEPS, RATE = 6, 0.1


class CountingAdam(torch.optim.Adam):
    """It has state beside that of its parameters."""

    total = 0.0

    def step(self):
        self.total += self.param_groups[0]["params"][0].grad.sum().item()
        return super().step()

    def state_dict(self):
        return {**super().state_dict(), "total": self.total}

    def load_state_dict(self, checkpoint):
        self.total = checkpoint.pop("total")
        super().load_state_dict(checkpoint)


def moments_of(optimizer):
    found = [value.tolist() for state in optimizer.state.values() for value in state.values()]
    return found, getattr(optimizer, "total", None)


def give_up():
    raise hvd.HorovodInternalError("the script gives the round up")


class State(hvd.elastic.TorchState):
    """Each of `faults` is a place and a step. A file keeps it from happening twice in the job."""

    def __init__(self, kind, *faults):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 3).double()
        options = {"momentum": 0.9} if kind is torch.optim.SGD else {}
        self.faults = {fault: Path(f"{kind.__name__} {fault}") for fault in faults}
        self.own = {}  # This process's moments at each step. No rollback touches them.
        self.rank, self.is_after_sync = hvd.rank(), False
        super().__init__(model, kind(model.parameters(), RATE, **options), step=0)
        self.register_reset_callbacks([self.spoil_rate])

    def spoil_rate(self):
        self.optimizer.param_groups[0]["lr"] = RATE * (hvd.rank() + 1)

    def is_due(self, place, rank=1):
        file = self.faults.get((place, self.step))
        if self.rank != rank or file is None or file.exists():
            return False
        file.touch()
        return True

    def sync(self):
        self.rank, self.is_after_sync = hvd.rank(), True
        if self.is_due("sync"):
            give_up()
        super().sync()

    def save(self):
        """After a fault here, rank 1 alone lacks the save that all have voted for."""
        place = "save after sync" if self.is_after_sync else "commit"
        self.is_after_sync = False
        if self.is_due(place):
            while not all(Path(f"{place} {self.step} {rank}").exists() for rank in (0, 2)):
                time.sleep(0.01)
            if place == "commit":
                del self.own[self.step]
            give_up()
        super().save()
        if (place, self.step) in self.faults:
            Path(f"{place} {self.step} {self.rank}").touch()


def take_step(state, optimizer):
    generator = torch.Generator().manual_seed(10 * state.step + hvd.rank())
    optimizer.zero_grad()
    state.model(torch.randn(5, 4, generator=generator).double()).square().mean().backward()
    optimizer.step()
    # The step has shown that all ranks have made the commit before it.
    if state.is_due("step"):
        give_up()
    if state.is_due("kill", rank=0):
        os.kill(os.getpid(), signal.SIGKILL)
    state.step += 1
    state.own[state.step] = moments_of(optimizer)
    state.commit()


def has_moments_of_root(optimizer):
    return moments_of(optimizer) == hvd.broadcast_object(moments_of(optimizer))


@hvd.elastic.run
def train(state, name, op=hvd.Adasum):
    optimizer = hvd.DistributedOptimizer(state.optimizer, op=op)  # A failure destroys it.
    assert optimizer.param_groups[0]["lr"] == RATE, name
    keeps_own = op == hvd.Adasum and state.step in state.own
    assert has_moments_of_root(optimizer) == (hvd.rank() == 0 or not keeps_own), name
    assert not keeps_own or moments_of(optimizer) == state.own[state.step], name
    while state.step < STEPS:
        while hvd.size() < 3 and state.step == STEPS - 1:
            state.check_host_updates()
            time.sleep(0.01)
        take_step(state, optimizer)
    assert all(file.exists() for file in state.faults.values()), name
    if name == "synced":
        state.sync()
        assert has_moments_of_root(optimizer)
    return state.model.weight.tolist()


torch.set_num_threads(1)
hvd.init()
try:
    sgd = torch.optim.SGD([torch.zeros(2, requires_grad=True)], 1)
    hvd.DistributedOptimizer(sgd, compression=hvd.Compression.power_sgd(1))
except ValueError as error:
    print(error)
for kind in torch.optim.SGD, CountingAdam:
    faults = ("step", 2), ("sync", 2), ("step", 4)
    assert train(State(kind, *faults), f"{kind} given up") == train(State(kind), f"{kind} calm")
train(State(CountingAdam, ("step", 1), ("save after sync", 1), ("commit", 3)), "behind")
train(State(CountingAdam, ("step", 3)), "synced")

# The sync at the start of a call gives all ranks the moments of rank 0, also if it fails once.
state = State(torch.optim.SGD)
train(state, "first call")
state.own.clear()
state.faults["sync", STEPS] = Path("second call")
train(state, "second call")

# Without Adasum, the ranks must stay equal, whatever rank 0 has done in a reset callback.
state = State(torch.optim.SGD, ("step", 3))
state.register_reset_callbacks([lambda: hvd.rank() == 0 and state.optimizer.state.clear()])
train(state, "averaged", hvd.Average)

train(State(CountingAdam, ("kill", 2)), "killed")
print("all moments are right")
