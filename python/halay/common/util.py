"""The checks and helpers of horovod.common.util. A check imports halay.torch."""

import contextlib
import importlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NoReturn, TypeVar

from halay import _missing

_Item = TypeVar("_Item")

EXTENSIONS = ["torch"]


def check_extension(ext_name: str, ext_env_var: str, pkg_path: str, *args: str) -> None:
    """Raises ImportError unless Halay has `ext_name`, such as "horovod.torch"."""
    importlib.import_module("halay." + ext_name.partition(".")[2])


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    if ext_base_name not in EXTENSIONS:
        return False
    try:
        importlib.import_module("halay.torch")
    except ImportError:
        return False
    return True


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    if not extension_available(ext_base_name):
        return False
    import torch

    return torch.cuda.device_count() > 0  # Unlike after is_available(), a fork can still use CUDA.


def mpi_built(verbose: bool = False) -> bool:
    from halay.torch import basics

    return basics.mpi_built()


def gloo_built(verbose: bool = False) -> bool:
    from halay.torch import basics

    return basics.gloo_built()


def nccl_built(verbose: bool = False) -> int:
    from halay.torch import basics

    return basics.nccl_built()


def ddl_built(verbose: bool = False) -> bool:
    return False


def ccl_built(verbose: bool = False) -> bool:
    return False


@contextlib.contextmanager
def env(**kwargs: str | None) -> Iterator[None]:
    """Sets environment variables for the block. It leaves those alone whose value is None."""
    changes = {name: value for name, value in kwargs.items() if value is not None}
    earlier = {name: os.environ[name] for name in changes if name in os.environ}
    try:
        os.environ.update(changes)
        yield
    finally:
        for name in changes.keys() - earlier.keys():
            os.environ.pop(name, None)
        os.environ.update(earlier)


def num_rank_is_power_2(num_rank: int) -> bool:
    return num_rank > 0 and num_rank.bit_count() == 1


def split_list(l: Sequence[_Item], n: int) -> list[Sequence[_Item]]:  # noqa: E741
    """`n` slices in order. The first ones are longer by one if `n` does not divide the length."""
    lengths = (len(range(part, len(l), n)) for part in range(n))
    bounds = itertools.accumulate(lengths, initial=0)
    return [l[begin:end] for begin, end in itertools.pairwise(bounds)]


def is_iterable(x: object) -> bool:
    with contextlib.suppress(TypeError):
        iter(x)  # type: ignore[call-overload]
        return True
    return False


if not TYPE_CHECKING:  # A type checker would accept any name.

    def __getattr__(name: str) -> NoReturn:
        raise _missing.attribute_error(__name__, name)
