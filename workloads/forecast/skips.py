"""How many steps a step cache runs and skips, and the few that stand for them in a trace."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch

from parallel.layout import Layout
from results.store.records import Status
from workloads.base import Rank, Unavailable
from workloads.caching.cache import Skipping, new_cache
from workloads.caching.keys import SCRIPT, is_adaptive
from workloads.config import CacheSchema, PointConfig
from workloads.forecast.trace import abridge
from workloads.runtime import machine
from workloads.runtime.failures import classify
from workloads.spec import locate

if TYPE_CHECKING:
    from workloads.diffusion.engine.denoise import Denoiser


@dataclass(frozen=True)
class Steps:
    """One transformer's steps by what they do. Their order costs nothing, as none overlaps the next."""

    warming: int  # these run with no question asked
    run: int
    skipped: int

    def abridged(self, keys: CacheSchema) -> tuple[list[int], CacheSchema]:
        """How many steps each traced one stands for, and the keys under which a cache takes just those."""
        filling = keys.order or 0  # an extrapolating cache keeps more at each of its first steps
        warming = _abridge(self.warming, filling)
        run = warming + _abridge(self.run, max(filling - self.warming, 0))
        skipped = abridge(self.skipped)
        script = [False] * len(run) + [True] * len(skipped)
        return run + skipped, keys | {"warmup_steps": len(warming), SCRIPT: script}


def as_planned(denoiser: "Denoiser") -> list[Steps]:
    """For a cache that decides by the step's number alone."""
    cache, nothing, skipped = _cache_of(denoiser), torch.empty(0), 0
    for phase in denoiser.phases:
        for cache.step in range(len(phase.steps)):
            skipped += cache.skips(nothing, nothing)
    return _share_out(denoiser, skipped)


def blocks_run(denoiser: "Denoiser", steps: list[Steps]) -> float:
    """The share of block calls that run."""
    return 1 - sum(one.skipped for one in steps) / denoiser.steps * _spared(denoiser)


def on_one_rank(config: PointConfig[Any], alone: Rank) -> list[Steps] | None:
    """For a cache that decides by the data: what it does in a whole generation, which any layout repeats."""
    if not is_adaptive(config.cache):
        return None
    whole = config | {"parallel": config.parallel | vars(Layout()), "n_gpus": 1}
    work = {key: value for key, value in whole.items() if key != "launcher"}
    return alone.shelf.get("skips", repr(work), partial(_generate, whole, alone, config.n_gpus > 1))


def _generate(config: PointConfig[Any], alone: Rank, split: bool) -> list[Steps]:
    machine.start_clean(alone.device, config.seed)
    try:
        workload = locate(config.workload.target)(config, alone)
        workload.run()
    except RuntimeError as error:
        if not split or classify(error, alone.index)[0] != Status.OOM:
            raise
        # Not an `oom`, which would say that the layout does not fit.
        raise Unavailable(
            f"cache={config.cache.name} takes its skips from a one-rank run, which does not fit this device"
        ) from None
    denoiser = workload.denoiser
    skipped = (1 - denoiser.blocks_run) * denoiser.steps / (_spared(denoiser) or 1)
    return _share_out(denoiser, round(skipped))


def _share_out(denoiser: "Denoiser", skipped: int) -> list[Steps]:
    """Among a model's transformers. They are alike, so it does not matter which of them skips."""
    found = []
    for phase in denoiser.phases:
        warming = min(len(phase.steps), denoiser.model.config.cache.warmup_steps or 0)
        own = min(skipped, len(phase.steps) - warming)
        found.append(Steps(warming, len(phase.steps) - warming - own, own))
        skipped -= own
    return found


def _spared(denoiser: "Denoiser") -> float:
    """The share of the blocks that a skipped step does not run."""
    return 1 - _cache_of(denoiser).PROBES / len(denoiser.model.blocks)


def _cache_of(denoiser: "Denoiser") -> Skipping:
    return cast(Skipping, new_cache(denoiser.model.config.cache, len(denoiser.model.blocks), denoiser.mesh))


def _abridge(steps: int, unlike: int) -> list[int]:
    """As `abridge`, but the first few stand for themselves only."""
    return [1] * min(steps, unlike) + abridge(max(steps - unlike, 0))
