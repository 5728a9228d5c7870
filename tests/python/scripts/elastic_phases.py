"""Trains a teacher and a critic, then a student that reads them, then the critic again.

The student's calls replace each of the first three workers. The first newcomer leaves the critic's
calls out, as after a checkpoint, and is rank 0 in the end. One accumulation is open throughout.
"""

import gc
import os
import signal
import weakref
from pathlib import Path

import torch

import halay.torch as hvd
from halay.torch import _C


def make_learner():
    model = torch.nn.Linear(2, 1)
    torch.nn.init.zeros_(model.bias)
    sgd = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)
    return model, hvd.DistributedOptimizer(sgd)


def backward(model):
    (model.bias * (hvd.rank() + 1) / 2).backward()  # The mean of three ranks is 1.


@hvd.elastic.run
def learn(state):
    backward(state.model)
    state.optimizer.step()
    state.optimizer.zero_grad()
    state.draws.append(torch.rand(1, generator=state.noise).item())
    state.lessons += 1
    state.total = state.total + 1
    state.sampler.record_batch(0, 1)


@hvd.elastic.run
def study(state):
    assert teacher.bias == -1 and len(draws) == 1, (teacher.bias, draws)
    assert total == 1 and swapped.bias == -1, (total, swapped.bias)
    assert (len(sampler), sampler.processed_num) == (3, 3), sampler.state_dict()
    assert len(set(hvd.allgather_object(str(noise.get_state().tolist())))) == 1
    assert resumes or (critic.lessons, critic.model.bias) == (2, -2.5), critic.model.bias
    if is_original and hvd.rank() == 0 and state.epoch > 0 and not Path(f"{state.epoch}").exists():
        Path(f"{state.epoch}").touch()
        Path("checkpoint").write_text(str(state.epoch))
        os.kill(os.getpid(), signal.SIGKILL)
    hvd.barrier()
    state.epoch += 1


def make_state(learner=None, **values):
    fresh = {"draws": [], "noise": torch.Generator().manual_seed(1), "lessons": 0}
    fresh |= {"total": torch.zeros(()), "sampler": hvd.elastic.ElasticSampler(range(9))}
    return hvd.elastic.TorchState(*learner or make_learner(), **fresh | values)


hvd.init()
is_original = _C.current_round() == 1
start = int(Path("checkpoint").read_text()) if Path("checkpoint").exists() else 0
resumes = start == 1

teacher, optimizer = make_learner()
draws, noise = [], torch.Generator().manual_seed(0)
sampler, unused = hvd.elastic.ElasticSampler(range(9)), torch.zeros(())
learn(make_state((teacher, optimizer), draws=draws, noise=noise, sampler=sampler, total=unused))

# The script keeps a model that makes way for another, and a tensor that the call has made.
reused = make_state()
learn(reused)
swapped = reused.model
reused.model, reused.optimizer = make_learner()
learn(reused)
counted = make_state()
learn(counted)
total = counted.total
del counted

swept = []
for _ in range(2):
    candidate = make_state()
    swept.append(weakref.ref(candidate.model))
    learn(candidate)
del candidate
gc.collect()
assert [each() for each in swept] == [None, None]

critic = make_state()
while critic.lessons < 2 and not resumes:
    learn(critic)

accumulating = make_state()
hvd.elastic.run(lambda state: backward(state.model))(accumulating)

student = hvd.elastic.TorchState(epoch=start)
for _ in range(4 - student.epoch):
    study(student)
assert student.epoch == 4

learn(accumulating)
assert accumulating.model.bias == -2, accumulating.model.bias
learn(critic)
assert (critic.lessons, len(critic.draws), critic.model.bias) == (3, 3, -4.25), critic.model.bias
assert len(set(hvd.allgather_object(tuple(critic.draws)))) == 1
print(f"right as rank {hvd.rank()} from epoch {start}")
