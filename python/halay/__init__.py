"""Data-parallel training. `import halay.torch as hvd` takes the place of `horovod.torch`."""

from halay._build import VERSION as __version__

__all__ = ["__version__"]
