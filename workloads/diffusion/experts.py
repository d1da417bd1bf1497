"""Models that change transformer within a run, once the noise is low. No torch."""

from collections.abc import Iterable
from typing import Any

from workloads.config import ModelSpec

FIRST, SECOND = "transformer", "transformer_2"


def boundary(model: ModelSpec) -> float | None:
    """The share of the training timesteps below which the second transformer runs."""
    return (model.pipeline or {}).get("boundary_ratio")


def transformers(model: ModelSpec) -> tuple[str, ...]:
    """Their names in a pipeline, in the order in which they run. All have `model.transformer` as config."""
    return (FIRST,) if boundary(model) is None else (FIRST, SECOND)


def steps_of_each(model: ModelSpec, timesteps: Iterable[Any]) -> list[range]:
    times = list(timesteps)
    if (ratio := boundary(model)) is None:
        return [range(len(times))]
    lowest = ratio * model.scheduler.get("num_train_timesteps", 1000)
    change = sum(bool(time >= lowest) for time in times)
    return [range(change), range(change, len(times))]
