"""Builds a wheel for other machines, in dist/.

It is for one torch and one Python, and uses this machine's compiler. Its manylinux tag says how
old a system it runs on, which follows from this machine's C and C++ libraries.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# The user's torch brings these, and has loaded them before Halay.
_FROM_TORCH = ("libtorch*.so", "libc10*.so", "libnccl.so.2")
_TOOLS = ("pip>=23", "auditwheel>=6.2", "patchelf", "wheel")


def _run(*command: str | Path, **variables: str) -> None:
    try:
        subprocess.run(list(map(str, command)), env=os.environ | variables, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"wheel: {error}")


def _environment(python: str, folder: Path, *packages: str) -> Path:
    """Returns its Python."""
    if not all((folder / "bin" / name).exists() for name in ("pip", "python")):
        _run(python, "-m", "venv", "--clear", folder)
    print(f"wheel: {', '.join(packages)} in {folder}", file=sys.stderr)
    _run(folder / "bin/python", "-m", "pip", "install", "--quiet", *packages)
    return folder / "bin/python"


def _ask(python: str | Path, expression: str) -> str:
    question = f"import sysconfig; print({expression})"
    try:
        return subprocess.check_output([python, "-c", question], text=True).strip()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"wheel: {error}")


def tie_to_torch(unpacked: Path) -> None:
    """Puts torch's version in the wheel's, and requires that torch, so that pip installs it."""
    facts = (unpacked / "halay/_build.py").read_text()
    [torch] = re.findall(r'^TORCH_VERSION = "(.*)"$', facts, re.MULTILINE)
    release = torch.partition("+")[0]
    has_cuda = "HAS_CUDA = True" in facts
    label = "+torch" + (torch if has_cuda else f"{release}+cpu").replace("+", ".")
    [info] = unpacked.glob("*.dist-info")
    text = (info / "METADATA").read_text()
    text = re.sub(r"(?m)^(Version: .*)$", rf"\1{label}", text, count=1)
    text = re.sub(r"(?m)^Requires-Dist: torch\b.*$", f"Requires-Dist: torch=={release}", text)
    (info / "METADATA").write_text(text)
    info.rename(info.with_name(f"{info.stem}{label}.dist-info"))


def _build(python: str | Path, tools: Path, work: Path, out: Path) -> Path:
    _run(
        *(tools, "-m", "pip", "--python", python, "wheel", "--verbose", "--no-deps"),
        *("--wheel-dir", work / "built"),
        *("--config-settings=cmake.define.HALAY_PORTABLE=ON", ROOT),
    )
    _run(tools, "-m", "wheel", "unpack", "--dest", work / "unpacked", *(work / "built").iterdir())
    [unpacked] = (work / "unpacked").iterdir()
    tie_to_torch(unpacked)
    _run(tools, "-m", "wheel", "pack", "--dest-dir", work, unpacked)
    _run(
        *(tools, "-m", "auditwheel", "repair", "--wheel-dir", work / "repaired"),
        *(f"--exclude={library}" for library in _FROM_TORCH),
        *work.glob("*.whl"),
        PATH=f"{tools.parent}{os.pathsep}{os.environ['PATH']}",
    )
    [wheel] = (work / "repaired").iterdir()
    return wheel.replace(out / wheel.name)


def main() -> None:
    parser = argparse.ArgumentParser("./dev wheel", description=__doc__)
    parser.add_argument(
        "torch",
        nargs="?",
        help="a version to download and build for, such as 2.10.0. Default: the one in --python",
    )
    parser.add_argument("--python", default=sys.executable, help="Default: python3")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="Default: dist/")
    options = parser.parse_args()
    state = Path(os.environ.get("HALAY_DEV_STATE", ROOT / ".dev")) / "wheel"

    python = shutil.which(options.python) or parser.error(f"{options.python!r} is no program")
    if options.torch:
        if not re.fullmatch(r"[0-9][\w.+]*", options.torch):
            parser.error(f"{options.torch!r} is no version of torch")
        abi = _ask(python, "sysconfig.get_config_var('SOABI')")
        folder = state / f"torch-{options.torch}-{abi}"
        python = str(_environment(python, folder, f"torch=={options.torch}"))
    tools = _environment(sys.executable, state / "tools", *_TOOLS)
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.out) as work:
        print(_build(python, tools, Path(work), options.out))


if __name__ == "__main__":
    main()
