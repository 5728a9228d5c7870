"""Training that survives lost ranks. It learns to tell ten clusters of points apart.

halayrun -np 3 --min-np 2 python examples/elastic.py

Kill one of the processes that it names while it runs. The others go on, and a new one joins them.
"""

import argparse
import os

import torch
from torch.utils.data import DataLoader, TensorDataset

import halay.torch as hvd

BATCH_SIZE = 50


@hvd.elastic.run
def train(state: hvd.elastic.TorchState, data: TensorDataset, epochs: int) -> None:
    """It is called again after each change of ranks, so all progress is in `state`."""
    print(f"process {os.getpid()} is rank {hvd.rank()} of {hvd.size()}", flush=True)
    device = hvd.device()
    loader = DataLoader(data, BATCH_SIZE, sampler=state.sampler)
    while state.epoch < epochs:
        state.sampler.set_epoch(state.epoch)
        for index, (points, wanted) in enumerate(loader):
            state.optimizer.zero_grad()
            scores, wanted = state.model(points.to(device)), wanted.to(device)
            torch.nn.CrossEntropyLoss()(scores, wanted).backward()
            state.optimizer.step()
            # All ranks get rank 0's state after a change, so it holds the counts of all.
            state.right += hvd.allreduce((scores.argmax(1) == wanted).sum(), op=hvd.Sum)
            state.seen += len(wanted) * hvd.size()
            state.sampler.record_batch(index, BATCH_SIZE)
            state.commit()
        if hvd.rank() == 0:
            print(f"epoch {state.epoch + 1}: accuracy {state.right / state.seen:.3f}", flush=True)
        state.scheduler.step()
        state.epoch += 1
        state.right.zero_()
        state.seen = 0
        state.commit()


def main() -> None:
    parser = argparse.ArgumentParser(description="Training that survives lost ranks.")
    parser.add_argument("--epochs", type=int, default=300)
    epochs = parser.parse_args().epochs

    hvd.init()
    torch.manual_seed(0)
    labels = torch.arange(6000) % 10
    data = TensorDataset(torch.randn(10, 32)[labels] + torch.randn(6000, 32), labels)

    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    model.to(hvd.device())
    sgd = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(sgd, named_parameters=model.named_parameters())
    state = hvd.elastic.TorchState(
        model,
        optimizer,
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs),
        sampler=hvd.elastic.ElasticSampler(data),
        epoch=0,
        right=torch.zeros((), dtype=torch.int64, device=hvd.device()),
        seen=0,
    )
    train(state, data, epochs)


if __name__ == "__main__":
    main()
