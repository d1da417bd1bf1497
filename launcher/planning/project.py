"""Refuses to run a stored sweep's files when the user is working in a copy of their project."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from results.keys import flatten
from results.store.folder import SweepFolder
from results.store.records import Point
from workloads.registry import config_of, spec_of
from workloads.spec import BadInput


def require_same_project(folder: SweepFolder, points: Iterable[Point]) -> None:
    """Raise `BadInput` if a directory around the user or the folder has its own version of a point's file.

    A plan names its files in the directory where it was made. Running from there says that those are meant.
    """
    project, here = Path(folder.plan.directory), Path.cwd()
    if not folder.plan.directory or project.resolve() == here:
        return
    around = dict.fromkeys([*folder.path.resolve().parents, here, *here.parents])
    others = [directory for directory in around if not project.resolve().is_relative_to(directory)]
    for file in dict.fromkeys(file for point in points for file in _possible_files(point, project)):
        for other in others if file.is_relative_to(project) else ():
            name = file.relative_to(project)
            if _is_another_file(other / name, file):
                raise BadInput(
                    f"the sweep uses {name} in {project}, and {other} has a {name} of its own; start a new "
                    f"sweep to use that one, or run this command from {project} to go on with the first"
                )


def _possible_files(point: Point, project: Path) -> Iterator[Path]:
    """Every word of a point's config as a path, and the files that its modules would have."""
    config = config_of(point)
    directory = project / str(config.workload.get("directory") or ".")
    for value in flatten(point.config).values():
        for text in value if isinstance(value, list) else [value]:
            words = [text, *re.split(r"[\s=]+", text)] if isinstance(text, str) else []
            yield from (directory / word for word in words)
    modules = [(project, code.path.rpartition(".")[0]) for code in spec_of(config).user_code(config)]
    for root, module in [*modules, (directory, str(config.workload.get("module") or ""))]:
        if path := module.replace(".", "/"):
            yield from (root / name for name in (f"{path}.py", f"{path}/__init__.py", f"{path}/__main__.py"))


def _is_another_file(theirs: Path, ours: Path) -> bool:
    try:
        return theirs.is_file() and ours.is_file() and not theirs.samefile(ours)
    except OSError:  # a prompt may be too long for a file's name
        return False
