"""The environment that Halay is built for, which installers hide from a build."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

Settings = dict[str, list[str] | str]

OLDEST_TORCH = (2, 10)

# It does not import torch, which takes seconds.
_QUESTION = """
import importlib.util, json, os, runpy, sys
folder = os.path.dirname(importlib.util.find_spec("torch").origin)
facts = runpy.run_path(os.path.join(folder, "version.py"))
print(json.dumps([sys.prefix, folder, facts["__version__"], facts["cuda"]]))
"""


@dataclass(frozen=True)
class Target:
    prefix: Path
    torch: Path
    torch_version: str
    torch_cuda: str | None
    options: dict[str, str]  # What the user gives CMake.

    @property
    def is_portable(self) -> bool:
        """Whether the result is for other machines, and so may use nothing of this one."""
        return is_on(self.options.get("HALAY_PORTABLE", "OFF"))


def is_on(option: str) -> bool:
    return option.upper() not in ("", "0", "OFF", "NO", "FALSE", "N")


def refuse(problem: str, command: str) -> NoReturn:
    sys.exit(f"halay: {problem}\n    {command}")


def _cmake_options(settings: Settings) -> dict[str, str]:
    words = shlex.split(os.environ.get("CMAKE_ARGS", ""))
    options = dict(re.findall(r"^-D(\w+)(?::\w+)?=(.*)$", "\n".join(words), re.MULTILINE))
    for key, value in settings.items():
        if match := re.fullmatch(r"(?:skbuild\.)?cmake\.define\.(\w+)", key):
            options[match[1]] = value if isinstance(value, str) else ";".join(value)
    return options


def _python_of_uv(uv: Path) -> str:
    """uv builds in an environment of its own. This asks it which one it installs into."""

    def words_in(file: str) -> list[str]:
        return os.fsdecode((uv / file).read_bytes()).split("\0")[:-1]

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-p", "--python", action="append", default=[])
    parser.add_argument("--system", action="append_const", const="--system", default=[])
    given, _ = parser.parse_known_args(words_in("cmdline")[1:])
    variables = dict(word.partition("=")[::2] for word in words_in("environ"))
    request = given.python[-1:] or variables.get("UV_PYTHON", "").splitlines()
    answer = subprocess.run(
        [(uv / "exe").resolve(), "python", "find", *given.system, *request],
        cwd=(uv / "cwd").resolve(),
        env=variables,
        capture_output=True,
        text=True,
    )
    return answer.stdout.strip() or sys.executable


def _ask(python: str) -> tuple[str, str, str, str | None] | None:
    # pip hides the environment's packages through these variables.
    unhidden = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for variables in dict(os.environ), unhidden:
        answer = subprocess.run([python, "-c", _QUESTION], env=variables, capture_output=True)
        if answer.returncode == 0:
            prefix, folder, version, cuda = json.loads(answer.stdout.splitlines()[-1])
            return prefix, folder, version, cuda
    return None


def _require_tools(options: dict[str, str]) -> None:
    is_chosen = "CMAKE_CXX_COMPILER" in options or os.environ.get("CXX")
    if not is_chosen and not any(map(shutil.which, ("c++", "g++", "clang++"))):
        refuse(
            "the build needs a C++ compiler, GCC 12 or later. Install one, or use a wheel:",
            "sudo apt install g++    # or: conda install -c conda-forge gxx",
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        version = sysconfig.get_python_version()
        refuse(
            "this Python comes without its headers. Install them, or use a Python that has them:",
            f"sudo apt install python{version}-dev    # or: uv venv --managed-python",
        )


def find_target(settings: Settings) -> Target:
    """Ends the process with the command that mends it, if Halay cannot be built."""
    parent = Path("/proc", str(os.getppid()))
    is_uv = (parent / "comm").read_text() == "uv\n"
    python = os.environ.get("HALAY_BUILD_FOR") or (
        _python_of_uv(parent) if is_uv else sys.executable
    )
    if not shutil.which(python):
        refuse(f"HALAY_BUILD_FOR is {python!r}, which is no program.", "unset HALAY_BUILD_FOR")
    quoted = shlex.quote(python)
    install = f"uv pip install --python {quoted}" if is_uv else f"{quoted} -m pip install"
    facts = _ask(python)
    if facts is None:
        refuse(
            f"it is built for the torch that you have, and {python} has none. If another Python "
            "has yours, set HALAY_BUILD_FOR to that one. Otherwise install torch first:",
            f"{install} torch",
        )
    prefix, folder, version, cuda = facts
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        refuse(
            f"it needs torch {oldest} or later, and {python} has {version}.",
            f"{install} 'torch>={oldest}'",
        )
    options = _cmake_options(settings)
    _require_tools(options)
    return Target(Path(prefix), Path(folder), version, cuda, options)
