"""What pip and uv call to build Halay (PEP 517).

scikit-build-core does the building. This tells it which torch to build for, which libraries to
take from PyPI, and which GPUs get kernels.
"""

import contextlib
from collections.abc import Callable

from scikit_build_core import build as scikit
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from halay_build import cuda, libraries
from halay_build.target import Settings, Target, find_target

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def _requirements(target: Target) -> list[str]:
    return libraries.requirements(target) + cuda.plan(target).requirements


def _build(
    build: Callable[[str, Settings, str | None], str],
    folder: str,
    settings: Settings,
    metadata: str | None,
) -> str:
    target = find_target(settings)
    gpus = cuda.plan(target)
    defines = {
        "HALAY_PYTHON_TORCH": str(target.torch),
        "HALAY_PYTHON_TORCH_VERSION": target.torch_version,
        "HALAY_PYTHON_PREFIX": str(target.prefix),
        **libraries.defines(target),
        **gpus.defines,
    }
    news = f"halay: building for torch {target.torch_version}, {gpus.summary}."
    print(news, flush=True)
    # Installers show a build's output only if it fails.
    with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
        print(f"\n{news} This takes a few minutes.", file=terminal)
    own: Settings = {f"cmake.define.{name}": value for name, value in defines.items()}
    return build(folder, own | settings, metadata)


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    own = _requirements(find_target(config_settings or {}))
    return [*scikit.get_requires_for_build_wheel(config_settings), *own]


def get_requires_for_build_editable(config_settings: Settings | None = None) -> list[str]:
    own = _requirements(find_target(config_settings or {}))
    return [*scikit.get_requires_for_build_editable(config_settings), *own]


def build_wheel(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    return _build(scikit.build_wheel, wheel_directory, config_settings or {}, metadata_directory)


def build_editable(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    return _build(scikit.build_editable, wheel_directory, config_settings or {}, metadata_directory)
