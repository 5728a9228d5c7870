"""Tells the first failure of a job from the failures that it has caused."""

import os
import signal
from typing import NamedTuple

from halay.runner._messages import Failure, Origin

_CRASHES = signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL


class JobError(RuntimeError):
    """A job of halay.run() has failed without an exception that could be raised in the caller."""

    __module__ = "halay"


class RankTraceback(Exception):
    """The __cause__ of a rank's failure, which makes Python print the rank's traceback."""

    __module__ = "halay"


class RankFailure(NamedTuple):
    rank: int
    failure: Failure
    is_late: bool  # The job had failed already, or the rank had been told to end.

    def __str__(self) -> str:
        return f"rank {self.rank} {self.failure.summary}"


def describe_signal(number: int) -> str:
    return f"signal {number} ({signal.strsignal(number)})"


def failure_of_ending(status: int, has_result: bool) -> Failure:
    """For a rank that has not reported a failure itself. `status` is as waitpid gives it."""
    code = os.waitstatus_to_exitcode(status)
    how = f"exited with code {code}" if code >= 0 else f"was ended by {describe_signal(-code)}"
    when = "after the function had returned" if has_result else "before it returned a result"
    return Failure(Origin.OWN if -code in _CRASHES else Origin.ENDING, f"{how} {when}")


def find_cause(failures: list[RankFailure]) -> RankFailure | None:
    """`failures` are in the order of their arrival. None if the job had failed before any rank."""
    early = [each for each in failures if not each.is_late]
    if not early:
        return None
    # A rank that shuts down in a `finally` makes the others' ops fail before it can report. And
    # one that dumps its core is gone long before its end is known.
    suspects = [each for each in early if each.failure.origin != Origin.PEER]
    suspects += [each for each in failures if each.failure.origin == Origin.OWN]
    return (suspects or early)[0]


def traceback_of(cause: RankFailure, failures: list[RankFailure]) -> RankTraceback | None:
    """It also names the other ranks' own errors, which would be lost otherwise."""
    others: dict[str, list[str]] = {}
    for each in sorted(failures, key=lambda each: each.rank):
        if each is not cause and each.failure.origin == Origin.OWN:
            others.setdefault(each.failure.summary, []).append(str(each.rank))
    if not cause.failure.traceback and not others:
        return None
    lines = [f"rank {cause.rank} failed first.", cause.failure.traceback.rstrip()]
    for summary, ranks in others.items():
        lines.append(f"{'Ranks' if len(ranks) > 1 else 'Rank'} {', '.join(ranks)} also {summary}")
    return RankTraceback("\n".join(filter(None, lines)))
