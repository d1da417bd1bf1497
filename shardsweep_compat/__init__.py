"""Keeps every released module and name importable after it has moved. `moved.py` is the table.

Each of our packages imports this first. It imports them only when an old name is used.
"""

import importlib
import pkgutil
import sys
from collections import defaultdict
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from shardsweep_compat.moved import MODULES, NAMES

_FORMER_NAMES: dict[str, dict[str, str]] = defaultdict(dict)  # by the module's present name
for _old, _new in NAMES.items():
    _module, _, _name = _old.rpartition(".")
    _FORMER_NAMES[MODULES.get(_module, _module)][_name] = _new


class _Alias:
    """Loads an old module name as the very module that it became, so that both share their state."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MODULES[module.__name__])


class _AsReleased(SourceFileLoader):
    """Loads a module as usual, then has it look up the names that it has lost."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        former = _FORMER_NAMES[module.__name__]

        def look_up(name: str) -> Any:
            if name not in former:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return pkgutil.resolve_name(former[name])

        vars(module)["__getattr__"] = look_up


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name in MODULES:
            return ModuleSpec(name, _Alias())  # type: ignore[arg-type]
        if name in _FORMER_NAMES and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _AsReleased(name, spec.origin)
            return spec
        return None


sys.meta_path.insert(0, _Finder())
