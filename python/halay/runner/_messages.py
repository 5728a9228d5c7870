"""What halay.run() and its ranks send each other, through the sockets of `halayrun --call`.

Every rank gets the same two parts: a Setup, and the pickled call. It answers with two parts as
well: a Failure or None, and its pickled exception or result. Each part starts with its length.
"""

import enum
import struct
from typing import NamedTuple

LENGTH = struct.Struct("!Q")


class Setup(NamedTuple):
    """What a rank needs to know before it can unpickle the call."""

    python: str  # Functions travel as bytecode, which only the same Python can run.
    path: list[str]
    argv: list[str]
    has_backend: bool  # The caller has imported halay.distributed.
    sources: dict[str, list[str]]  # Of the functions, such as a notebook's cells.


class Origin(enum.Enum):
    """What a failure says about who is to blame."""

    OWN = enum.auto()  # The function's own exception, or a crash.
    ENDING = (
        enum.auto()
    )  # An exit or a signal, which may be how the job's end has reached the rank.
    PEER = enum.auto()  # An op has failed, perhaps because another rank has.


class Failure(NamedTuple):
    origin: Origin
    summary: str  # It follows "rank 2".
    traceback: str = ""


def part(data: bytes) -> list[memoryview]:
    return [memoryview(LENGTH.pack(len(data))), memoryview(data)]
