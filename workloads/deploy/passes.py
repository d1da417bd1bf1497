"""This module keeps the state that lasts for one call of a pipeline: step caches and projected prompts."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgspec
from torch import Tensor

from parallel.mesh import Mesh
from parallel.torch_internals import tree_leaves, version
from workloads.caching import keys
from workloads.caching.cache import Cache, new_cache
from workloads.config import CacheSchema
from workloads.deploy.checksums import Checksums
from workloads.spec import BadInput

T = TypeVar("T")


@dataclass(eq=False)
class Call:
    """A Call holds what is known about the pipeline call that is in progress."""

    has_callback: bool = False  # on any rank
    checksums: Checksums = field(default_factory=Checksums)
    refreshed: set[Any] = field(default_factory=set)  # the transformers that were checked for alterations


class Passes:
    """Passes keeps a step cache for each forward pass that a step makes, such as each guidance branch."""

    def __init__(self, settings: CacheSchema, mesh: Mesh) -> None:
        self._keys, self._mesh = settings, mesh
        self._caches: dict[Hashable, Cache] | None = None
        self._inputs: list[Tensor] = []
        self._branch = 0
        self.call: Call | None = None

    @contextmanager
    def generation(self, pipe: Any) -> Iterator[Call]:
        """Wrap one call of the pipeline.

        With a cache, set `pipe.blocks_run` to the share of blocks that ran.
        """
        caches: dict[Hashable, Cache] = {}
        self._caches = caches if self._keys.on else None
        self.call = Call()
        try:
            yield self.call
        finally:
            self._caches, self._inputs, self.call = None, [], None
        if caches:
            due = sum(cache.blocks_due for cache in caches.values())
            pipe.blocks_run = sum(cache.blocks_run for cache in caches.values()) / due

    def cache_for(self, net: Any, blocks: int, latent: Tensor, timestep: Tensor) -> Cache | None:
        """Return the step cache for this forward pass, or None if caching is off or no call is in progress.

        A pass with the same latent and timestep as the last one is taken for the next guidance branch.
        """
        if self._caches is None:
            return None
        same_step = self._inputs and latent.equal(self._inputs[0]) and timestep.equal(self._inputs[1])
        self._branch = self._branch + 1 if same_step else 0
        self._inputs = [latent.clone(), timestep.clone()]
        key = net, self._branch, latent.shape
        if key not in self._caches:
            self._caches[key] = new_cache(self._keys, blocks, self._mesh)
        return self._caches[key]


def read_keys(cache: object) -> CacheSchema:
    """Check the `cache` argument of `parallelize`, a method's name or a dict of keys, and return its keys."""
    given = {"name": cache or "none"} if cache is None or isinstance(cache, str) else cache
    if not isinstance(given, Mapping) or "name" not in given:
        raise BadInput(
            f'cache={cache!r} must be a name, or a dict such as {{"name": "taylor", "interval": 3}}'
        )
    for key, value in given.items():
        if key not in CacheSchema.FIELDS:
            raise BadInput(f"cache has no key {key}; it has {', '.join(CacheSchema.FIELDS)}")
        try:
            msgspec.convert(value, CacheSchema.FIELDS[key].type | None)
        except msgspec.ValidationError as error:
            raise BadInput(f"cache's {key}={value!r}: {error}") from None
    settled = keys.settled(CacheSchema.of(given))
    if unused := [key for key, value in given.items() if value is not None and settled[key] is None]:
        raise BadInput(f"cache={settled.name} takes no {unused[0]}")
    return settled


class Memo(Generic[T]):
    """A Memo keeps the results for the last two sets of arguments, which are the two guidance branches.

    Comparing values would wait for the device. So a tensor counts as the same while it is the same object
    and has not been written to.
    """

    def __init__(self) -> None:
        self._kept: deque[tuple[object, list[Any], T]] = deque(maxlen=2)

    def get(self, key: Hashable, arguments: Mapping[str, Any], make: Callable[[], T]) -> T:
        """Return the kept result for this key and these arguments, or call `make` and keep its result."""
        leaves = tree_leaves(arguments)  # kept with the result, so that no other tensor takes their ids
        if any(isinstance(x, Tensor) and version(x) is None for x in leaves):
            return make()  # an inference tensor does not count its writes
        identities = [(id(x), version(x)) if isinstance(x, Tensor) else x for x in leaves]
        signature = key, list(arguments), identities
        for known, _, result in self._kept:
            if known == signature:
                return result
        result = make()
        self._kept.append((signature, leaves, result))
        return result
