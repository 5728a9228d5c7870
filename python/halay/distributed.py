"""Halay as a back end of torch.distributed.

import halay.distributed
torch.distributed.init_process_group("halay")
"""

import os
import site
import sys
import sysconfig
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from halay import _launcher, _loaders, _stores
from halay._halayrun_store import PolledStore, open_store
from halay.torch import _C
from halay.torch._C import ProcessGroupHalay

__all__ = ["ProcessGroupHalay", "register"]


def register() -> None:
    """Makes the name "halay" known to torch.distributed. Importing this module calls it."""
    dist.Backend.register_backend("halay", _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, _options_of_other_backends: object) -> ProcessGroupHalay:
    try:
        return _make_backend(options)
    except _C.HorovodInternalError as error:
        raise dist.DistBackendError(*error.args) from None


def _make_backend(options: Any) -> ProcessGroupHalay:
    if getattr(options, "enable_reconfigure", False):  # From torch 2.14 on.
        _end_with_forked_process()
        return ProcessGroupHalay.reconfigurable(
            _store_for_changes(options), options.group_rank, options.group_size, options.timeout
        )
    if _stores.is_among_job() and _C.is_elastic_job() and options.group_size > 1:
        raise ValueError(
            "halay: the ranks of an elastic job change, so its process group needs "
            "enable_reconfigure=True (torch 2.14). For a fixed job, drop halayrun's --min-np "
            "and --host-discovery-script."
        )
    ranks = list(options.global_ranks_in_group)
    if ranks and (world := _default_backend()) is not None:
        return world.new_group(ranks, options.timeout)
    _end_with_forked_process()
    # Jobs that run side by side cannot share the timeline's file.
    is_traced = not ranks or len(ranks) == dist.get_world_size()
    store = (None if ranks else _stores.claim()) or options.store
    return ProcessGroupHalay(
        store, options.group_rank, options.group_size, options.timeout, is_traced
    )


def _store_for_changes(options: Any) -> Any:
    """The one that Halay has opened on rank 0 would end with that rank. halayrun's does not."""
    lasting = (
        open_store(PolledStore, "groups/", options.timeout) if _stores.is_among_job() else None
    )
    return options.store if lasting is None else lasting


def _default_backend() -> ProcessGroupHalay | None:
    world: Any = dist.group.WORLD
    for device in world._device_types:
        backend = world._get_backend(device)
        backend = getattr(backend, "wrapped_pg", backend)  # Under TORCH_DISTRIBUTED_DEBUG=DETAIL.
        if isinstance(backend, ProcessGroupHalay):
            return backend
    return None


_exit_at_once = os._exit


def _exit_of_forked_process(status: int) -> NoReturn:
    caller = sys._getframe().f_back
    if caller is not None and caller.f_globals.get("__name__", "").startswith("multiprocessing."):
        _C.end_process(status)
    _exit_at_once(status)


def _end_with_forked_process() -> None:
    """multiprocessing ends a forked child with os._exit(), which runs no exit handler.

    The other ranks would take that for a crash, and the timeline would lack its end.
    """
    if {"multiprocessing.popen_fork", "multiprocessing.forkserver"} & sys.modules.keys():
        os._exit = _exit_of_forked_process


def _library_folders() -> list[str]:
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return [os.path.join(folder, "") for folder in (*folders, os.path.dirname(__file__))]


_C.find_call_sites(os.path.join(os.path.dirname(torch.__file__), ""), _library_folders())
_C.describe_loaders_with(_loaders.describe_current)
_launcher.set_variables()
_launcher.extend_rendezvous()
register()
