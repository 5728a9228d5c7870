"""A Horovod script, but for its import. It learns to tell ten clusters of points apart.

halayrun -np 2 python examples/train.py
"""

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import halay.torch as hvd


def main() -> None:
    hvd.init()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", hvd.local_rank())
        torch.cuda.set_device(device)

    torch.manual_seed(0)
    labels = torch.arange(6000) % 10
    data = TensorDataset(torch.randn(10, 32)[labels] + torch.randn(6000, 32), labels)
    sampler: DistributedSampler[int] = DistributedSampler(data, hvd.size(), hvd.rank())
    loader = DataLoader(data, batch_size=50, sampler=sampler)

    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    model.to(device)
    sgd = torch.optim.SGD(model.parameters(), lr=0.01 * hvd.size(), momentum=0.9)
    optimizer = hvd.DistributedOptimizer(sgd, named_parameters=model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)

    for epoch in range(3):
        sampler.set_epoch(epoch)
        right = torch.zeros((), device=device)
        for points, wanted in loader:
            optimizer.zero_grad()
            scores, wanted = model(points.to(device)), wanted.to(device)
            torch.nn.CrossEntropyLoss()(scores, wanted).backward()
            optimizer.step()
            right += (scores.argmax(1) == wanted).sum()
        accuracy = hvd.allreduce(right / len(sampler), name="accuracy").item()
        if hvd.rank() == 0:
            print(f"epoch {epoch + 1}: accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
