"""The peers' conda environments. `python environments.py NAME` makes one and prints its folder."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

CACHE = Path.home() / ".cache" / "halay-peers"
DEV_STATE = Path(os.environ.get("HALAY_DEV_STATE", Path(__file__).resolve().parents[2] / ".dev"))
TORCH = "pytorch=2.14.*=cpu*"
OPEN_MPI = "mpirun --allow-run-as-root --oversubscribe -np {ranks} --bind-to {binding}"
MPICH = "mpirun -hosts 127.0.0.1 -np {ranks} -bind-to {binding}"
# Intel MPI binds each rank to a share of the cores by itself.
INTEL_MPI = "mpiexec.hydra -bootstrap fork -np {ranks}"
BUILD_DEEPSPEED_OP = """
import os, sys
os.environ["TORCH_EXTENSIONS_DIR"] = sys.prefix
from deepspeed.ops.op_builder import ShareMemCommBuilder
ShareMemCommBuilder().load()
"""


@dataclass
class Environment:
    mpirun: str
    from_conda: tuple[str, ...]
    from_pypi: tuple[str, ...] = ()
    setup: str = ""  # Python code that runs once they are installed.


ENVIRONMENTS = {
    # Horovod's package brings MPICH.
    "horovod": Environment(MPICH, ("horovod=0.28.1", "pytorch=2.1.*=cpu*", "numpy<2")),
    "gloo": Environment(OPEN_MPI, (TORCH, "openmpi=5")),
    "openmpi": Environment(OPEN_MPI, (TORCH, "numpy", "openmpi=5", "ucc", "mpi4py=4")),
    "mpich": Environment(MPICH, (TORCH, "numpy", "mpich=5", "mpi4py=4")),
    "intel-mpi": Environment(
        INTEL_MPI, (TORCH, "numpy", "pip"), ("impi-rt==2021.19.*", "mpi4py==4.*")
    ),
    "deepspeed": Environment(
        OPEN_MPI,
        (TORCH, "numpy", "openmpi=5", "gxx=15", "ninja", "pip"),
        ("deepspeed==0.20.*",),
        BUILD_DEEPSPEED_OP,
    ),
}


def find_conda() -> str:
    # ./dev downloads one where the machine has none.
    own = DEV_STATE / "micromamba"
    for name in ("micromamba", str(own), "mamba", "conda"):
        if path := shutil.which(name):
            return path
    raise FileNotFoundError("installing the peers needs micromamba, mamba or conda on PATH")


def is_installed(name: str) -> bool:
    return (CACHE / name / "installed").exists()


def install(name: str) -> Path:
    prefix, environment = CACHE / name, ENVIRONMENTS[name]
    if is_installed(name):
        return prefix
    print(f"installing {name} in {prefix}", file=sys.stderr)
    shutil.rmtree(prefix, ignore_errors=True)
    create = [find_conda(), "create", "-q", "-y", "-c", "conda-forge", "-p", str(prefix)]
    python = [find_conda(), "run", "-p", str(prefix), "python"]
    commands = [[*create, *environment.from_conda]]
    if environment.from_pypi:
        commands.append([*python, "-m", "pip", "install", "--quiet", *environment.from_pypi])
    if environment.setup:
        commands.append([*python, "-c", environment.setup])
    # DeepSpeed would prefer a GPU, and PYTHONPATH may name packages of another Python.
    variables = {**os.environ, "DS_ACCELERATOR": "cpu", "PYTHONPATH": ""}
    variables |= {"CC": str(prefix / "bin" / "gcc"), "CXX": str(prefix / "bin" / "g++")}
    for command in commands:
        subprocess.run(command, env=variables, check=True, stdout=subprocess.DEVNULL)
    (prefix / "installed").touch()
    return prefix


def python_on_ranks(name: str, ranks: int, binding: str = "none") -> list[str]:
    """The start of a command that runs a script on that many ranks of a peer."""
    mpirun = ENVIRONMENTS[name].mpirun.format(ranks=ranks, binding=binding).split()
    return [find_conda(), "run", "-p", str(install(name)), *mpirun, "python"]


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in ENVIRONMENTS:
        sys.exit(f"usage: environments.py {'|'.join(ENVIRONMENTS)}")
    print(install(sys.argv[1]))
