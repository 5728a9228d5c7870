"""Fails on an include that goes against the order of the folders: includes.py FILE..."""

import re
import sys
from pathlib import Path

# A file may include those of its own folder, and of the folders above it here.
ORDER = [
    "support",
    "timeline/record",
    "timeline/report/summary",
    "timeline/report/load",
    "timeline/report/findings",
    "timeline/report/output",
    "timeline/report",
    "runtime/include",
    "runtime/core",
    "runtime/elastic",
    "runtime/transport",
    "runtime/transport/mpi",
    "runtime/transport/mpi/module",
    "runtime/transport/threads",
    "runtime/transport/socket",
    "runtime/transport/ucx",
    "runtime/transport/store",
    "runtime/ipc",
    "runtime/negotiation",
    "runtime/health",
    "runtime/collectives",
    "runtime/point_to_point",
    "runtime/backends/reduce",
    "runtime/backends",
    "runtime/backends/shm",
    "runtime/backends/direct",
    "runtime/backends/net",
    "runtime/backends/hierarchical",
    "runtime/backends/eager",
    "runtime/backends/adasum",
    "runtime/backends/gpu/cuda",
    "runtime/backends/gpu/nccl",
    "runtime/backends/gpu",
    "runtime/tracing",
    "runtime/engine",
    "runtime/job",
    "runtime/api",
    "torch_ops/include",
    "torch_ops/ops/memory",
    "torch_ops/ops/core",
    "torch_ops/ops/custom",
    "torch_ops/ops/api",
    "torch_ops/optimizer/core",
    "torch_ops/optimizer/watch",
    "torch_ops/optimizer/exchange",
    "torch_ops/optimizer/low_rank",
    "torch_ops/optimizer/shard",
    "torch_ops/optimizer/replicas",
    "torch_ops/optimizer/step",
    "torch_ops/optimizer/api",
    "torch_ops/nn",
    "torch_ops/data",
    "torch_ops/elastic/walks",
    "torch_ops/elastic",
    "torch_ops/tracing",
    "torch_ops/c10d",
    "python/binding",
    "launcher/base",
    "launcher/hosts",
    "launcher/cli",
    "launcher/placement",
    "launcher/output",
    "launcher/channel",
    "launcher/supervise",
    "launcher/spawn",
    "launcher/spawn/mpirun",
    "launcher/spawn/direct",
    "launcher/job",
    "launcher/elastic",
    "launcher/elastic/loop",
    "launcher",
]

# All that these may include from outside their own top folder.
OUTSIDE = {
    "torch_ops": ("support", "timeline/record", "runtime/include"),
    "python": ("support", "timeline/record", "runtime/include", "torch_ops"),
    "launcher": (
        "support",
        "timeline/record",
        "runtime/include",
        "runtime/core",
        "runtime/elastic",
    ),
}

# Headers that only one file of the product, or the files of one folder, may include.
CONFINED: dict[str, str | tuple[str, ...]] = {
    "mpi.h": ("runtime/transport/mpi/module/calls.h", "runtime/transport/mpi/library.cpp"),
    "runtime/transport/mpi/module/calls.h": "runtime/transport/mpi/module",
    "runtime/transport/mpi/module/connection.h": "runtime/transport/mpi/module",
    "runtime/transport/mpi/module/final_meeting.h": "runtime/transport/mpi/module",
    "runtime/transport/mpi/library.h": "runtime/transport/mpi",
    "runtime/transport/mpi/loader.h": "runtime/transport/mpi",
    "runtime/transport/mpi/module.h": "runtime/transport/mpi",
    "runtime/transport/mpi/job.h": ("runtime/transport/mpi", "runtime/job", "runtime/api"),
    "runtime/transport/mpi/finalize.h": ("runtime/transport/mpi", "runtime/job"),
    "ucp/api/ucp.h": "runtime/transport/ucx/library.h",
    "runtime/transport/ucx/library.h": "runtime/transport/ucx",
    "launcher/spawn/mpirun/command.h": "launcher/spawn/mpirun",
    "launcher/spawn/mpirun/messages.h": "launcher/spawn/mpirun",
    "launcher/spawn/mpirun/mpi_args.h": "launcher/spawn/mpirun",
}

MOST_FILES_IN_A_FOLDER = 24


def folder_of(path: str) -> str:
    return re.sub(r"/include/.*", "/include", str(Path(path).parent))


def resolve(header: str) -> str:
    if header.startswith("halay/torch"):
        return f"torch_ops/include/{header}"
    return f"runtime/include/{header}" if header.startswith("halay/") else header


def problem_with(path: str, header: str) -> str | None:
    if header in CONFINED and not path.startswith(CONFINED[header]):
        return "which is confined to other folders"
    header = resolve(header)
    if not Path(header).is_file():
        return None
    own, other = folder_of(path), folder_of(header)
    if other not in ORDER or ORDER.index(other) > ORDER.index(own):
        return f"but {other} does not come before {own}"
    top = own.split("/")[0]
    if top in OUTSIDE and not other.startswith((top, *OUTSIDE[top])):
        return f"but {top} may not see {other}"
    return None


def check(path: str) -> list[str]:
    if path.split("/")[0] not in {folder.split("/")[0] for folder in ORDER}:
        return []
    if folder_of(path) not in ORDER:
        return [f"{path}: its folder has no place in the order in .ci/includes.py"]
    problems = []
    if len(list(Path(path).parent.glob("*.[ch]*"))) > MOST_FILES_IN_A_FOLDER:
        problems.append(f"{Path(path).parent}: has over {MOST_FILES_IN_A_FOLDER} source files")
    for header in re.findall(r'^\s*#\s*include\s*[<"](.+?)[>"]', Path(path).read_text(), re.M):
        if problem := problem_with(path, header):
            problems.append(f"{path}: includes {header}, {problem}")
    return problems


if __name__ == "__main__":
    found = {problem for path in sys.argv[1:] for problem in check(path)}
    sys.exit("\n".join(sorted(found)) or 0)
