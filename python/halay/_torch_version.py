"""Refuses another torch than the one that the library was built for."""

import json
import re
import shlex
import sys
from typing import Any
from urllib.parse import unquote, urlparse

from halay._build import HAS_CUDA, TORCH_VERSION
from halay.common.exceptions import HorovodVersionMismatchError


def _release(version: str) -> str:
    """Without the mark of one of torch's official variants, whose CPU parts are the same."""
    return re.sub(r"\+(cpu|cu\d+)$", "", version)


def _source(origin: dict[str, Any]) -> list[str]:
    """What the installer was given to build, from its record (PEP 610). Empty for a wheel."""
    if vcs := origin.get("vcs_info"):
        return [f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"]
    if "dir_info" not in origin:
        return []
    folder = unquote(urlparse(origin["url"]).path)
    return ["-e", folder] if origin["dir_info"].get("editable") else [folder]


def _remedy() -> str:
    from importlib import metadata

    def record(name: str) -> str:
        return next(
            (each.read_text(name) or "" for each in metadata.distributions(name="halay")), ""
        )

    python = shlex.quote(sys.executable)
    install, afresh = f"{python} -m pip install", "--force-reinstall --no-cache-dir"
    if record("INSTALLER").strip() == "uv":
        install, afresh = f"uv pip install --python {python}", "--reinstall --no-cache"
    source = _source(json.loads(record("direct_url.json") or "{}"))
    where = "" if source else ", where SOURCE is its folder or git URL"
    return (
        f"Build Halay for this torch{where}:\n"
        f"    {install} {afresh} --no-deps {shlex.join(source or ['SOURCE'])}\n"
        "Or go back to that torch:\n"
        f"    {install} {_torch_to_install()}"
    )


def _torch_to_install() -> str:
    variant = TORCH_VERSION.removeprefix(_release(TORCH_VERSION))
    where = f"    # its {variant[1:]} build" if HAS_CUDA and variant else ""
    return f"torch=={_release(TORCH_VERSION)}{where}"


def require_own_torch() -> None:
    """Raises an ImportError with the commands that mend it."""
    import torch

    version = str(torch.__version__)
    if version == TORCH_VERSION or (not HAS_CUDA and _release(version) == _release(TORCH_VERSION)):
        return
    raise HorovodVersionMismatchError("torch", version, TORCH_VERSION, _remedy())
