"""Imported before the library, which under another torch would fail to load, or crash."""

from halay._torch_version import require_own_torch

require_own_torch()
