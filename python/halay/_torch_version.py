"""Refuses another torch than the one that the library was built for."""

import torch

from halay._build import TORCH_VERSION

if str(torch.__version__) != TORCH_VERSION:
    raise ImportError(
        f"Halay was built for torch {TORCH_VERSION}, but this is torch {torch.__version__}. "
        "Build it again in this environment:\n"
        "    pip install --force-reinstall --no-deps --no-cache-dir SOURCE\n"
        "where SOURCE is Halay's folder or git URL, and no wheel."
    )
