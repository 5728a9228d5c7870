"""How long a kill and a newcomer hold up a job with a large state, in copies of that state.

python benchmarks/hold_up.py [--repeats N] [--ranks N] [--layers N] [--width N] [--cpp PROGRAM]

Each trial is a new job on this host, which trains linear layers with Adam on the CPU. Its last rank
kills itself, and halayrun starts a newcomer. Each rank needs a core. The ranks are hold_up_rank.py,
or else PROGRAM, which is built from hold_up_rank.cpp.

The pause runs from the end of rank 0's last step until it trains again, so it includes a commit.
The total adds the time by which the first steps with the newcomer are slower than later ones.
"""

import argparse
import itertools
import statistics
import sys
import time
from pathlib import Path

import torch
from recovery import Commands, Step, await_steps, running

RANK_PROGRAM = str(Path(__file__).with_name("hold_up_rank.py"))
SLOW_STEPS = 2  # They allocate gradients and buckets, and malloc takes two to settle.
STEPS = SLOW_STEPS + 5


def seconds_of_copy(size: int) -> float:
    torch.set_num_threads(1)
    source, target = torch.ones(size // 4), torch.zeros(size // 4)
    times = []
    for _ in range(9):
        start = time.perf_counter()
        target.copy_(source)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def rounds_of(steps: list[Step]) -> list[list[float]]:
    """For each round, when rank 0 has begun to train, and when it has ended each step."""
    by_size = itertools.groupby((step for step in steps if step.rank == 0), lambda step: step.size)
    return [[step.time for step in of_round] for _, of_round in by_size]


def delay_of_first_steps(times: list[float]) -> float:
    steps = [end - start for start, end in itertools.pairwise(times[: STEPS + 1])]
    return sum(steps[:SLOW_STEPS]) - SLOW_STEPS * statistics.median(steps[SLOW_STEPS:])


def trial(ranks: int, program: list[str]) -> list[float]:
    """The pauses for the kill and for the newcomer, and the latter with the slow steps."""

    def job(folder: Path) -> Commands:
        launcher = ["halayrun", "-np", str(ranks), "--min-np", str(ranks - 1)]
        return [["env", "OMP_NUM_THREADS=1", *launcher, *program, str(folder)]]

    def once_settled(steps: list[Step]) -> list[Step]:
        rounds = rounds_of(steps)
        return steps if len(rounds) == 3 and len(rounds[2]) > STEPS else []

    with running(job) as (folder, processes):
        first, shrunk, grown = rounds_of(await_steps(folder, processes, once_settled))
    pause = grown[0] - shrunk[-1]
    return [shrunk[0] - first[-1], pause, pause + delay_of_first_steps(grown)]


def main() -> None:
    parser = argparse.ArgumentParser(description="How long a kill and a newcomer hold a job up.")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--cpp", metavar="PROGRAM")
    arguments = parser.parse_args()
    if arguments.ranks < 2:
        parser.error("--ranks must be at least 2, since one is killed")
    program = [arguments.cpp] if arguments.cpp else [sys.executable, RANK_PROGRAM]
    program += [str(arguments.layers), str(arguments.width)]
    size = 3 * 4 * arguments.layers * arguments.width * (arguments.width + 1)
    copy = seconds_of_copy(size)
    trials = [trial(arguments.ranks, program) for _ in range(arguments.repeats)]
    print(f"one copy of {size / 1e6:.0f} MB takes {copy:.4f} s")
    print(f"{'seconds':20}{'median':>8}{'least':>8}{'most':>8}{'copies':>8}")
    titles = "kill, pause", "newcomer, pause", "newcomer, total"
    for title, times in zip(titles, zip(*trials, strict=True), strict=True):
        median = statistics.median(times)
        print(f"{title:20}{median:8.3f}{min(times):8.3f}{max(times):8.3f}{median / copy:8.1f}")


if __name__ == "__main__":
    main()
