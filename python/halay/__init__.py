"""Data-parallel training. `import halay.torch as hvd` takes the place of `horovod.torch`."""

from halay._build import VERSION as __version__
from halay._programs import PREFIX as _PREFIX

#: For CMAKE_PREFIX_PATH, so that a C++ project's find_package(halay) finds this installation.
cmake_prefix_path = f"{_PREFIX}/lib/cmake"

__all__ = ["__version__", "cmake_prefix_path"]
