"""Data-parallel training. `import halay.torch as hvd` takes the place of `horovod.torch`."""

import importlib
from typing import TYPE_CHECKING

from halay import _missing
from halay._build import VERSION as __version__
from halay._programs import PREFIX as _PREFIX

#: For CMAKE_PREFIX_PATH, so that a C++ project's find_package(halay) finds this installation.
cmake_prefix_path = f"{_PREFIX}/lib/cmake"

if TYPE_CHECKING:
    from halay.runner import JobError, run
else:
    # Under `python -m halay`, every process imports this package, and few of them launch a job.
    def __getattr__(name: str) -> object:
        if name in ("JobError", "run"):
            return getattr(importlib.import_module("halay.runner"), name)
        if name == "common":
            return importlib.import_module("halay.common")
        raise _missing.attribute_error(__name__, name)


_missing.install()

__all__ = ["JobError", "__version__", "cmake_prefix_path", "run"]
