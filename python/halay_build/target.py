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
sys.path[:] = filter(None, sys.path)  # Not the working folder.
folder = os.path.dirname(os.path.abspath(importlib.util.find_spec("torch").origin))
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


class _Installer:
    """The process that runs this build, with the environment that the user has given it."""

    def __init__(self) -> None:
        process = Path("/proc", str(os.getppid()))

        def words_in(file: str) -> list[str]:
            return os.fsdecode((process / file).read_bytes()).split("\0")[:-1]

        self.program, self.folder = (process / "exe").resolve(), (process / "cwd").resolve()
        self.arguments = words_in("cmdline")[1:]
        self.variables = dict(word.partition("=")[::2] for word in words_in("environ"))
        self.is_uv = self.program.name == "uv"

    def output_of(self, *command: str | Path) -> str:
        """The last line, or nothing if the command fails."""
        answer = subprocess.run(command, cwd=self.folder, env=self.variables, capture_output=True)
        return os.fsdecode(answer.stdout).splitlines()[-1] if answer.returncode == 0 else ""

    def python(self) -> str:
        """uv builds with a Python of its own, so this asks it which one it installs into."""
        if not self.is_uv:
            return sys.executable
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("-p", "--python", default=self.variables.get("UV_PYTHON"))
        parser.add_argument("--system", action="store_const", const="--system")
        given, _ = parser.parse_known_args(self.arguments)
        request = filter(None, (given.system, given.python))
        return self.output_of(self.program, "python", "find", *request) or sys.executable


def _require_tools(options: dict[str, str]) -> None:
    is_chosen = "CMAKE_CXX_COMPILER" in options or os.environ.get("CXX")
    if not is_chosen and not any(map(shutil.which, ("c++", "g++", "clang++"))):
        refuse(
            "the build needs a C++ compiler, GCC 12 or later. Install one, or use a wheel:",
            "sudo apt install g++    # or: conda install -c conda-forge gxx=14",
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        version = sysconfig.get_python_version()
        refuse(
            "this Python comes without its headers. Install them, or use a Python that has them:",
            f"sudo apt install python{version}-dev    # or: uv venv --managed-python",
        )


def find_target(settings: Settings) -> Target:
    """Ends the process with the command that mends it, if Halay cannot be built."""
    installer = _Installer()
    python = os.environ.get("HALAY_BUILD_FOR") or installer.python()
    if not shutil.which(python):
        refuse(f"HALAY_BUILD_FOR is {python!r}, which is no program.", "unset HALAY_BUILD_FOR")
    quoted = shlex.quote(python)
    install = f"uv pip install --python {quoted}" if installer.is_uv else f"{quoted} -m pip install"
    facts = installer.output_of(python, "-c", _QUESTION)
    if not facts:
        refuse(
            f"it is built for the torch that you have, and {python} has none. If another Python "
            "has yours, set HALAY_BUILD_FOR to that one. Otherwise install torch first:",
            f"{install} torch",
        )
    prefix, folder, version, cuda = json.loads(facts)
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        refuse(
            f"it needs torch {oldest} or later, and {python} has {version}.",
            f"{install} 'torch>={oldest}'",
        )
    options = _cmake_options(settings)
    _require_tools(options)
    return Target(Path(prefix), Path(folder), version, cuda, options)
