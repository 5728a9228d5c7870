"""The step that halay-report expects of each option of the optimizer, against the measured one.

halayrun -np 2 python benchmarks/advice.py [MODEL[,adamw][,clip] ...]
benchmarks/link -r 100 1,1 -- python $PWD/benchmarks/advice.py

Each case records a timeline of the plain optimizer. It then times that optimizer and one with each
option in turns, without a timeline. Both figures are ratios to the plain step. A star marks the
options that the report has recommended.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import halay.torch as hvd

OPTIONS: dict[str, dict[str, Any]] = {
    "sharded": {"sharded": True},
    "power_sgd": {"compression": hvd.Compression.power_sgd(4, warm_up_steps=0)},
    "fp16": {"compression": hvd.Compression.fp16},
}
FINDINGS = {"sharded": "repeated_update", "power_sgd": "compressible_gradients"}
Step = Callable[[], None]


def stack(layers: list[nn.Linear] | list[nn.Conv2d]) -> nn.Module:
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)  # Else the gradients vanish into denormal numbers.
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])


def transformer() -> nn.Module:
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(256, 4, 1024, 0, batch_first=True) for _ in range(4))
    )


# A model, and the shape of a rank's batch.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "wide": (lambda: stack([nn.Linear(1024, 1024) for _ in range(8)]), (64, 1024)),
    "deep": (lambda: stack([nn.Linear(64, 64) for _ in range(100)]), (32, 64)),
    "transformer": (transformer, (4, 32, 256)),
    "conv": (lambda: stack([nn.Conv2d(128, 128, 3, padding=1) for _ in range(8)]), (8, 128, 8, 8)),
}


def make_step(case: str, **options: Any) -> Step:
    name, *words = case.split(",")
    make_model, shape = MODELS[name]
    torch.manual_seed(0)
    model = make_model()
    inner = (torch.optim.AdamW if "adamw" in words else torch.optim.SGD)(model.parameters(), 1e-5)
    optimizer = hvd.DistributedOptimizer(inner, model.named_parameters(), **options)
    torch.manual_seed(1 + hvd.rank())
    inputs, targets = torch.randn(shape), torch.randn(shape)

    def step() -> None:
        optimizer.zero_grad()
        loss: Tensor = (model(inputs) - targets).square().mean()
        loss.backward()
        if "clip" not in words:
            optimizer.step()
            return
        optimizer.synchronize()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        with optimizer.skip_synchronize():
            optimizer.step()

    return step


def seconds_of(step: Step, count: int) -> float:
    """Of one step. All ranks get the same figure."""
    hvd.barrier()
    begin = time.perf_counter()
    for _ in range(count):
        step()
    return float(hvd.allreduce(torch.tensor((time.perf_counter() - begin) / count)))


def report_on(step: Step, count: int) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        hvd.start_timeline(f"{folder}/t.json")
        seconds_of(step, count)
        hvd.stop_timeline()
        command = ["halay-report", "--json", f"{folder}/t.json"]
        return hvd.broadcast_object(hvd.rank() or json.loads(subprocess.check_output(command)))


def check(case: str, seconds: float) -> str:
    plain = make_step(case)
    plain()
    fitting = int(seconds / seconds_of(plain, 1))
    report = report_on(plain, max(fitting, 4))
    expected = {name: ms for name, ms in report["expected_step_ms"].items() if ms is not None}
    steps = {"plain": plain} | {name: make_step(case, **OPTIONS[name]) for name in expected}
    for name in expected:
        seconds_of(steps[name], 2)
    turns = [
        {name: seconds_of(step, 3 if fitting >= 9 else 1) for name, step in steps.items()}
        for _ in range(max(fitting // 3, 3))
    ]
    found = {finding["id"] for finding in report["findings"]}
    line = f"{case:24}{1e3 * statistics.median(turn['plain'] for turn in turns):8.1f}"
    for name in (name for name in OPTIONS if name in expected):
        measured = statistics.median(turn[name] / turn["plain"] for turn in turns)
        star = "*" if FINDINGS.get(name) in found else " "
        line += f"{expected[name] / report['step']['time_ms']:11.3f}{star}{measured:7.3f}"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description="Checks the gains that halay-report expects.")
    cases = [name + kind for name in MODELS for kind in ("", ",adamw", ",adamw,clip")]
    parser.add_argument("cases", nargs="*", default=cases, help=f"of: {' '.join(cases)}")
    parser.add_argument("--seconds", type=float, default=2, help="for each option of each case")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"unknown case {min(unknown)}")
    hvd.init()
    if hvd.size() < 2:
        parser.error("it needs two ranks or more")
    if hvd.rank() == 0:
        print(f"{'expected and measured':24}{'ms':>8}", *(f"{name:>18}" for name in OPTIONS))
    for case in arguments.cases:
        line = check(case, arguments.seconds)
        if hvd.rank() == 0:
            print(line, flush=True)


if __name__ == "__main__":
    main()
