"""The parts of Horovod that Halay lacks, and errors that name them."""

import sys
from importlib.machinery import ModuleSpec

_ONLY_TORCH = "Halay is for PyTorch only, as halay.torch."
_LAUNCH = "Start a job with the command halayrun, or with halay.run()."
_INTERNAL = "It is internal to Horovod."

# Modules and attributes, by their names below `horovod`, each with what a user can do.
_ADVICE = {
    "tensorflow": _ONLY_TORCH,
    "keras": _ONLY_TORCH,
    "_keras": _ONLY_TORCH,
    "mxnet": _ONLY_TORCH,
    "spark": _LAUNCH,
    "ray": _LAUNCH,
    "data": "Use torch.utils.data.DataLoader, whose workers load in the background.",
    "torch.mpi_lib_v2": _INTERNAL,
    "common.basics": "halay.torch has init(), rank() and the other functions of HorovodBasics.",
    "common.util.check_installed_version": "Importing halay.torch checks the version of torch.",
    "common.util.get_average_backwards_compatibility_fun": _INTERNAL,
    "common.util.get_ext_suffix": _INTERNAL,
    "common.util.get_extension_full_path": _INTERNAL,
    "common.util.is_version_greater_equal_than": "Use packaging.version.",
    "runner.common": _LAUNCH,
    "runner.driver": _LAUNCH,
    "runner.elastic": _LAUNCH,
    "runner.gloo_run": _LAUNCH,
    "runner.http": _LAUNCH,
    "runner.js_run": _LAUNCH,
    "runner.launch": _LAUNCH,
    "runner.mpi_run": _LAUNCH,
    "runner.run_task": _LAUNCH,
    "runner.task": _LAUNCH,
    "runner.task_fn": _LAUNCH,
    "runner.util": _LAUNCH,
}


def explain(name: str) -> str | None:
    """Why there is no `halay.X` or `horovod.X`, or None if Horovod has no such part either."""
    part = name.partition(".")[2]
    if part not in _ADVICE:
        return None
    return f"horovod.{part} is a part of Horovod that Halay lacks. {_ADVICE[part]}"


def attribute_error(module: str, name: str) -> AttributeError:
    """For a module's __getattr__."""
    text = f"module {module!r} has no attribute {name!r}"
    reason = explain(f"{module}.{name}")
    return AttributeError(f"{text}: {reason}" if reason else text)


def import_error(name: str) -> ModuleNotFoundError:
    reason = explain(name)
    if reason is None:
        return ModuleNotFoundError(f"No module named {name!r}", name=name)
    # If the error had the module's own name, `from horovod import keras` would drop its text.
    return ModuleNotFoundError(f"No module named {name!r}: {reason}", name=name.partition(".")[0])


def is_probe() -> bool:
    """Whether importlib.util.find_spec() is asking the finder that calls this.

    Its answer for a missing module must be None. Only an import, or `python -m`, gets an error.
    """
    frame = sys._getframe(1).f_back
    while frame is not None and frame.f_code.co_name == "_find_spec":
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") != "importlib.util":
        return False
    return frame.f_back is None or frame.f_back.f_globals.get("__name__") != "runpy"


class _Explainer:
    """Gives `import halay.keras` its error, once no other finder has found such a module."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.startswith("halay.") and explain(name) and not is_probe():
            raise import_error(name)
        return None


def install() -> None:
    sys.meta_path.append(_Explainer())
