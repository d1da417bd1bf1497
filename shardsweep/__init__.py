"""This package is the public interface for sweeping multi-GPU layouts from Python.

table = shardsweep.sweep("parallel=ulysses", "degree=1,2", out="sweeps/a")
table = shardsweep.load("sweeps/a")
best = shardsweep.pick("sweeps/a", max_latency=2.0)
pipe = shardsweep.parallelize(pipe, ulysses=2)
"""

import functools
import importlib
import importlib.machinery
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

# ruff: noqa: F401
if TYPE_CHECKING:
    import pandas as pd

    from launcher import __version__
    from parallel.rules import Limits
    from parallel.tensor import Column, Norm, Row
    from results.errors import ShardsweepError
    from results.store.traits import Key, Kind, Rate
    from workloads.base import Unavailable, Workload, Wrong
    from workloads.config import INCIDENTAL, LOSSY, METHOD, TIMING, WORK
    from workloads.diffusion import layers, text
    from workloads.diffusion.adapter import Adapter
    from workloads.diffusion.geometry import Geometry
    from workloads.diffusion.joint import Joint, Packed
    from workloads.diffusion.video import Video
    from workloads.spec import BadInput, Task, WorkloadSpec

# Each name is imported when it is first used, since many of them need torch.
_NAMES_BY_MODULE = {
    "launcher": ["__version__"],
    "parallel.rules": ["Limits"],
    "parallel.tensor": ["Column", "Norm", "Row"],
    "results.errors": ["ShardsweepError"],
    "results.store.traits": ["Key", "Kind", "Rate"],
    "workloads.base": ["Unavailable", "Workload", "Wrong"],
    "workloads.config": ["INCIDENTAL", "LOSSY", "METHOD", "TIMING", "WORK"],
    "workloads.diffusion": ["layers", "text"],
    "workloads.diffusion.adapter": ["Adapter"],
    "workloads.diffusion.geometry": ["Geometry"],
    "workloads.diffusion.joint": ["Joint", "Packed"],
    "workloads.diffusion.video": ["Video"],
    "workloads.spec": ["BadInput", "Task", "WorkloadSpec"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = ["load", "parallelize", "pick", "sweep", *_MODULE_OF]

_RUNTIME_PACKAGES = ("workloads", "parallel", "results")

_Path = str | os.PathLike[str]
_Pipeline = TypeVar("_Pipeline")


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'shardsweep' has no attribute {name!r}")
    package = _MODULE_OF[name].partition(".")[0]
    _require_unshadowed(*(_RUNTIME_PACKAGES if package == "workloads" else [package]))
    # This acts as `from MODULE import NAME`, which also finds a submodule.
    return getattr(importlib.__import__(_MODULE_OF[name], fromlist=[name]), name)


def __dir__() -> list[str]:
    return __all__


def _require_unshadowed(*packages: str) -> None:
    """Raise `ImportError` if Python finds a module of the user's under the name of one of these packages."""
    root = Path(__file__).resolve().parents[1]
    for package in packages:
        if package in sys.modules:
            found = getattr(sys.modules[package], "__file__", None) or repr(sys.modules[package])
        else:
            found = getattr(importlib.machinery.PathFinder.find_spec(package), "origin", None)
        if found and Path(found).resolve() != (root / package / "__init__.py").resolve():
            theirs = found.removesuffix("__init__.py")
            raise ImportError(f"{theirs} shadows shardsweep's own package {package!r}; give it another name")


def _main() -> int:
    """Run the `shardsweep` command."""
    try:
        _require_unshadowed("launcher", *_RUNTIME_PACKAGES)
    except ImportError as error:
        print(f"error: {error}, or take its folder off PYTHONPATH", file=sys.stderr)
        return 2
    from launcher.cli import main

    return main()


def sweep(
    *overrides: str, out: _Path | None = None, config_dir: _Path | Sequence[_Path] = (), verbose: bool = False
) -> "pd.DataFrame":
    """Run `shardsweep -m OVERRIDES...` and return its table, with the folder's path in `attrs["folder"]`.

    Raise `ShardsweepError` for bad input. A point that goes wrong is a row, not an error. With `verbose`,
    what the command would print goes to `sys.stdout`.
    """
    _require_unshadowed("launcher", "results")
    from launcher.child import run_sweep

    directories = [os.fspath(directory) for directory in _paths([config_dir])]
    folder = None if out is None else os.fspath(out)
    return load(run_sweep(overrides, folder, directories, verbose))


def load(*folders: _Path | Iterable[_Path]) -> "pd.DataFrame":
    """Return the rows of one or more sweep folders, finished or not, as one typed table.

    `attrs["settings"]`, `attrs["results"]` and `attrs["origins"]` list the columns of each role. A folder
    that is damaged or unfinished is named in `attrs["problems"]`, and among several also in a warning.
    Raise `ShardsweepError` if no folder can be read.
    """
    _require_unshadowed("results")
    import results

    return results.load(*_paths(folders))


def _paths(arguments: Iterable[_Path | Iterable[_Path]]) -> list[_Path]:
    """Return the paths in a function's arguments, each of which is a path or a collection of paths."""
    paths: list[_Path] = []
    for argument in arguments:
        paths += [argument] if isinstance(argument, str | os.PathLike) else argument
    return paths


def pick(
    *folders: _Path | Sequence[_Path],
    max_latency: float | str | None = None,
    max_memory: float | str | None = None,
    min_psnr: float | None = None,
    max_gpus: int | None = None,
    min: Mapping[str, float | str] | None = None,
    max: Mapping[str, float | str] | None = None,
    price: float | str | Mapping[str, float] | None = None,
    by: str | None = None,
    across: str | Sequence[str] = (),
    target: str | None = None,
) -> "pd.DataFrame":
    """Return the best row of each task within the limits, as `shardsweep pick` chooses it.

    Limits are in seconds and bytes, or text such as "500ms" and "40GB". A task with no row within them is
    absent from the table; `attrs["misses"]` has its title, with the nearest rows and the limits they broke.
    `min` and `max` give limits by column, and `target` is the command's `--for`.
    """
    _require_unshadowed("launcher", *_RUNTIME_PACKAGES)
    from launcher.export.targets import pick_for_target
    from results.display import picks
    from results.ranking.limits import Limits
    from results.ranking.pick import Question

    paths = _paths(folders)
    minima = [f"{column}={value}" for column, value in (min or {}).items()]
    maxima = [f"{column}={value}" for column, value in (max or {}).items()]
    limits = Limits.read(max_latency, max_memory, min_psnr, max_gpus, minima, maxima)
    question = Question.read(limits, by, price, [across] if isinstance(across, str) else across)
    found = pick_for_target(paths, question, target)
    table = picks.table(found, question)
    table.attrs["misses"] = {answer.task.title: picks.misses(answer) for answer in found if not answer.best}
    return table


def parallelize(
    pipe: _Pipeline,
    *,
    ulysses: int = 1,
    ring: int = 1,
    tensor: int = 1,
    cfg: int = 1,
    fsdp: bool = False,
    vae: bool = False,
    cache: str | dict[str, object] | None = None,
    quantize: str | None = None,
    sparsity: str | dict[str, object] | None = None,
    offload: float = 0,
    compile: bool = False,
    adapter: "type[Adapter] | None" = None,
    recipe: _Path | None = None,
    **others: object,
) -> _Pipeline:
    """Split a diffusers pipeline over torchrun's ranks, in place, and return it. See docs/deploying.md.

    Every rank calls this, and then the pipeline, with the same arguments. What cannot be honoured raises
    `ShardsweepError` on every rank. `recipe` is a file that `tune` wrote, in place of the other arguments.
    """
    _require_unshadowed(*_RUNTIME_PACKAGES)
    from workloads.deploy import from_recipe
    from workloads.deploy.parallelize import parallelize

    split: Any = parallelize if recipe is None else functools.partial(from_recipe.parallelize, recipe)
    return split(
        pipe,
        ulysses=ulysses,
        ring=ring,
        tensor=tensor,
        cfg=cfg,
        fsdp=fsdp,
        vae=vae,
        cache=cache,
        quantize=quantize,
        sparsity=sparsity,
        offload=offload,
        compile=compile,
        adapter=adapter,
        **others,
    )
