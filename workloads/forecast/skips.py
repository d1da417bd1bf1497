"""This module counts the steps that a step cache runs and skips, and picks a few of each to trace."""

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
from workloads.forecast.trace import abridge, cut_after
from workloads.runtime import machine
from workloads.runtime.failures import classify
from workloads.spec import locate

if TYPE_CHECKING:
    from workloads.diffusion.engine.denoise import Denoiser


@dataclass(frozen=True)
class Steps:
    """Steps counts a transformer's steps by kind. Their order does not matter, since steps do not overlap."""

    warming: int  # the warm-up steps, which always run
    run: int
    skipped: int

    def run_among_first(self, steps: int) -> int:
        """Estimate how many of the first `steps` run, as if the skips were evenly spread."""
        later = min(steps - self.warming, self.run + self.skipped)
        if later <= 0:
            return min(steps, self.warming)
        return self.warming + round(later * self.run / (self.run + self.skipped))

    def abridged(self, keys: CacheSchema, dense_steps: int) -> tuple[list[int], CacheSchema]:
        """Return how many real steps each traced step stands for, and cache keys that force those steps.

        No traced step stands for both one of the first `dense_steps` that run, and a later one.
        """
        filling = keys.order or 0  # an extrapolating cache keeps more at each of its first steps
        counts = _abridge(self.warming, filling) + _abridge(self.run, max(filling - self.warming, 0))
        dense, sparse = cut_after(counts, dense_steps)
        run = dense + sparse
        warming, _ = cut_after(run, self.warming)
        skipped = abridge(self.skipped)
        script = [False] * len(run) + [True] * len(skipped)
        return run + skipped, keys | {"warmup_steps": len(warming), SCRIPT: script}


def as_planned(denoiser: "Denoiser") -> list[Steps]:
    """Count the steps of a cache that decides by the step's number alone."""
    cache = _cache_of(denoiser)
    nothing = torch.empty(0)
    skipped = 0
    for phase in denoiser.phases:
        for cache.step in range(len(phase.steps)):
            skipped += cache.skips(nothing, nothing)
    return _share_out(denoiser, skipped)


def blocks_run(denoiser: "Denoiser", steps: list[Steps]) -> float:
    """Return the share of block calls that are not skipped."""
    return 1 - sum(counts.skipped for counts in steps) / denoiser.steps * _spared(denoiser)


def on_one_rank(config: PointConfig[Any], alone: Rank) -> list[Steps] | None:
    """Count the steps of a cache that decides by the data, or return None for any other cache.

    The count comes from a whole generation on one rank. Every layout skips the same steps.
    """
    if not is_adaptive(config.cache):
        return None
    whole = config | {"parallel": config.parallel | vars(Layout()), "n_gpus": 1}
    task = {key: value for key, value in whole.items() if key != "launcher"}
    return alone.shelf.get("skips", repr(task), partial(_generate, whole, alone, config.n_gpus > 1))


def _generate(config: PointConfig[Any], alone: Rank, split: bool) -> list[Steps]:
    machine.start_clean(alone.device, config.seed)
    try:
        workload = locate(config.workload.target)(config, alone)
        workload.run()
    except RuntimeError as error:
        if not split or classify(error, alone.index)[0] != Status.OOM:
            raise
        # The status `oom` would wrongly say that the layout itself does not fit.
        raise Unavailable(
            f"cache={config.cache.name} takes its skips from a one-rank run, which does not fit this device"
        ) from None
    denoiser = workload.denoiser
    skipped = (1 - denoiser.blocks_run) * denoiser.steps / (_spared(denoiser) or 1)
    return _share_out(denoiser, round(skipped))


def _share_out(denoiser: "Denoiser", skipped: int) -> list[Steps]:
    """Divide the skipped steps among a model's transformers. They cost the same, so any division serves."""
    found = []
    for phase in denoiser.phases:
        warming = min(len(phase.steps), denoiser.model.config.cache.warmup_steps or 0)
        skipped_here = min(skipped, len(phase.steps) - warming)
        found.append(Steps(warming, len(phase.steps) - warming - skipped_here, skipped_here))
        skipped -= skipped_here
    return found


def _spared(denoiser: "Denoiser") -> float:
    """Return the share of the blocks that a skipped step does not run."""
    return 1 - _cache_of(denoiser).PROBES / len(denoiser.model.blocks)


def _cache_of(denoiser: "Denoiser") -> Skipping:
    return cast(Skipping, new_cache(denoiser.model.config.cache, len(denoiser.model.blocks), denoiser.mesh))


def _abridge(steps: int, unlike: int) -> list[int]:
    """Return step counts as `abridge` does, but trace each of the first `unlike` steps separately."""
    return [1] * min(steps, unlike) + abridge(max(steps - unlike, 0))
