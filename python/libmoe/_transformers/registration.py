"""Adds "libmoe" to transformers' experts implementations, whichever package is imported first.

Importing transformers' registry takes seconds, so `import libmoe` waits for someone else to do it.
"""

import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from .assembly import watch_assembly
from .experts import experts_forward
from .interface import NAME

_REGISTRIES = {
    "transformers.integrations.moe": "ExpertsInterface",
    "transformers.integrations.finegrained_fp8": "FP8ExpertsInterface",
}


def _register(module: ModuleType) -> None:
    if registry := getattr(module, _REGISTRIES[module.__name__], None):  # older versions have none
        registry.register(NAME, experts_forward)
        watch_assembly()


class _RegistryFinder(MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path, target) if fullname in _REGISTRIES else None
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register(module)

        loader.exec_module = execute_and_register
        return spec


def register_when_imported() -> None:
    for name in _REGISTRIES.keys() & sys.modules.keys():
        _register(sys.modules[name])
    sys.meta_path.insert(0, _RegistryFinder())
