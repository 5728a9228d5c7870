"""The programs in the package, and the commands on PATH that run them."""

import importlib.util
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


def halayrun() -> NoReturn:
    _become("halayrun")


def report() -> NoReturn:
    _become("halay-report")


def bench() -> NoReturn:
    from halay._torch_version import require_own_torch

    try:
        require_own_torch()
    except ImportError as error:
        sys.exit(f"halay-bench: {error}")
    # It may lie in another folder of packages than Halay.
    torch = importlib.util.find_spec("torch")
    assert torch and torch.origin
    folders = [
        os.environ.get("LD_LIBRARY_PATH"),
        os.path.join(os.path.dirname(torch.origin), "lib"),
    ]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    _become("halay-bench")
