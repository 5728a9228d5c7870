"""Trains in an elastic job until all events of plan.json have happened, and leaves result.pt.

In an event, the given `worker`, or else `rank`, does `do` at the place `at`, once the events
before it are over and the job has `size` ranks, if that is given.
"""

import copy
import gc
import json
import os
import random
import signal
import socket
import subprocess
import time
from pathlib import Path

import torch

import halay.torch as hvd
from halay.common.elastic import run_fn
from halay.torch import _C

SAMPLES, BATCH_SIZE = 29, 3
DATA = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
BETWEEN_ROUNDS = "restore", "callback", "sync", "exit"


def make_training():
    layers = torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)
    model = torch.nn.Sequential(*layers).double()
    adam = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(adam, 0.999)
    return model, adam, scheduler, torch.Generator().manual_seed(1)


def loss_of(model, samples, noise):
    wanted = DATA[samples].sum(1, keepdim=True) + torch.randn(1, generator=noise)
    return (model(DATA[samples]) - wanted).square().mean()


def own_number():
    return int(os.environ["HALAYRUN_WORKER"])


def log(kind, **facts):
    line = {"kind": kind, "worker": own_number(), **facts}
    with open("log", "a") as file:
        file.write(json.dumps(line) + "\n")


def act(action, *arguments):
    if action == "hosts":
        Path("hosts.new").write_text("\n".join(arguments))
        os.replace("hosts.new", "hosts")
    elif action == "signal":
        os.kill(os.getpid(), getattr(signal, arguments[0]))
    elif action == "cut":
        subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
    elif action == "give up":
        raise hvd.HorovodInternalError("the script gives the round up")
    elif action == "fall behind":
        while Path("log").read_text().count(State.plan.commit) < hvd.size() - 1:
            time.sleep(0.01)
        act("give up")
    elif action == "raise":
        raise ValueError("the script has a bug")
    else:
        assert action == "nothing"


class Plan:
    """Which events have happened is kept in files, since the state is rolled back."""

    def __init__(self):
        self.options = json.loads(Path("plan.json").read_text())
        self.events = self.options["events"]
        self.steps_in_round = self.size = 0
        self.commit = ""  # Names the one that is being saved.
        self.errors = []
        self.rank = None  # As of its last sync.

    def count_done(self):
        return len(os.listdir("done"))

    def is_settled(self):
        """The last event has had its effect, and some commits have followed."""
        done = self.count_done()
        if self.steps_in_round < 6:
            return False
        if done == 0 or self.events[done - 1]["do"] == ["nothing"]:
            return True
        return int(os.readlink(f"done/{done - 1}")) < _C.current_round()

    def reach(self, place):
        done = self.count_done()
        if done == len(self.events):
            return
        event = self.events[done]
        key, own = ("rank", self.rank) if event["worker"] is None else ("worker", own_number())
        if (event["at"], event[key]) != (place, own):
            return
        if place in BETWEEN_ROUNDS or (self.is_settled() and event["size"] in (None, self.size)):
            os.symlink(str(_C.current_round()), f"done/{done}")
            act(*event["do"])

    def is_over(self):
        left = self.events[self.count_done() :]
        return self.is_settled() and all(event["at"] == "return" for event in left)


class State(hvd.elastic.TorchState):
    plan = None

    def save(self):
        self.plan.commit = f"<{_C.current_round()} {self.epoch} {len(self.history)}>"
        self.plan.reach("save")
        super().save()
        log("saved", commit=self.plan.commit)

    def restore(self):
        self.plan.reach("restore")
        super().restore()

    def sync(self):
        self.plan.rank, self.plan.size, self.plan.steps_in_round = hvd.rank(), hvd.size(), 0
        hvd.broadcast_parameters(self.model.state_dict(), 0)  # So that a fault leaves it half done.
        self.plan.reach("sync")
        super().sync()


def count_ranks(one: torch.Tensor):
    return torch.ops.halay.allreduce(one)


def make_wrapped_ops():
    """Places in which torch stands between a failed op and the script."""

    def in_hook(one):
        def hook(gradient):
            return hvd.allreduce(gradient, op=hvd.Sum)

        (leaf := one.clone().requires_grad_()).register_hook(hook)
        leaf.backward(one)
        return leaf.grad

    def in_backward(one):
        result = hvd.allreduce(leaf := one.clone().requires_grad_(), op=hvd.Sum)
        State.plan.reach("backward")
        result.backward(one)
        return leaf.grad

    def by_rows(one):  # This and the next are right only if a change makes torch trace again.
        return one * 6 / len(torch.ops.halay.reducescatter(one.repeat(6)))

    def by_splits(one):
        return one * len(torch.ops.halay.alltoall(one.repeat(6))[1])

    scripted = torch.jit.script(count_ranks)
    return {
        "hook": in_hook,
        "forward": in_backward,
        "script": lambda one: scripted(one) * hvd.size(),
        "compiled": torch.compile(lambda one: hvd.allreduce(one) * hvd.size(), backend="aot_eager"),
        "rows": torch.compile(by_rows, backend="eager", fullgraph=True),
        "splits": torch.compile(by_splits, backend="eager", fullgraph=True),
    }


def step(state, index, samples, ops):
    plan = state.plan
    plan.reach("step")
    for place, op in ops.items():
        plan.reach(place)
        assert op(torch.ones(1)).item() == hvd.size(), place
    state.history.append((state.epoch, hvd.size(), hvd.allgather(samples).tolist()))
    state.own.random()
    # The gradients are cleared only after a step, so those of a failed one would be added to.
    state.scaler.scale(loss_of(state.model, samples, state.noise)).backward()
    if plan.options.get("commits_before_step"):  # It must be put off, or the batch counts twice.
        state.commit()
    plan.reach("gradients")
    state.scaler.unscale_(state.optimizer)
    plan.reach("unscaled")
    with state.optimizer.skip_synchronize():
        state.scaler.step(state.optimizer)
    state.scaler.update()
    state.optimizer.zero_grad()
    state.scheduler.step()
    state.sampler.record_batch(index, BATCH_SIZE)
    plan.reach("stepped")
    plan.steps_in_round += 1
    log("step")
    if len(state.history) % plan.options.get("steps_per_commit", 1) == 0:
        state.commit()
    else:
        state.check_host_updates()
    if plan.steps_in_round > 10:  # It waits for a change, and a newcomer needs the cores.
        time.sleep(0.03)


def train(state, pair, ops):
    plan = state.plan
    tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
    place = {"rank": hvd.rank(), "size": hvd.size(), "host": socket.gethostname()}
    log("round", round=_C.current_round(), step=len(state.history), tensors=tensors, **place)
    if hvd.size() > 1 and pair.included():
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum, process_set=pair).item() == 2
    readers = plan.options.get("readers", 0)
    loader = torch.utils.data.DataLoader(
        range(SAMPLES), BATCH_SIZE, sampler=state.sampler, num_workers=readers
    )
    while not state.is_done:
        state.sampler.set_epoch(state.epoch)
        for index, samples in enumerate(loader):
            try:
                step(state, index, samples, ops)
            except RuntimeError as error:
                plan.errors.append(error)  # As a logger may. Their frames must not keep tensors.
                raise
        state.is_done = hvd.broadcast_object(plan.is_over())
        state.epoch += 1
        state.commit()
    if plan.options.get("ends_in_mismatch"):
        hvd.allreduce(torch.ones(hvd.rank() + 1), name="uneven")
    assert len(set(hvd.allgather_object(state.own.random()))) == hvd.size()
    hvd.check_replicas(state.model)
    plan.reach("return")
    return hvd.rank(), hvd.size()


def reset_as_in_horovod():
    hvd.shutdown()
    hvd.init()


def main():
    torch.set_num_threads(1)
    State.plan = plan = Plan()
    hvd.init(process_sets=[pair := hvd.ProcessSet([0, 1])])
    torch.manual_seed(os.getpid())
    model, adam, scheduler, noise = make_training()
    state = State(
        model,
        hvd.DistributedOptimizer(adam, model.named_parameters()),
        scheduler=scheduler,
        scaler=torch.amp.GradScaler("cpu", init_scale=4, growth_interval=50),
        sampler=hvd.elastic.ElasticSampler(DATA),
        noise=noise,
        own=random.Random(os.getpid()),
        initial=copy.deepcopy(model.state_dict()),
        history=[],
        epoch=0,
        is_done=False,
    )
    state.register_reset_callbacks(
        [lambda: log("callback", size=hvd.size()), lambda: plan.reach("callback")]
    )
    ops = make_wrapped_ops() if plan.options.get("wraps_ops") else {}
    gc.freeze()
    gc.disable()  # What only the collector frees counts as kept.
    try:
        log("first call", result=hvd.elastic.run(lambda state: "done")(state))
        rank, size = run_fn(train, reset_as_in_horovod)(state, pair, ops)
    except SystemExit as leaving:
        log("exit", code=leaving.code)
        plan.reach("exit")
        raise
    if rank == 0:
        torch.save((state.initial, state.history, state.epoch, model.state_dict()), "result.pt")
    return rank, size


if __name__ == "__main__":
    main()
