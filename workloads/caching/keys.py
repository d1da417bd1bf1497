"""This module checks the keys of `cache`, and says which layouts a cache rules out. It imports no torch."""

from dataclasses import dataclass, replace

from parallel.layout import Axis
from parallel.rules import Limits
from workloads.config import CacheSchema
from workloads.spec import BadInput, Config, require_at_least, require_one_of

_LEAST = {"interval": 1, "order": 0, "threshold": 0, "warmup_steps": 1}
_MOST_ORDER = 4  # each order keeps one more activation, and a higher polynomial swings wildly

# No user sets this key. A forecast, whose ranks compute on noise, lists under it whether each step skips.
SCRIPT = "script"


@dataclass(frozen=True)
class Method:
    target: str  # its `Cache` class
    defaults: Config  # of the keys that it takes
    adaptive: bool = False  # whether the data decide which steps are skipped


METHODS = {
    "none": Method("workloads.caching.cache.Cache", {}),
    "interval": Method("workloads.caching.interval.Interval", {"interval": 2, "warmup_steps": 3}),
    "taylor": Method("workloads.caching.taylor.Taylor", {"interval": 3, "order": 1, "warmup_steps": 3}),
    "first_block": Method(
        "workloads.caching.first_block.FirstBlock", {"threshold": 0.1, "warmup_steps": 1}, adaptive=True
    ),
}


def settled(given: CacheSchema) -> CacheSchema:
    """Check the keys of `cache`, and return them with the method's defaults."""
    require_one_of("cache", given.name, METHODS)
    for key, least in _LEAST.items():
        require_at_least({"cache": {key: given.get(key)}}, least, f"cache.{key}")
    if (given.order or 0) > _MOST_ORDER:
        raise BadInput(f"cache.order={given.order} is out of range: it must be 0 to {_MOST_ORDER}")
    return given.with_only(METHODS[given.name].defaults)


def is_adaptive(keys: CacheSchema) -> bool:
    return METHODS[keys.name].adaptive


def narrowed(limits: Limits, keys: CacheSchema) -> Limits:
    """Return a task's limits under this cache."""
    if not keys.on:
        return limits
    stale = (
        f"a lossy layout attends to the last step's keys, and a step that cache={keys.name} skips has none"
    )
    stages = (
        f"cache={keys.name} decides within the first stage, after the others have had to expect its result"
    )
    ruled_out = ((Axis.PIPEFUSION, stages),) if is_adaptive(keys) else ()
    return replace(limits, without_stale=stale, ruled_out=limits.ruled_out + ruled_out)


def warnings(keys: CacheSchema, blocks_run: float) -> list[str]:
    """Return a warning if the cache did nothing, so that any gain in time is noise."""
    return [f"cache={keys.name} skipped no block"] if keys.on and blocks_run == 1 else []
