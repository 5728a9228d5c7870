"""Whether a build takes CUDA, from where, and for which GPUs."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field

from halay_build.libraries import find_file
from halay_build.target import Target, is_on, refuse

# The names that torch takes in TORCH_CUDA_ARCH_LIST, for GPUs that Halay runs on.
_FAMILIES = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}
_OLDEST = 70
_USUAL_HOMES = ["/usr/local/cuda-{}", "/usr/local/cuda"]
_FIRST_NVCC_ON_PYPI = 13


@dataclass(frozen=True)
class Plan:
    summary: str
    defines: dict[str, str]
    requirements: list[str] = field(default_factory=list)


def parse_architectures(text: str) -> list[str]:
    """From torch's "8.0 9.0+PTX" to CMake's ["80-real", "90"]."""
    words = re.findall(r"[^;,\s]+", text)
    result = []
    for word in " ".join(_FAMILIES.get(word, word) for word in words).split():
        match = re.fullmatch(r"([0-9]+)\.([0-9])([af]?)(\+PTX)?", word)
        if match is None:
            refuse(
                f"TORCH_CUDA_ARCH_LIST has {word!r}, which is no compute capability. For example:",
                'export TORCH_CUDA_ARCH_LIST="8.0 9.0+PTX"',
            )
        if int(match[1] + match[2]) >= _OLDEST:  # Containers come with long lists.
            result.append(match[1] + match[2] + match[3] + ("" if match[4] else "-real"))
    if words and not result:
        refuse("TORCH_CUDA_ARCH_LIST has no GPU of 7.0 or later.", "unset TORCH_CUDA_ARCH_LIST")
    return list(dict.fromkeys(result))


def _output_of(*command: str) -> str:
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return answer.stdout if answer.returncode == 0 else ""


def _visible_gpus() -> list[str]:
    """Their compute capabilities. The newest also gets PTX, for later GPUs."""
    answer = _output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    numbers = sorted({int(a + b) for a, b in re.findall(r"^(\d+)\.(\d)\s*$", answer, re.MULTILINE)})
    numbers = [number for number in numbers if number >= _OLDEST]
    return [f"{number}-real" for number in numbers[:-1]] + [str(number) for number in numbers[-1:]]


def _own_nvcc(major: str) -> str | None:
    """The system's, of torch's major version: the driver may be too old for another."""
    homes = [os.environ.get(name) for name in ("CUDAToolkit_ROOT", "CUDA_HOME", "CUDA_PATH")]
    candidates = [os.environ.get("CUDACXX"), *(f"{home}/bin/nvcc" for home in homes if home)]
    candidates += ["nvcc", *(f"{home.format(major)}/bin/nvcc" for home in _USUAL_HOMES)]
    for candidate in filter(None, candidates):
        path = shutil.which(candidate)
        if path and f"release {major}." in _output_of(path, "--version"):
            return path
    return None


def _wanted_architectures(target: Target) -> list[str]:
    for name in "HALAY_CUDA_ARCHITECTURES", "CMAKE_CUDA_ARCHITECTURES":
        if name in target.options:
            return target.options[name].split(";")
    listed = parse_architectures(os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    return listed if listed or target.is_portable else _visible_gpus()


def _for_cpus(reason: str) -> Plan:
    return Plan(f"for CPUs only, since {reason}", {"HALAY_CUDA": "OFF"})


def plan(target: Target) -> Plan:
    choice = target.options.get("HALAY_CUDA", "AUTO").upper()
    if not is_on(choice):
        return _for_cpus("HALAY_CUDA is off")
    if target.torch_cuda is None:
        return _for_cpus("this torch has no CUDA")
    major = target.torch_cuda.partition(".")[0]
    architectures = _wanted_architectures(target)
    is_needed = bool(architectures) or choice != "AUTO"

    defines, requirements = {"HALAY_CUDA": "ON"}, []
    if target.options.keys() & {"CUDAToolkit_ROOT", "CMAKE_CUDA_COMPILER"}:
        pass
    elif nvcc := _own_nvcc(major):
        defines |= {"CMAKE_CUDA_COMPILER": nvcc, "CUDAToolkit_NVCC_EXECUTABLE": nvcc}
    elif int(major) >= _FIRST_NVCC_ON_PYPI and (is_needed or target.is_portable):
        requirements = [f"cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]=={target.torch_cuda}.*"]
        if installed := find_file("nvidia-cuda-nvcc", "bin/nvcc"):
            defines["HALAY_PYPI_CUDA"] = str(installed.parents[1])
    elif is_needed:
        refuse(
            f"for GPUs, torch {target.torch_version} needs the nvcc of CUDA {major}, and PyPI has "
            f"nvcc only from CUDA {_FIRST_NVCC_ON_PYPI}. Put one on PATH, install a newer torch, "
            "or build for CPUs only:",
            "export CMAKE_ARGS=-DHALAY_CUDA=OFF",
        )
    else:
        return _for_cpus(f"it sees no GPU, no TORCH_CUDA_ARCH_LIST and no nvcc of CUDA {major}")

    if architectures:
        kernels = "kernels for " + ", ".join(f"sm_{each.split('-')[0]}" for each in architectures)
    elif target.is_portable:
        return Plan("with kernels for each generation of GPUs", defines, requirements)
    else:  # As on a login node.
        architectures, kernels = ["75-virtual"], "PTX for any GPU, since it sees none"
    defines["HALAY_CUDA_ARCHITECTURES"] = ";".join(architectures)
    return Plan(f"with {kernels}", defines, requirements)
