"""The time from a rank's SIGKILL until all ranks that go on have finished their next step.

python benchmarks/recovery.py [--repeats N] [--torchft VENV]

Each trial is a new job of three ranks on this host, which train a small model on the CPU. For
torchft, make a virtual environment with it:

python -m venv --system-site-packages VENV
VENV/bin/pip install torchft==0.2.0 'opentelemetry-sdk<1.40'

torchrun and torchft listen on all of the host's addresses while they run.
"""

import argparse
import contextlib
import functools
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

RANKS = 3
WARM_STEPS = 30
LIMIT = 120  # Seconds, for the start and for the recovery.
RANK_PROGRAM = str(Path(__file__).with_name("recovery_rank.py"))

Commands = list[list[str]]
Processes = list[subprocess.Popen[bytes]]


class Step(NamedTuple):
    time: float
    process: int
    rank: int
    size: int


def halay_job(folder: Path) -> Commands:
    launcher = ["halayrun", "-np", str(RANKS), "--min-np", str(RANKS - 1)]
    return [[*launcher, sys.executable, RANK_PROGRAM, "halay", str(folder)]]


def torchrun_job(folder: Path) -> Commands:
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    options = ["--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [[*launcher, *options, RANK_PROGRAM, "torchrun", str(folder)]]


def torchft_job(venv: Path, options: list[str], folder: Path) -> Commands:
    address = f"127.0.0.1:{free_port()}"
    lighthouse = [f"{venv}/bin/torchft_lighthouse", f"--bind={address}", "--min_replicas=2"]
    variables = ["env", f"TORCHFT_LIGHTHOUSE=http://{address}", "TORCHFT_USE_OTEL=false"]
    program = [f"{venv}/bin/python", RANK_PROGRAM, "torchft", str(folder)]
    replicas = [[*variables, f"REPLICA={replica}", *program] for replica in range(RANKS)]
    return [[*lighthouse, *options], *replicas]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def await_steps(
    folder: Path, processes: Processes, wanted: Callable[[list[Step]], list[Step]]
) -> list[Step]:
    deadline = time.monotonic() + LIMIT
    while time.monotonic() < deadline and any(each.poll() is None for each in processes):
        time.sleep(0.25)  # Seldom, since the ranks need the cores. They note the times themselves.
        lines = map(str.split, (folder / "steps").read_text().split("\n")[:-1])
        if steps := wanted([Step(float(at), *map(int, rest)) for at, *rest in lines]):
            return steps
    raise RuntimeError(f"the job has ended or hung:\n{(folder / 'output').read_text()[-4000:]}")


def time_recovery(folder: Path, processes: Processes, victim: int) -> float:
    def once_warm(steps: list[Step]) -> list[Step]:
        of_all = [step for step in steps if step.size == RANKS]
        return of_all if len(of_all) >= WARM_STEPS * RANKS else []

    ranks = {step.rank: step.process for step in await_steps(folder, processes, once_warm)}
    killed_at = time.monotonic()
    os.kill(ranks[victim], signal.SIGKILL)

    def first_of_each(steps: list[Step]) -> list[Step]:
        """A step that the victim had done its part of does not count."""
        first: dict[int, Step] = {}
        for step in steps:
            is_of_new_ranks = step.size < RANKS or step.process not in ranks.values()
            if step.time > killed_at and is_of_new_ranks:
                first.setdefault(step.process, step)
        found = list(first.values())
        return found[: found[0].size] if found and len(found) >= found[0].size else []

    return max(step.time for step in await_steps(folder, processes, first_of_each)) - killed_at


def end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    process.wait()


@contextlib.contextmanager
def running(job: Callable[[Path], Commands]) -> Iterator[tuple[Path, Processes]]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "steps").touch()
        output = stack.enter_context(open(folder / "output", "ab"))
        variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        processes = []
        for command in job(folder):
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=variables
            )
            stack.callback(end, process)
            processes.append(process)
        yield folder, processes


def trial(job: Callable[[Path], Commands], victim: int) -> float:
    with running(job) as (folder, processes):
        return time_recovery(folder, processes, victim)


def main() -> None:
    parser = argparse.ArgumentParser(description="The time from a kill to the next step.")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--torchft", type=Path, metavar="VENV", help="an environment with torchft")
    parser.add_argument("--only", default="", help="only the rows that start with this text")
    arguments = parser.parse_args()
    rows: list[tuple[str, Callable[[Path], Commands], int]] = [
        ("Halay, rank 0 killed", halay_job, 0),
        ("Halay, rank 2 killed", halay_job, 2),
        ("torchrun, from a checkpoint", torchrun_job, 2),
    ]
    if arguments.torchft:
        torchft = functools.partial(torchft_job, arguments.torchft)
        quick = ["--heartbeat_timeout_ms=300", "--join_timeout_ms=100", "--quorum_tick_ms=10"]
        rows.append(("torchft, its defaults", functools.partial(torchft, []), 2))
        rows.append(("torchft, 0.3 s for a heartbeat", functools.partial(torchft, quick), 2))
    print(f"{'seconds':32}{'median':>8}{'least':>8}{'most':>8}")
    for title, job, victim in rows:
        if title.startswith(arguments.only):
            times = [trial(job, victim) for _ in range(arguments.repeats)]
            cells = statistics.median(times), min(times), max(times)
            print(f"{title:32}" + "".join(f"{cell:8.3f}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
