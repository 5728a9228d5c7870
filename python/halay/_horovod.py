"""Halay, in the place of the package `horovod`."""

# This is not the module `halay` itself, since libraries compare __version__ with Horovod's.

import importlib
from types import ModuleType

from halay import _aliases, _missing
from halay.runner import run

__all__ = ["run"]
__version__ = _aliases.HOROVOD_VERSION


def __getattr__(name: str) -> ModuleType:
    # Horovod's own imports load these, so scripts use them without an import.
    if name in _aliases.SHARED:
        return importlib.import_module(f"horovod.{name}")
    raise _missing.attribute_error("horovod", name)
