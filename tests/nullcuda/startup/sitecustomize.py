"""Python imports this at the start of every process on the null driver.

It patches each module as it is imported, and imports none of them itself: a program may set
variables before it imports torch, or check that it never does.
"""

import importlib.util
import sys

from nullcuda_patches import PATCHES


class PatchingFinder:
    def __init__(self):
        self.being_found = set()

    def find_spec(self, name, path=None, target=None):
        if name not in PATCHES or name in self.being_found:
            return None
        self.being_found.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.being_found.remove(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module):
                execute(module)
                PATCHES[name](module)

            spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, PatchingFinder())
