"""A regression with Pyro's SVI. With the argument "horovod", the ranks share the samples."""

import sys

import pyro
import pyro.distributions as distributions
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.optim import Adam, ClippedAdam, HorovodOptimizer

SAMPLES = 60
is_distributed = sys.argv[1:] == ["horovod"]
rank, size = 0, 1
if is_distributed:
    import horovod.torch as hvd

    hvd.init()
    rank, size = hvd.rank(), hvd.size()


def model(x, y):
    weights = pyro.sample("weights", distributions.Normal(torch.zeros(3), 3).to_event(1))
    noise = pyro.sample("noise", distributions.LogNormal(0.0, 1.0))
    with pyro.plate("samples", SAMPLES, subsample=x):
        pyro.sample("y", distributions.Normal(x @ weights, noise), obs=y)


results = {}
for make in Adam, ClippedAdam:
    pyro.clear_param_store()
    pyro.set_rng_seed(0)  # All ranks draw the same latent values, as one process would.
    x = torch.randn(SAMPLES, 3)
    y = x @ torch.tensor([1.0, -2.0, 0.5]) + 0.1 * torch.randn(SAMPLES)
    optimizer = make({"lr": 0.05})
    if is_distributed:
        optimizer = HorovodOptimizer(optimizer)
    svi = SVI(model, AutoNormal(model), optimizer, Trace_ELBO())
    for step in range(100):
        svi.step(x[rank::size], y[rank::size])
        if step == 50:
            optimizer.set_state(optimizer.get_state())
    for name, value in pyro.get_param_store().items():
        results[f"{make.__name__} {name}"] = value.detach()
torch.save(results, f"{rank}.pt")
