"""Runs `python ARGUMENTS...` with the packages that the tests of the label `external` need.

They are installed among ./dev's caches at the first use, on top of this Python and its torch.
"""

import fcntl
import hashlib
import importlib.metadata
import os
import subprocess
import sys
import venv
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[4] / "benchmarks" / "peers"))
import environments  # noqa: E402

PACKAGES = [
    "accelerate==1.*",
    "expecttest==0.3.*",
    "ipykernel==7.*",
    "lightning==2.*",
    "pyro-ppl==1.*",
    "pytorch-ignite==0.5.*",
    "transformers==5.*",
]


def install():
    packages = [*PACKAGES, f"torch=={importlib.metadata.version('torch')}"]
    key = hashlib.sha256(repr([sys.prefix, sys.version, packages]).encode()).hexdigest()[:16]
    prefix = environments.DEV_STATE / "external" / key
    python = prefix / "bin" / "python"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with open(prefix.parent / "lock", "w") as lock:  # Several checkouts may share the caches.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "installed").exists():
            print(f"installing {', '.join(PACKAGES)} in {prefix}", file=sys.stderr)
            venv.create(prefix, system_site_packages=True, clear=True, symlinks=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
            (prefix / "installed").touch()
    return python


if __name__ == "__main__":
    python = install()
    os.execv(python, [python, *sys.argv[1:]])
