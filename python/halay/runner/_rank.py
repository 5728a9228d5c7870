"""The program of each rank of halay.run()."""

import contextlib
import faulthandler
import importlib
import linecache
import os
import pickle
import signal
import socket
import sys
import traceback
from typing import IO, NoReturn

from halay import _aliases, _imports, _launcher
from halay.common.exceptions import HorovodInternalError
from halay.runner import _messages
from halay.runner._messages import Failure, Origin, Setup
from halay.runner._pickling import CallReader

# The caller hears of a failure only once the rank has ended, which a thread may prevent.
_LONGEST_FAILING_EXIT = 30


def main() -> None:
    caller = _take_standard_input()
    with caller.makefile("rb") as stream:
        setup: Setup = pickle.loads(_read_part(stream))
        # Both come first: the next bytes reach no rank until every rank has taken the last.
        data = _read_part(stream)
    if setup.python != sys.implementation.cache_tag:
        summary = (
            f"runs {sys.implementation.cache_tag} as {sys.executable}, "
            f"which cannot run a function of the caller's {setup.python}"
        )
        _fail(caller, Failure(Origin.OWN, summary))

    process = os.getpid()
    reader = CallReader()
    try:
        _prepare(setup)
        func, args, kwargs = reader.load_call(data)
        del data
        result = func(*args, **kwargs)
    except BaseException as error:
        if os.getpid() != process:  # Only the rank answers, and no fork of it.
            raise
        if isinstance(error, SystemExit) and not error.code and "HALAYRUN_WORKER" in os.environ:
            raise  # This is how a rank leaves an elastic job.
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        failure = _describe(error)
        if failure.origin == Origin.ENDING:  # It must not end the caller.
            _fail(caller, failure, status=status)
        _fail(caller, failure, reader.dump_exception(error))
    if os.getpid() != process:
        return
    try:
        pickled = reader.dump_outcome(result)
    except Exception as error:
        summary = f"returned a result that cannot be pickled: {_last_line(error)}"
        _fail(caller, Failure(Origin.OWN, summary, _traceback(error)))
    _answer(caller, None, pickled)


def _take_standard_input() -> socket.socket:
    """Leaves an empty input to the function, and to the programs that it starts."""
    caller = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return caller


def _read_part(stream: IO[bytes]) -> bytes:
    def read(length: int) -> bytes:
        data = stream.read(length)
        if len(data) < length:
            sys.exit("halay: the job has ended before this rank got its function")
        return data

    return read(*_messages.LENGTH.unpack(read(_messages.LENGTH.size)))


def _prepare(setup: Setup) -> None:
    sys.path[:] = [*setup.path, *(folder for folder in sys.path if folder not in setup.path)]
    sys.argv[:] = setup.argv
    for name, lines in setup.sources.items():
        if lines:  # Without a time, an entry is never compared with a file.
            linecache.cache[name] = sum(map(len, lines)), None, lines, name
    _aliases.install()
    _launcher.set_variables()
    _imports.after_import("torch", _launcher.extend_rendezvous)
    if setup.has_backend:
        importlib.import_module("halay.distributed")


def _describe(error: BaseException) -> Failure:
    if isinstance(error, SystemExit):
        summary = f"called sys.exit({error.code!r}) instead of returning a result"
        return Failure(Origin.ENDING, summary, _traceback(error))
    origin = Origin.PEER if _is_from_an_op(_root_of(error)) else Origin.OWN
    if isinstance(error, KeyboardInterrupt):
        origin = Origin.ENDING
    return Failure(origin, f"raised {_last_line(error)}", _traceback(error))


def _root_of(error: BaseException) -> BaseException:
    seen = {id(error)}
    while (earlier := error.__cause__ or error.__context__) and id(earlier) not in seen:
        seen.add(id(earlier))
        error = earlier
    return error


def _is_from_an_op(error: BaseException) -> bool:
    """torch.distributed raises some of these as a plain RuntimeError."""
    if isinstance(error, ValueError):  # Also a UsageError.
        return False
    distributed = sys.modules.get("torch.distributed")
    if isinstance(
        error, HorovodInternalError | getattr(distributed, "DistError", HorovodInternalError)
    ):
        return True
    return type(error) is RuntimeError and (
        str(error).startswith("halay: ") or "gloo/transport" in str(error)
    )


def _last_line(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def _traceback(error: BaseException) -> str:
    frames = error.__traceback__ and error.__traceback__.tb_next  # Without main().
    return "".join(traceback.format_exception(type(error), error, frames))


def _answer(caller: socket.socket, failure: Failure | None, pickled: bytes) -> None:
    with caller:
        for piece in *_messages.part(pickle.dumps(failure)), *_messages.part(pickled):
            caller.sendall(piece)
        caller.shutdown(socket.SHUT_WR)  # A fork may hold the socket too.


def _fail(
    caller: socket.socket, failure: Failure, pickled: bytes = b"", status: int = 1
) -> NoReturn:
    _answer(caller, failure, pickled)
    with contextlib.suppress(RuntimeError):  # No thread can be started.
        faulthandler.dump_traceback_later(_LONGEST_FAILING_EXIT, exit=True, file=2)
    sys.exit(status)
