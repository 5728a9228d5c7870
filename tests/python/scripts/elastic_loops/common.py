"""What the loops share: a model with two optimizers, and a run that counts its commits."""

import torch

import halay.torch as hvd

BATCHES = 12


class State(hvd.elastic.TorchState):
    saves = 0

    def save(self):
        self.saves += 1
        super().save()


class OwnState(hvd.elastic.State):
    """It has the model as an attribute, or else only knows of it. Rank 0 has another one."""

    def __init__(self, inner, shows_model):
        super().__init__(hvd.broadcast_object, hvd.rank)
        self.inner, self.shown = inner, inner.model if shows_model else None
        self.save, self.restore, self.sync = inner.save, inner.restore, inner.sync
        self.average = torch.nn.Linear(3, 1) if hvd.rank() == 0 else None


def make_state(is_plain=False, op=hvd.Average):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1)).double()
    optimizers = [torch.optim.SGD(layer.parameters(), 0.05, momentum=0.5) for layer in model]
    if not is_plain:
        optimizers = [
            hvd.DistributedOptimizer(optimizer, layer.named_parameters(), op=op)
            for optimizer, layer in zip(optimizers, model, strict=True)
        ]
    return State(model, first=optimizers[0], second=optimizers[1], batch=0)


def backward(state):
    x = torch.arange(3.0, dtype=torch.float64).add(state.batch * 7 + hvd.rank()).sin()
    state.model(x).sub(1).square().sum().backward()


def step_and_clear(*optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def fail_once_at(batch, fatal_batches):
    if batch in fatal_batches:
        fatal_batches.remove(batch)  # First, since another rank's failure may end the barrier.
        hvd.barrier()
        raise hvd.HorovodInternalError("the script gives the round up")


@hvd.elastic.run
def count_commits(state, step, batches=BATCHES, fatal_batches=()):
    before = state.saves
    while state.batch < batches:
        step(state)
        state.batch += 1
        state.commit()
        fail_once_at(state.batch, fatal_batches)
    return state.saves - before
