"""Sweep multi-GPU layouts from Python. docs/python.md has examples.

table = shardsweep.sweep("parallel=ulysses", "degree=1,2", out="sweeps/a")
table = shardsweep.load("sweeps/a")
best = shardsweep.pick("sweeps/a", max_latency=2.0)


pipe = shardsweep.parallelize(pipe, ulysses=2)
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from launcher import __version__
from results.errors import ShardsweepError

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["ShardsweepError", "__version__", "load", "parallelize", "pick", "sweep"]

_Path = str | os.PathLike[str]
_Pipeline = TypeVar("_Pipeline")


def sweep(
    *overrides: str, out: _Path | None = None, config_dir: _Path | Sequence[_Path] = (), verbose: bool = False
) -> "pd.DataFrame":
    """Run `shardsweep -m OVERRIDES...` and return its table, with the folder's path in `attrs["folder"]`.

    Raises `ShardsweepError` for bad input. A point that goes wrong is a row, not an error. With `verbose`,
    what the command would print goes to `sys.stdout`.
    """
    from launcher.child import run_sweep

    directories = [config_dir] if isinstance(config_dir, str | os.PathLike) else config_dir
    folder = None if out is None else os.fspath(out)
    return load(run_sweep(overrides, folder, [os.fspath(one) for one in directories], verbose))


def load(folder: _Path) -> "pd.DataFrame":
    """The table of a sweep folder, finished or not. Raises `ShardsweepError` if it is not one."""
    import results

    return results.load(folder)


def pick(
    *folders: _Path | Sequence[_Path],
    max_latency: float | str | None = None,
    max_memory: float | str | None = None,
    min_psnr: float | None = None,
    max_gpus: int | None = None,
    price: float | None = None,
    by: str | None = None,
) -> "pd.DataFrame":
    """The best row of each work within the limits, as `shardsweep pick` chooses it.

    Limits are in seconds and bytes, or text such as "500ms" and "40GB". A work with no row within them is
    absent from the table; `attrs["misses"]` has its title, with the nearest rows and the limits they broke.
    """
    from results.display import picks
    from results.ranking import pick as choosing
    from results.ranking.limits import Limits

    paths = [path for one in folders for path in ([one] if isinstance(one, str | os.PathLike) else one)]
    question = choosing.Question.read(Limits.read(max_latency, max_memory, min_psnr, max_gpus), by, price)
    found = choosing.pick(paths, question)
    table = picks.table(found, question)
    table.attrs["misses"] = {one.work.title: picks.misses(one) for one in found if not one.best}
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
    compile: bool = False,
    **others: object,
) -> _Pipeline:
    """Split a diffusers pipeline over torchrun's ranks, in place, and return it. See docs/deploying.md.

    Every rank calls this, and then the pipeline, with the same arguments. What cannot be honoured raises
    `ShardsweepError` on every rank.
    """
    from workloads.deploy.parallelize import parallelize

    return parallelize(
        pipe,
        ulysses=ulysses,
        ring=ring,
        tensor=tensor,
        cfg=cfg,
        fsdp=fsdp,
        vae=vae,
        cache=cache,
        quantize=quantize,
        compile=compile,
        **others,
    )
