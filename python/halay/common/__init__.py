"""What scripts use of horovod.common. Only `elastic` and `process_sets` need torch."""

import importlib
from types import ModuleType

from halay import _missing


def __getattr__(name: str) -> ModuleType:
    # Horovod's own imports load these, so scripts use them without an import.
    if name in ("elastic", "exceptions", "process_sets", "util"):
        return importlib.import_module(f"{__name__}.{name}")
    raise _missing.attribute_error(__name__, name)
