"""`python -m halay` puts this folder on PYTHONPATH, so every Python process runs this first."""

import importlib.machinery
import importlib.util
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]

# A script may also start a Python of another environment.
if importlib.util.find_spec("halay") is not None:
    from halay import _redirect

    _redirect.install()

# The module of this name that would have run otherwise.
_spec = importlib.machinery.PathFinder.find_spec(__name__)
if _spec is not None and _spec.loader is not None:
    sys.modules[__name__] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[__name__])
