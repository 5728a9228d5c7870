"""The programs in the package, and the commands on PATH that run them."""

import os
import signal
import sys
from typing import NoReturn

from halay import _build

# Of the built files, which an editable install keeps apart from the sources.
PREFIX = os.path.dirname(os.path.abspath(_build.__file__))


def path_of(program: str) -> str:
    return os.path.join(PREFIX, "bin", program)


def _become(program: str) -> NoReturn:
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(path_of(program), [path_of(program), *sys.argv[1:]])


def _use_own_torch(program: str) -> None:
    """For a program that loads the runtime. torch may lie in another folder of packages."""
    from halay._torch_version import require_own_torch

    try:
        require_own_torch()
    except ImportError as error:
        sys.exit(f"{program}: {error}")
    [torch] = sys.modules["torch"].__path__
    folders = [os.environ.get("LD_LIBRARY_PATH"), f"{torch}/lib", f"{torch}/../nvidia/nccl/lib"]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))


def halayrun() -> NoReturn:
    if sys.argv[1:] in (["--check-build"], ["-cb"]):
        _use_own_torch("halayrun")
    _become("halayrun")


def report() -> NoReturn:
    _become("halay-report")


def bench() -> NoReturn:
    _use_own_torch("halay-bench")
    _become("halay-bench")
