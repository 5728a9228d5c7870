"""Keeps the garbage collector away from torch's modules in each Python process of the tests.

It would walk their half a million objects as they are imported, and several times at exit, which
takes a third of a short rank's time. But what exists by then, such as the script's globals, may
never be destroyed. So the tests of how a rank ends set HALAY_TEST_PLAIN_PYTHON.
"""

import gc
import importlib.machinery
import os
import sys


class FreezingFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in ("torch", "torch._dynamo"):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is None:
            return None
        load = spec.loader.exec_module

        def load_and_freeze(module):
            was_enabled = gc.isenabled()
            gc.disable()
            load(module)
            gc.freeze()
            if was_enabled:
                gc.enable()

        spec.loader.exec_module = load_and_freeze
        return spec


if "HALAY_TEST_PLAIN_PYTHON" not in os.environ:
    # Behind the finders of `python -m halay`, which it would otherwise hide.
    sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), FreezingFinder)
