"""This module fingerprints the code that a rank runs: shardsweep's, and the user's with its imports.

A running rank keeps a module even if its file is edited, so a module's source is noted when it is imported. A
script is a new process at each run, so its sources are read from disk. The module imports no torch.
"""

import ast
import hashlib
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

from results.store.code import combined

_ROOT = Path(__file__).resolve().parents[2]
_PACKAGES = ("parallel", "workloads")  # the parts of shardsweep that ranks run
_REST_OF_OURS = ("shardsweep", "launcher", "results")  # in a checkout, these lie outside site-packages
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


@dataclass(frozen=True)
class _Source:
    name: str  # its path from where imports start, which is the same wherever the project lies
    text: bytes


class Imports:
    """Imports notes the source of each module that this process imports from now on, except libraries."""

    def __init__(self) -> None:
        files = sorted(file for package in _PACKAGES for file in (_ROOT / package).rglob("*.py"))
        self._ours = {file: _read(file) for file in files}
        self._versions = {digest(b"".join(self._ours.values()))}
        self._declared: set[str] = set()
        self._sources: dict[str, _Source] = {}
        sys.meta_path.insert(0, self)

    def declare(self, modules: Iterable[str]) -> None:
        """Note these modules' packages even if they are installed among the libraries."""
        self._declared |= {module.partition(".")[0] for module in modules}

    def code(self, modules: Iterable[str]) -> dict[str, str]:
        """Return the fingerprints of shardsweep, and of these modules and their imports as loaded."""
        ours = combined({"shardsweep": version} for version in self._versions)
        return ours | _fingerprints(modules, self._sources.get)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find a module through the later import hooks, and note its source. Python calls this."""
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                if spec.has_location and spec.origin:
                    self._note(name, Path(spec.origin))
                return spec
        return None

    def _note(self, module: str, file: Path) -> None:
        package = module.partition(".")[0]
        if package in _PACKAGES:
            text = _read(file)
            if text != self._ours.get(file.resolve()):  # edited since this process began
                self._versions.add(digest(text))
            return
        is_users = package in self._declared or not (package in _REST_OF_OURS or _is_library(file))
        if is_users and module not in sys.modules:
            self._sources[module] = _source(module, file)


def of_script(path: str, directory: str, pythonpath: str) -> dict[str, str]:
    """Return the fingerprints of a script, and of the user's modules that it would import if it ran now."""
    script = Path(path)
    main = _Source(script.name, _read(script))
    find = _finder(script.resolve().parent, directory, pythonpath)
    return _fingerprints(["__main__"], lambda module: main if module == "__main__" else find(module))


def of_module(module: str, directory: str, pythonpath: str) -> dict[str, str]:
    """Return the fingerprints of a module for `python -m`, and of the user's modules that it imports."""
    return _fingerprints([f"{module}.__main__"], _finder(Path(directory), directory, pythonpath))


def _finder(first: Path, directory: str, pythonpath: str) -> Callable[[str], _Source | None]:
    """Return a function that finds a user's module as a process would whose `sys.path` starts at `first`."""
    given = [Path(directory, entry) for entry in pythonpath.split(os.pathsep) if entry]
    roots = [root for root in (first, *given, *map(Path, sys.path)) if not _is_library(root)]

    def find(module: str) -> _Source | None:
        stem = module.replace(".", "/").lstrip("/")
        files = (root / name for root in roots for name in (f"{stem}/__init__.py", f"{stem}.py"))
        return next((_source(module, file) for file in files if os.path.isfile(file)), None)  # noqa: PTH113

    return find


def _fingerprints(modules: Iterable[str], find: Callable[[str], _Source | None]) -> dict[str, str]:
    """Return the digests of the modules that `find` knows, of their packages, and of all that they import."""
    found = {}
    seen = {""}
    waiting = list(modules)
    while waiting:
        module = waiting.pop()
        if module in seen:
            continue
        seen.add(module)
        waiting.append(module.rpartition(".")[0])
        if source := find(module):
            found[source.name] = digest(source.text)
            waiting += _imported_by(source)
    return dict(sorted(found.items()))


@cache
def _imported_by(source: _Source) -> list[str]:
    """Return the names in a source's import statements. A syntax error is left for its run to report."""
    package = source.name.rpartition("/")[0].replace("/", ".")
    names: list[str] = []
    with suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(source.text)):
            names += _names(node, package)
    return names


def _names(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        with suppress(ImportError):  # a relative import with no package above it
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _source(module: str, file: Path) -> _Source:
    depth = module.count(".") + 1 + (file.stem == "__init__")
    return _Source("/".join(file.parts[-depth:]), _read(file))


def _is_library(path: Path) -> bool:
    return any(map(path.is_relative_to, _LIBRARIES))


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError:  # the process that runs the file reports the error
        return b""


def digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:12]
