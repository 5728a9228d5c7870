"""Starts the ranks of sum_rank.py for one library, and passes requests to them."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import environments

RANK = str(Path(__file__).resolve().parent / "sum_rank.py")
TIMEOUT = 120


class NotMeasured(Exception):
    """Why the comparison cannot be made."""


@dataclass
class Contender:
    """A library with one choice of settings."""

    library: str
    kind: str  # For sum_rank.py.
    environment: str | None  # None for Halay, which runs on this Python.
    version: str  # How the version that it reports must begin.
    settings: dict[str, str] = field(default_factory=dict)
    binds: bool = True  # Each rank gets a core of its own.
    polls: bool = False  # It computes even between calls, so it is stopped during others' turns.

    def command(self, ranks: int) -> list[str]:
        """Runs Python on each rank. The settings apply only there, and may hold {prefix}."""
        if self.environment is None:
            return ["halayrun", "-np", str(ranks), sys.executable]
        binding = "core" if self.binds and ranks <= len(os.sched_getaffinity(0)) else "none"
        *mpirun, python = environments.python_on_ranks(self.environment, ranks, binding)
        prefix = environments.install(self.environment)
        settings = [
            f"{name}={value.format(prefix=prefix)}" for name, value in self.settings.items()
        ]
        return [*mpirun, "env", *settings, python]


class Job(contextlib.ExitStack):
    """The running ranks of a contender. They end when it is closed."""

    def __init__(self, contender: Contender, ranks: int) -> None:
        super().__init__()
        self.contender = contender
        self.paused: list[int] = []
        self.output = ""  # All that the ranks have printed, once the job is closed.
        try:
            self._start(ranks)
        except BaseException:
            self.close()
            raise

    def ask(self, *request: object) -> list[Any]:
        """Each rank's answer."""
        self._signal(signal.SIGCONT)
        try:
            for connection in self.connections:
                connection.sendall(json.dumps(request).encode() + b"\n")
            answers = [json.loads(reader.readline()) for reader in self.readers]
        except (OSError, ValueError) as error:
            raise self._failure(f"gave no answer to {request}") from error
        self._signal(signal.SIGSTOP)
        return answers

    def _start(self, ranks: int) -> None:
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="halay-peer-")))
        self.log = folder / "log"
        listener = self.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(folder / "socket"))
        listener.listen()
        command = [*self.contender.command(ranks), RANK, self.contender.kind, f"{folder}/socket"]
        variables = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        with self.log.open("w") as log:
            self.launcher = subprocess.Popen(
                command,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(self._wait_for_end)
        self.connections = [self.enter_context(self._accept(listener)) for _ in range(ranks)]
        self.readers = [self.enter_context(each.makefile()) for each in self.connections]
        self.callback(self._signal, signal.SIGCONT)
        answers = self.ask("describe")
        self.version: str = answers[0]["version"]
        if not self.version.startswith(self.contender.version) or answers[0]["size"] != ranks:
            raise self._failure(f"started as {answers[0]['size']} ranks of {self.version}")
        if self.contender.polls:
            self.paused = [answer["pid"] for answer in answers]
            self._signal(signal.SIGSTOP)

    def _accept(self, listener: socket.socket) -> socket.socket:
        listener.settimeout(0.1)
        deadline = time.monotonic() + TIMEOUT
        while self.launcher.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                connection, _ = listener.accept()
                connection.settimeout(TIMEOUT)
                return connection
        raise self._failure("did not start")

    def _signal(self, number: int) -> None:
        for pid in self.paused:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _wait_for_end(self) -> None:
        try:
            self.launcher.wait(10)
        except subprocess.TimeoutExpired:
            os.killpg(self.launcher.pid, signal.SIGTERM)
            self.launcher.wait()
        self.output = self.log.read_text(errors="replace")

    def _failure(self, what: str) -> NotMeasured:
        self.close()
        return NotMeasured(f"{self.contender.library} {what}. It printed:\n{self.output}")
