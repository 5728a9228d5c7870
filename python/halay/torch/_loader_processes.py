"""Keeps a DataLoader's processes alive when a shutdown sends SIGTERM to all of a host's.

The rank of an elastic job needs them until its next commit. So a worker heeds that signal only if
its rank has sent it, or has ended. It is born with the signal blocked, which covers its start.
"""

import contextlib
import functools
import os
import re
import signal
import threading
from collections.abc import Callable
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from torch.utils.data._utils import signal_handling, worker

from halay.torch import _C


class _Thread(threading.local):
    is_starting_worker = False


_thread = _Thread()

# It keeps SIGTERM blocked for life, and so would the script's own processes if they came from it.
# It ends with the last of the rank and its workers.
_server: Any = forkserver.ForkServer()


def _work(rank: int, *arguments: Any, **keywords: Any) -> None:
    """The worker's life. Torch's handlers come first, and must not be set again."""
    handling: Any = signal_handling
    handling._set_worker_signal_handlers()
    handling._set_worker_signal_handlers = lambda: None
    _C.leave_sigterm_to(rank)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    worker._worker_loop(*arguments, **keywords)


def _is_blocking_sigterm(pid: int) -> bool:
    with contextlib.suppress(OSError):
        if mask := re.search(r"SigBlk:\s*(\w+)", Path(f"/proc/{pid}/status").read_text()):
            return bool(int(mask[1], 16) >> (signal.SIGTERM - 1) & 1)
    return False


@functools.cache
def _ending_at_once(popen_type: type) -> type:
    def terminate(popen: Any) -> None:
        # A worker that is still starting would hear of it late. It would never hear of it if
        # another's SIGTERM is pending, since the two merge.
        popen._send_signal(signal.SIGKILL if _is_blocking_sigterm(popen.pid) else signal.SIGTERM)

    return type(popen_type.__name__, (popen_type,), {"terminate": terminate})


def _start_worker(process: Any, start: Callable[[Any], None]) -> None:
    process._target = functools.partial(_work, os.getpid())
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    _thread.is_starting_worker = True
    try:
        start(process)
    finally:
        _thread.is_starting_worker = False
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    process._popen.__class__ = _ending_at_once(process._popen.__class__)


@functools.cache
def protect_from_sigterm() -> None:
    """For the workers that this process starts from now on."""
    rank = os.getpid()
    plain_start, plain_connect = BaseProcess.start, forkserver.connect_to_new_process

    @functools.wraps(plain_start)
    def start(process: Any) -> None:
        if os.getpid() == rank and getattr(process, "_target", None) is worker._worker_loop:
            _start_worker(process, plain_start)
        else:
            plain_start(process)

    def connect(fds: Any) -> Any:
        if os.getpid() != rank or not _thread.is_starting_worker:
            return plain_connect(fds)
        _server.set_forkserver_preload(vars(forkserver)["_forkserver"]._preload_modules)
        return _server.connect_to_new_process(fds)

    BaseProcess.start = start  # type: ignore[method-assign, assignment]
    forkserver.connect_to_new_process = connect
