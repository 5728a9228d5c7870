"""The ways to get the Python package, each into an environment of its own outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STATE = Path(os.environ.get("HALAY_DEV_STATE", ROOT / ".dev"))
PYTHON = os.environ.get("HALAY_TEST_PYTHON", "/usr/bin/python3")  # Not the toolchain's.

MPI = r"(mpi|ompi|orte|opal|prte|hydra).*"
BUILD_TOOLS = r"cmake|ninja|g?make|nvcc|conda|mamba|micromamba|apt.*"
COMPILERS = r".*(g\+\+|gcc|c\+\+|clang).*|cc|ld(\..*)?"


def tested_torches():
    text = (ROOT / "docs/install.md").read_text()
    return re.search(r"tested with torch (\d[\d.]*\d) and (\d[\d.]*\d)", text).groups()


def programs_without(folder, *patterns):
    """A folder for PATH with the system's programs, less some."""
    folder.mkdir()
    for program in Path("/usr/bin").iterdir():
        if not re.fullmatch("|".join(patterns), program.name):
            (folder / program.name).symlink_to(program)
    return folder


class Installation:
    def __init__(self, folder, route, torch):
        self.route, self.torch = route, torch
        self.folder, self.venv = folder, folder / "an env"
        self.python = self.venv / "bin/python"
        self.bare = programs_without(folder / "bare", MPI, BUILD_TOOLS, COMPILERS)
        self.with_compiler = programs_without(folder / "compiler", MPI, BUILD_TOOLS)
        self.source = None  # As the installer was given it.

    def run(self, *command, path=None, cwd=None, check=True, timeout=200, **variables):
        """With none of the toolchain's variables, and by default neither MPI nor a compiler."""
        kept = r"HOME|TMPDIR|RES_OPTIONS|(PIP|UV|SSL|REQUESTS)_.*|.*_proxy"
        environment = {k: v for k, v in os.environ.items() if re.fullmatch(kept, k, re.IGNORECASE)}
        environment["PATH"] = f"{self.venv}/bin:{path or self.bare}"
        result = subprocess.run(
            list(map(str, command)),
            cwd=cwd or self.folder,
            env=environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
        assert not check or result.returncode == 0, result.stdout
        return result

    def ask(self, expression):
        program = f"import halay, sysconfig; print({expression})"
        return self.run("python", "-c", program).stdout.strip()

    @property
    def site(self):
        [site] = self.venv.glob("lib/python3.*/site-packages")
        return site

    def build(self, *command):
        return self.run(*command, path=self.with_compiler, timeout=1800)


def _environment_with_torch(place):
    """The one that ./dev wheel keeps, since torch takes gigabytes."""
    question = "import sysconfig; print(sysconfig.get_config_var('SOABI'))"
    abi = place.run(PYTHON, "-c", question).stdout.strip()
    venv = STATE / "wheel" / f"torch-{place.torch}-{abi}"
    place.run(PYTHON, "-m", "venv", venv)
    place.build(venv / "bin/pip", "install", "--quiet", f"torch=={place.torch}")
    return venv


def _borrow_torch(place):
    [site] = _environment_with_torch(place).glob("lib/python3.*/site-packages")
    place.run(PYTHON, "-m", "venv", place.venv)
    (place.site / "torch.pth").write_text(f"{site}\n")


def from_build(place):
    """Lays the development build out as pip would, without compiling it again."""
    import tomllib

    place.run(sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", place.venv)
    package = place.site / "halay"
    shutil.copytree(ROOT / "python/halay", package)
    install = [os.environ["CMAKE"], "--install", os.environ["HALAY_BUILD"], "--prefix", package]
    place.run(*install)
    place.run(*install, "--component", "python")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for name, entry in project["scripts"].items():
        module, function = entry.split(":")
        script = place.venv / "bin" / name
        script.write_text(f"#!/usr/bin/env python\nfrom {module} import {function}\n{function}()\n")
        script.chmod(0o755)


def from_wheel(place):
    out = place.folder / "dist"
    command = [ROOT / "dev", "wheel", place.torch, "--python", PYTHON, "--out", out]
    place.build("env", f"HALAY_DEV_STATE={STATE}", *command)
    [place.source] = out.iterdir()
    place.run(PYTHON, "-m", "venv", place.venv)
    place.run("pip", "install", "--quiet", place.source, timeout=1800)


def from_git(place):
    """Of the last commit."""
    _borrow_torch(place)
    place.run("git", "clone", "--quiet", "--bare", ROOT, "halay.git")
    place.source = f"git+{(place.folder / 'halay.git').as_uri()}"
    place.build("pip", "install", place.source)


def from_uv(place):
    """Of a checkout, into an environment that is not activated."""
    _borrow_torch(place)
    place.run("pip", "install", "--quiet", "uv", "cloudpickle")
    (place.venv / "bin/uv").rename(place.folder / "uv")
    place.source = ROOT
    install = ["pip", "install", "--no-cache", "--no-deps", "--python", place.python, ROOT]
    place.build("env", f"PATH={place.with_compiler}", place.folder / "uv", *install)
