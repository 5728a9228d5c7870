"""One rank writes a checkpoint that names the next epoch, and then waits for a second rank."""

import time
from pathlib import Path

import halay.torch as hvd

checkpoint = Path("checkpoint")


@hvd.elastic.run
def train(state, given):
    if state.epoch == epoch == 2 and hvd.size() == 1:
        checkpoint.write_text(str(epoch + 1))
        Path("more").write_text("localhost:2")
        Path("more").replace("hosts")
        while True:
            state.check_host_updates()
            time.sleep(0.01)
    state.seen.append(hvd.allgather_object((epoch, given, sampler.epoch)))
    state.epoch += 1


hvd.init()
sampler = hvd.elastic.ElasticSampler(range(4))
start = int(checkpoint.read_text()) if checkpoint.exists() else 0
state = hvd.elastic.TorchState(sampler=sampler, epoch=start, seen=[])
for epoch in range(state.epoch, 5):
    sampler.set_epoch(epoch)
    train(state, epoch)
assert state.seen == [[(each,) * 3] * (1 if each < 2 else 2) for each in range(5)], state.seen
print("all epochs are right")
