"""This module describes models, such as Wan2.2, that switch to a second transformer once the noise is low."""

from collections.abc import Iterable
from typing import Any

from workloads.config import ModelSpec

FIRST, SECOND = "transformer", "transformer_2"


def boundary(model: ModelSpec) -> float | None:
    """Return the share of the training timesteps below which the second transformer runs, if there is one."""
    return (model.pipeline or {}).get("boundary_ratio")


def transformers(model: ModelSpec) -> tuple[str, ...]:
    """Return the transformers' names in the order in which they run. All share `model.transformer`."""
    return (FIRST,) if boundary(model) is None else (FIRST, SECOND)


def steps_of_each(model: ModelSpec, timesteps: Iterable[Any]) -> list[range]:
    """Return the range of steps that each transformer runs."""
    times = list(timesteps)
    ratio = boundary(model)
    if ratio is None:
        return [range(len(times))]
    lowest = ratio * model.scheduler.get("num_train_timesteps", 1000)
    change = sum(bool(time >= lowest) for time in times)
    return [range(change), range(change, len(times))]
