"""Makes `import horovod` and its submodules give Halay's, in this process."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from halay import _missing
from halay._build import VERSION

HOROVOD_VERSION = "0.28.1"  # Whose API Halay has.

# The modules that have the same name below `horovod` and below `halay`.
SHARED = frozenset(
    {
        "common",
        "common.elastic",
        "common.exceptions",
        "common.process_sets",
        "common.util",
        "runner",
        "torch",
        "torch.compression",
        "torch.elastic",
        "torch.elastic.sampler",
        "torch.elastic.state",
        "torch.functions",
        "torch.mpi_ops",
        "torch.optimizer",
        "torch.sync_batch_norm",
    }
)

_METADATA = f"""\
Metadata-Version: 2.1
Name: horovod
Version: {HOROVOD_VERSION}+halay.{VERSION}
Summary: Halay {VERSION}, which stands in for Horovod in this process
"""
_PACKAGE = os.path.dirname(os.path.abspath(__file__))


class _Aliases:
    """A finder and a loader. It comes first, so an installed Horovod is never reached."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        top, _, part = name.partition(".")
        if top != "horovod":
            return None
        if not part:
            file = os.path.join(_PACKAGE, "_horovod.py")
            return importlib.util.spec_from_file_location(name, file, submodule_search_locations=[])
        if part in SHARED:
            return ModuleSpec(name, self, origin=f"halay.{part}")  # type: ignore[arg-type]
        if _missing.is_probe():
            return None
        # The next finder would load a second copy of a module that only Halay has.
        raise _missing.import_error(name)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = importlib.import_module(str(spec.origin))
        spec.loader_state = module.__spec__
        return module

    def exec_module(self, module: Any) -> None:
        module.__spec__ = module.__spec__.loader_state  # The import has put the alias's there.

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """Answers only who asks for Horovod by name, so that lists of packages stay true."""
        if context is None or (context.name or "").lower() != "horovod" or context.path != sys.path:
            return
        import importlib.metadata
        import pathlib

        class StandIn(importlib.metadata.Distribution):
            def read_text(self, filename: str) -> str | None:
                return _METADATA if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                return pathlib.Path(_PACKAGE).parent / path

        yield StandIn()


def install() -> None:
    if not any(isinstance(finder, _Aliases) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Aliases())
