"""What a commit of hvd.elastic.TorchState costs, in copies of the state.

halayrun -np 1 --min-np 1 python benchmarks/commit_cost.py

A copy is torch's own of the same tensors, into tensors that exist. For comparison, it also times
one flat tensor with as many bytes. All three find the caches as a training step leaves them.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch

import halay.torch as hvd

TARGET = 1.2
# The number of linear layers, and their width.
MODELS = (300, 16), (300, 64), (100, 256), (8, 2048)


def seconds_of(action: Callable[[], object], device: torch.device) -> float:
    wait: Callable[[], None] = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    hvd.barrier()
    start = time.perf_counter()
    action()
    wait()
    return time.perf_counter() - start


@hvd.elastic.run
def measure(state: hvd.elastic.TorchState, repeats: int) -> tuple[int, int, list[float]]:
    """The state's tensors and bytes, and the seconds of a commit, a copy and a flat copy."""
    device = hvd.device()

    def step() -> None:
        state.optimizer.zero_grad()
        state.model(torch.ones(state.model[0].in_features, device=device)).sum().backward()
        state.optimizer.step()

    step()
    state.commit()
    moments = [tensor for each in state.optimizer.state.values() for tensor in each.values()]
    tensors = [*state.model.state_dict().values(), *moments]
    # Adam counts its steps on the CPU, and a list of several devices would be copied one by one.
    lists = [[t for t in tensors if t.is_cpu == on_cpu] for on_cpu in (False, True)]
    pairs = [([tensor.clone() for tensor in each], each) for each in lists if each]
    size = sum(tensor.nbytes for tensor in tensors)
    source, target = (torch.ones(size // 4, device=device) for _ in range(2))

    def copy() -> None:
        for targets, sources in pairs:
            torch._foreach_copy_(targets, sources)

    actions: list[Callable[[], object]] = [state.commit, copy, lambda: target.copy_(source)]
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(repeats):
        for action, seen in zip(actions, times, strict=True):
            step()
            seen.append(seconds_of(action, device))
    return len(tensors), size, [statistics.median(seen) for seen in times]


def main() -> int:
    parser = argparse.ArgumentParser(description="What a commit costs, in copies of the state.")
    parser.add_argument("--repeats", type=int, default=15)
    repeats = parser.parse_args().repeats
    hvd.init()
    rows = [f"{'tensors':>8}{'MB':>8}{'commit, ms':>12}{'copies':>8}{'flat copies':>13}"]
    worst = 0.0
    for layers, width in MODELS:
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
        optimizer = torch.optim.Adam(model.to(hvd.device()).parameters())
        state = hvd.elastic.TorchState(model, optimizer, epoch=0, batch=0)
        count, size, (commit, copy, flat) = measure(state, repeats)
        worst = max(worst, commit / copy)
        ratios = f"{commit / copy:8.2f}{commit / flat:13.2f}"
        rows.append(f"{count:8}{size / 1e6:8.1f}{commit * 1e3:12.2f}{ratios}")
    if hvd.rank() == 0:
        print(*rows, f"target of {TARGET} copies {'MISSED' if worst > TARGET else 'met'}", sep="\n")
    return int(hvd.rank() == 0 and worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
