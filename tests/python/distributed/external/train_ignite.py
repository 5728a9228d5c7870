"""Ignite starts three ranks through horovod.run if it gets the argument "horovod"."""

import sys

import ignite.distributed as idist
import torch
from ignite.engine import create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import MeanSquaredError


def train(_local_rank):
    torch.manual_seed(0)
    x = torch.randn(48, 4)
    samples = torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))
    loader = idist.auto_dataloader(samples, batch_size=12, shuffle=False)
    torch.manual_seed(idist.get_rank())
    model = idist.auto_model(torch.nn.Linear(4, 1))
    optimizer = idist.auto_optim(torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5))
    create_supervised_trainer(model, optimizer, torch.nn.MSELoss()).run(loader, max_epochs=3)
    evaluator = create_supervised_evaluator(model, {"error": MeanSquaredError()})
    error = evaluator.run(loader).metrics["error"]
    torch.save({"error": torch.tensor(error), **model.state_dict()}, f"{idist.get_rank()}.pt")


options = {"backend": "horovod", "nproc_per_node": 3} if sys.argv[1:] == ["horovod"] else {}
with idist.Parallel(**options) as parallel:
    parallel.run(train)
