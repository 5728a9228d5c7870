"""What `python -m halay` does to a process.

`horovod` becomes Halay. Process groups that ask for Gloo, NCCL or the default run on Halay too.
"""

import functools
import sys
from typing import Any

from halay import _aliases, _imports, _launcher

_REPLACED = "gloo", "nccl"


def translate(backend: str) -> str:
    """The name to use for `backend`, which may have one for each device: "cpu:gloo,xpu:xccl"."""
    import torch

    if backend == "undefined":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return "halay" if accelerator is None or accelerator.type == "cuda" else backend
    if ":" not in backend:
        return "halay" if backend.lower() in _REPLACED else backend
    names = {}
    for device, _, name in (pair.partition(":") for pair in backend.lower().split(",")):
        names[device] = "halay" if device in ("cpu", "cuda") and name in _REPLACED else name
    if set(names.values()) == {"halay"}:
        return "halay"
    return ",".join(f"{device}:{name}" for device, name in names.items())


def _redirect_groups() -> None:
    import torch.distributed

    if not torch.distributed.is_available():
        return
    from torch.distributed import distributed_c10d as c10d

    make_group = c10d._new_process_group_helper
    has_told = False

    @functools.wraps(make_group)
    def make_on_halay(size: int, rank: int, ranks: Any, asked: str, *args: Any, **more: Any) -> Any:
        nonlocal has_told
        backend = translate(asked)
        if backend == asked.lower():
            return make_group(size, rank, ranks, asked, *args, **more)
        import halay.distributed  # noqa: F401

        if not has_told and (c10d.get_rank() if ranks else rank) == 0:
            what = "its default back end" if asked == "undefined" else f'"{asked}"'
            print(
                f"halay: torch.distributed runs on Halay instead of {what}\n",
                end="",
                file=sys.stderr,
            )
            has_told = True
        group, store = make_group(size, rank, ranks, c10d.Backend(backend), *args, **more)
        # Scripts choose their device by get_backend(), and refuse names that they do not know.
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = asked, c10d._world.pg_map[group][1]
        return group, store

    c10d._new_process_group_helper = make_on_halay  # type: ignore[assignment]
    _launcher.extend_rendezvous()


def install() -> None:
    _aliases.install()
    _launcher.set_variables()
    _imports.after_import("torch", _redirect_groups)
