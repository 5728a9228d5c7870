"""Runs a function on the ranks of a new job, as horovod.run() does."""

import operator
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from halay import _missing
from halay.runner._failures import JobError

__all__ = ["JobError", "run"]

_Result = TypeVar("_Result")
_Path = str | os.PathLike[str]


def run(
    func: Callable[..., _Result],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Iterable[int] | None = None,
    hosts: str | None = None,
    hostfile: _Path | None = None,
    host_discovery_script: _Path | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: _Path | None = None,
    disable_cache: bool | None = None,
    output_filename: _Path | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Iterable[str] | None = None,
    executable: _Path | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[_Result]:
    """Calls `func(*args, **kwargs)` in `np` new processes, and returns their results by rank.

    `num_proc` is another name for `np`, and `executable` is the ranks' Python. The other options
    are halayrun's flags of the same names. With `min_np` or `host_discovery_script` the job is
    elastic, and the results are those of its last ranks.

    If the function fails, the first failure is raised here, with the rank's traceback as its
    __cause__. JobError stands for a failure that has no exception of its own.
    """
    # They import cloudpickle and subprocess, which `import horovod` should not wait for.
    from halay.runner import _job, _pickling

    if "halay.runner._rank" in sys.modules:  # Each new rank might start the next, without end.
        raise RuntimeError(
            "halay.run() was called in one of its own ranks. If a module calls it as it is "
            'imported, put that call under `if __name__ == "__main__":`.'
        )
    if not callable(func):
        raise TypeError(f"halay.run() needs a function to call, not {func!r}")
    if np is not None and num_proc not in (1, np):
        raise ValueError(f"halay.run() got np={np} and num_proc={num_proc}; give only one")
    if hosts is not None and hostfile is not None:
        raise ValueError("halay.run() takes hosts or hostfile, but not both")
    if use_gloo and use_mpi:
        raise ValueError("halay.run() takes use_gloo or use_mpi, but not both")
    size = operator.index(num_proc if np is None else np)
    interfaces = network_interface or network_interfaces
    if interfaces is not None and not isinstance(interfaces, str):
        interfaces = ",".join(interfaces)

    least = _either("min_np", min_np, "min_num_proc", min_num_proc)
    is_elastic = least is not None or bool(host_discovery_script)
    if is_elastic and np is None and num_proc == 1:  # Since num_proc has a default.
        size = least or 1

    values = {
        "--num-proc": size,
        "--hosts": hosts,
        "--hostfile": hostfile,
        "--start-timeout": start_timeout,
        "--ssh-port": ssh_port,
        "--ssh-identity-file": ssh_identity_file,
        "--output-filename": output_filename,
        "--mpi-args": mpi_args,
        "--network-interfaces": interfaces,
        "--min-np": least,
        "--max-np": _either("max_np", max_np, "max_num_proc", max_num_proc),
        "--slots-per-host": slots,
        "--reset-limit": reset_limit,
        "--host-discovery-script": host_discovery_script,
    }
    switches = {"--verbose": verbose, "--gloo": use_gloo, "--mpi": use_mpi}
    options = [
        f"{flag}={_text(value)}" for flag, value in values.items() if value not in (None, "")
    ]
    options += [flag for flag, is_on in switches.items() if is_on]
    if cooldown_range is not None:
        if len(cooldown := list(map(str, cooldown_range))) != 2:
            raise ValueError("halay.run() needs two numbers as cooldown_range: least and most")
        options += ["--blacklist-cooldown-range", *cooldown]

    call = _pickling.PickledCall(func, tuple(args), dict(kwargs or {}))
    python = os.fspath(executable or sys.executable)
    return _job.run(call, None if is_elastic else size, options, python)


def _either(name: str, value: int | None, other_name: str, other: int | None) -> int | None:
    if None not in (value, other) and value != other:
        raise ValueError(f"halay.run() got {name}={value} and {other_name}={other}; give only one")
    return other if value is None else value


def _text(value: object) -> str:
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


if not TYPE_CHECKING:  # A type checker would accept any name.

    def __getattr__(name: str) -> NoReturn:
        raise _missing.attribute_error(__name__, name)
