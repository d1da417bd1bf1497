"""What lasts for one call of a pipeline. For step caches, its steps and guidance branches are told apart."""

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
    """One call of a pipeline."""

    has_callback: bool = False  # on any rank
    checksums: Checksums = field(default_factory=Checksums)
    refreshed: set[Any] = field(default_factory=set)  # the transformers that were checked for alterations


class Passes:
    """A cache for each pass that a pipeline's transformers make in a step, for the length of one call."""

    def __init__(self, settings: CacheSchema, mesh: Mesh) -> None:
        self._keys, self._mesh = settings, mesh
        self._caches: dict[Hashable, Cache] | None = None
        self._inputs: list[Tensor] = []
        self._branch = 0
        self.call: Call | None = None

    @contextmanager
    def generation(self, pipe: Any) -> Iterator[Call]:
        """Afterwards `pipe.blocks_run` is the share of block calls that ran."""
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
        """None outside a call. A pass on the same latent and timestep as the last is the next branch."""
        if self._caches is None:
            return None
        same = self._inputs and latent.equal(self._inputs[0]) and timestep.equal(self._inputs[1])
        self._branch, self._inputs = self._branch + 1 if same else 0, [latent.clone(), timestep.clone()]
        if (key := (net, self._branch, latent.shape)) not in self._caches:
            self._caches[key] = new_cache(self._keys, blocks, self._mesh)
        return self._caches[key]


def read_keys(cache: object) -> CacheSchema:
    """`parallelize`'s argument: a method's name, or the keys of `cache` as a dict."""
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
    """The results for the last two sets of arguments, one for each CFG branch.

    Comparing values would wait for the device. So a tensor counts as the same while it is the same object
    and has not been written to.
    """

    def __init__(self) -> None:
        self._kept: deque[tuple[object, list[Any], T]] = deque(maxlen=2)

    def get(self, key: Hashable, arguments: Mapping[str, Any], make: Callable[[], T]) -> T:
        leaves = tree_leaves(arguments)  # kept with the result, so that no other tensor takes their ids
        marks = key, [*arguments], [(id(x), version(x)) if isinstance(x, Tensor) else x for x in leaves]
        if any(isinstance(x, Tensor) and version(x) is None for x in leaves):
            return make()
        for known, _, result in self._kept:
            if known == marks:
                return result
        self._kept.append((marks, leaves, result := make()))
        return result
