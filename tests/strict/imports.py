"""Patches a module when it is first imported, so that a process that never needs it does not pay for it."""

import importlib.util
import sys


def after_import(name, patch):
    """Call `patch(module)` once the module called `name` has been imported."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _PatchingFinder(name, patch))


class _PatchingFinder:
    def __init__(self, name, patch):
        self._name = name
        self._patch = patch
        self._is_searching = False

    def find_spec(self, name, path, target=None):
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            self._patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec
