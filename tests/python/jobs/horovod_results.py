"""What the scripts give under Horovod itself, with only the import changed.

Horovod's MPI spins, so it needs the machine alone. Its results are therefore kept among ./dev's
caches until a script, this file or its installation changes. Run this file to make them all.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
SCRIPTS = HERE.parent / "scripts"
sys.path.append(str(HERE.parents[2] / "benchmarks" / "peers"))
import environments  # noqa: E402

RUNS = [("calls.py", 3), ("training.py", 2), ("training.py", 3)]
LIST_NAMES = """
import inspect, horovod.torch as hvd
names = [n for n in dir(hvd) if n[0] != "_" and not inspect.ismodule(getattr(hvd, n))]
print(",".join(n for n in names if n != "check_extension"))
"""


def is_wanted():
    return environments.is_installed("horovod") or bool(os.environ.get("HALAY_TEST_NEEDS_HOROVOD"))


def python(ranks, *arguments):
    command = [*environments.python_on_ranks("horovod", ranks), *arguments]
    env = {name: value for name, value in os.environ.items() if not name.startswith("HOROVOD_")}
    env["OMP_NUM_THREADS"] = "1"
    return subprocess.check_output(command, text=True, timeout=200, env=env)


def record(folder):
    names = python(1, "-W", "ignore", "-c", LIST_NAMES).strip()
    (folder / "names").write_text(names)
    for name, ranks in RUNS:
        results = folder / f"{name}.{ranks}"
        results.mkdir()
        script = (SCRIPTS / name).read_text()
        original = results / "original.py"
        original.write_text(script.replace("import halay.torch as", "import horovod.torch as"))
        python(ranks, original, results, names)


def folder():
    """Has Horovod's public names in `names`, and a rank's results in SCRIPT.RANKS/RANK.json."""
    sources = [Path(__file__), environments.install("horovod") / "conda-meta" / "history"]
    sources += [Path(environments.__file__), *(SCRIPTS / name for name, _ in RUNS)]
    key = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    kept = environments.DEV_STATE / "horovod-results" / key
    kept.parent.mkdir(parents=True, exist_ok=True)
    with open(kept.parent / "lock", "w") as lock:  # Several checkouts may share the caches.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not kept.exists():
            unfinished = kept.with_suffix(".unfinished")
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            record(unfinished)
            unfinished.rename(kept)
    return kept


if __name__ == "__main__":
    if not is_wanted():
        sys.exit(77)
    print(folder())
