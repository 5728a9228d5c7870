"""Makes a call for each epoch, and resumes from a checkpoint. Rank 1 dies in epoch 3.

One accumulation spans all calls. Another waits in a state whose first call the newcomer leaves out.
"""

import json
import os
import signal
from pathlib import Path

import torch

import halay.torch as hvd


class OwnState(hvd.elastic.State):
    """Only rank 0 has its model."""

    def __init__(self):
        super().__init__(hvd.broadcast_object, hvd.rank)
        self.average = torch.nn.Linear(1, 1) if hvd.rank() == 0 else None

    def save(self):
        pass

    restore = sync = save


@hvd.elastic.run
def train(state, epochs_in_state):
    if epoch == 3 and hvd.rank() == 1 and not Path("killed").exists():
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    (state.model.bias * (epoch + 1) * (hvd.rank() + 1)).backward()
    state.seen.append(hvd.allgather_object((epoch, epochs_in_state)))
    assert len(set(hvd.allgather_object(torch.rand(1, generator=state.noise).item()))) == 1
    return epoch * 10


hvd.init()
own = OwnState()
hvd.elastic.run(lambda _: None)(own)
model = torch.nn.Linear(1, 1)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()))
state = hvd.elastic.TorchState(model, optimizer, seen=[], noise=torch.Generator().manual_seed(0))
checkpoint, results = Path("checkpoint"), []
other = torch.nn.Linear(1, 1)
waiting = hvd.elastic.TorchState(
    other, hvd.DistributedOptimizer(torch.optim.SGD(other.parameters()))
)
accumulate = hvd.elastic.run(lambda state: (state.model.bias * (hvd.rank() + 1)).backward())
if checkpoint.exists():
    state.seen = json.loads(checkpoint.read_text())
else:
    accumulate(waiting)
for epoch in range(len(state.seen), 5):
    if hvd.rank() == 0 and epoch == 1:
        checkpoint.write_text(json.dumps(state.seen))
    results.append(train(state, len(state.seen)))
assert state.seen == [[(epoch, epoch)] * 2 for epoch in range(5)], state.seen
optimizer.synchronize()
assert model.bias.grad == (1 + 2 + 3 + 4 + 5) * 1.5, model.bias.grad
accumulate(waiting)
waiting.optimizer.synchronize()
assert other.bias.grad == 2 * 1.5, other.bias.grad
print("results:", results)
