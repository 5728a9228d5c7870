"""Makes a job of a call, and results or an exception of the job."""

import os
import pickle
import site
import sys
from typing import Any

from halay.runner import _failures, _messages
from halay.runner._failures import JobError, RankFailure
from halay.runner._halayrun import Halayrun
from halay.runner._messages import Origin
from halay.runner._pickling import PickledCall
from halay.runner._reports import Reports

_BAD_OPTION = 2  # halayrun's exit code.
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

# It finds Halay also if the caller has added its folder to sys.path. The working folder must not
# hide Python's own modules, unless it does so for the caller.
_RANK_PROGRAM = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv.pop()]; "
    "__import__('halay.runner._rank', fromlist=['main']).main()"
)

_RANK_VARIABLES = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"


def run(call: PickledCall, size: int | None, options: list[str], python: str) -> list[Any]:
    """An elastic job has no `size`."""
    setup = _messages.Setup(
        python=sys.implementation.cache_tag,
        path=_path_for(python),
        argv=list(sys.argv),
        has_backend="halay.distributed" in sys.modules,
        sources=call.sources,
    )
    reports = Reports()
    request = [*_messages.part(pickle.dumps(setup)), *_messages.part(call.data)]
    halayrun = Halayrun(request, reports.take)
    command = [python, "-c", _RANK_PROGRAM, os.path.dirname(_PACKAGE)]
    code = halayrun.run([*options, "--", *command], _environment())

    if code < 0:
        raise JobError(f"halayrun was ended by {_failures.describe_signal(-code)}")
    if size is None:
        size = reports.keep_last_round()
        # A rank's death need not end an elastic job, so halayrun has to say why it has ended.
        own = [each for each in reports.failures() if each.failure.origin == Origin.OWN]
        failures = own if code != 0 else []
    else:
        failures = reports.failures()
    if cause := _failures.find_cause(failures):
        raise _exception_of(cause, call, reports) from _failures.traceback_of(cause, failures)
    if code == _BAD_OPTION and reports.is_empty:
        raise ValueError(halayrun.last_words)
    if code != 0 or failures:
        raise JobError(halayrun.last_words or f"halayrun has exited with code {code}")
    return [_result_of(rank, call, reports, halayrun) for rank in range(size)]


def _path_for(python: str) -> list[str]:
    path = [folder for folder in sys.path if isinstance(folder, str)]
    if python == sys.executable:
        return path
    # Another Python has libraries of its own.
    standard = os.path.dirname(os.__file__)
    archive = f"python{sys.version_info.major}{sys.version_info.minor}.zip"
    libraries = standard, site.getusersitepackages(), *site.getsitepackages()
    return [each for each in path if not each.startswith(libraries) and not each.endswith(archive)]


def _environment() -> dict[str, str]:
    """From os.environ, which lacks what MPI has set in a caller that has started it."""
    stale = set(_RANK_VARIABLES)
    if "RANK" in os.environ:  # Then these are of the caller's own job, and no choice for this one.
        stale |= {"MASTER_ADDR", "MASTER_PORT"}
    return {
        name: value
        for name, value in os.environ.items()
        if name not in stale and not name.startswith("TORCHELASTIC_")
    }


def _exception_of(cause: RankFailure, call: PickledCall, reports: Reports) -> BaseException:
    pickled = reports.take_outcome(cause.rank)
    if pickled is not None and cause.failure.traceback:
        try:
            error = call.load_outcome(pickled)
        except Exception:  # The rank could not pickle it, or its class is unknown here.
            error = None
        if isinstance(error, BaseException):
            return error
    return JobError(str(cause))


def _result_of(rank: int, call: PickledCall, reports: Reports, halayrun: Halayrun) -> Any:
    pickled = reports.take_outcome(rank)
    if pickled is None:
        raise JobError(f"rank {rank} has sent no result. {halayrun.last_words}".strip())
    try:
        return call.load_outcome(pickled)
    except Exception as error:
        raise JobError(f"the result of rank {rank} cannot be unpickled here: {error!r}") from error
