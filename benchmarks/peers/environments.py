"""The peers' conda environments. `python environments.py NAME` makes one and prints its folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path.home() / ".cache" / "halay-peers"
DEV_STATE = Path(os.environ.get("HALAY_DEV_STATE", Path(__file__).resolve().parents[2] / ".dev"))
PACKAGES = {
    "horovod": ["horovod=0.28.1", "pytorch=2.1.*=cpu*", "numpy<2"],
    "gloo": ["pytorch=2.14.*=cpu*", "openmpi=5"],
}
# Horovod's package brings MPICH.
MPIRUN = {
    "horovod": "mpirun -hosts 127.0.0.1 -np {ranks} -bind-to {binding}",
    "gloo": "mpirun --allow-run-as-root --oversubscribe -np {ranks} --bind-to {binding}",
}


def find_conda() -> str:
    # ./dev downloads one where the machine has none.
    own = DEV_STATE / "micromamba"
    for name in ("micromamba", str(own), "mamba", "conda"):
        if path := shutil.which(name):
            return path
    raise FileNotFoundError("installing the peers needs micromamba, mamba or conda on PATH")


def is_installed(name: str) -> bool:
    return (CACHE / name / "bin" / "mpirun").exists()


def install(name: str) -> Path:
    prefix = CACHE / name
    if not is_installed(name):
        print(f"installing {name} in {prefix}", file=sys.stderr)
        shutil.rmtree(prefix, ignore_errors=True)
        create = [find_conda(), "create", "-q", "-y", "-c", "conda-forge", "-p", str(prefix)]
        subprocess.run([*create, *PACKAGES[name]], check=True, stdout=subprocess.DEVNULL)
    return prefix


def python_on_ranks(name: str, ranks: int, binding: str = "none") -> list[str]:
    """The start of a command that runs a script on that many ranks of a peer."""
    mpirun = MPIRUN[name].format(ranks=ranks, binding=binding).split()
    return [find_conda(), "run", "-p", str(install(name)), *mpirun, "python"]


if __name__ == "__main__":
    print(install(sys.argv[1]))
