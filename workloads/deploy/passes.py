"""This module keeps the state that lasts for one call of a pipeline: step caches and projected prompts."""

import copy
import statistics
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgspec
import torch
from torch import Tensor

from parallel.comm import Group
from parallel.mesh import Mesh
from parallel.torch_internals import tree_leaves, version
from results.store.records import EMULATED
from workloads.caching.cache import Cache, new_cache
from workloads.config import CacheSchema, MethodSchema
from workloads.deploy.branches import Branches
from workloads.deploy.checksums import Checksums
from workloads.deploy.peers import Peers
from workloads.lossy import WithinStep
from workloads.spec import BadInput

T = TypeVar("T")
M = TypeVar("M", bound=MethodSchema)


@dataclass(eq=False)
class Call:
    """A Call holds what is known about the pipeline call that is in progress."""

    has_callback: bool = False  # on any rank
    checksums: Checksums = field(default_factory=Checksums)
    refreshed: set[Any] = field(default_factory=set)  # the transformers that were checked for alterations
    step: int = -1
    branch: int = 0
    last_inputs: list[Tensor] = field(default_factory=list)  # the latent and the timestep
    caches: dict[Hashable, Cache] = field(default_factory=dict)
    attention_kept: dict[int, float] = field(default_factory=dict)  # by step
    attention_backend: str = ""


class Passes:
    """Passes follows a call's steps, and keeps a step cache for each guidance branch's forward pass."""

    def __init__(self, cache: CacheSchema, methods: WithinStep, mesh: Mesh, peers: Peers) -> None:
        self._keys, self.methods, self._mesh, self._peers = cache, methods, mesh, peers
        self.branches = Branches(mesh.cfg, peers)
        self.call: Call | None = None

    @contextmanager
    def generation(self, pipe: Any) -> Iterator[Call]:
        """Wrap one call of the pipeline, and record on it what the lossy methods did."""
        self.call = call = Call()
        try:
            with self.branches.generation():
                yield call
        finally:
            self.call = None
            blocks = [(cache.blocks_run, cache.blocks_due) for cache in call.caches.values()]
            call.caches, call.last_inputs = {}, []  # a `Memo` keeps the call, and should not keep these
        if self._mesh.cfg.size > 1:
            blocks = self._join_halves(call, blocks)
        if blocks:
            pipe.blocks_run = sum(run for run, _ in blocks) / sum(due for _, due in blocks)
        if call.attention_kept and (self.methods.sparsity.on or self.methods.rounds_attention):
            self._report_attention(pipe, call)

    def _join_halves(self, call: Call, blocks: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Add the other half's passes to the call's records, and return each cache's blocks run and due."""
        ranks = self._peers.exchange("counting blocks", (blocks, call.attention_kept, call.attention_backend))
        for _, kept, backend in ranks:
            call.attention_kept |= kept
            call.attention_backend = backend or call.attention_backend
        # Every rank has every cache, and one that only the other half used has counted nothing.
        return [max(counts) for counts in zip(*(counted for counted, _, _ in ranks), strict=True)]

    def _report_attention(self, pipe: Any, call: Call) -> None:
        pipe.attention_backend = call.attention_backend
        pipe.attention_kept = statistics.mean(call.attention_kept.values())
        found = self.methods.warnings(pipe.attention_kept)
        if call.attention_backend == EMULATED:
            found.append(
                f"{' with '.join(self.methods.on)} is emulated on this device and with these settings, "
                "which is slower than exact attention; docs/lossy.md says what its kernels need"
            )
        for text in found:
            warnings.warn(text, stacklevel=1)

    def step_of(self, latent: Tensor, timestep: Tensor) -> int:
        """Note a forward pass, and return its step. That is 0 outside a call, or if no method asks.

        A pass with the same latent and timestep as the last one is taken for the next guidance branch.
        """
        call = self.call
        if call is None or not (self._keys.on or self.methods.sparsity.on):
            return 0
        if call.last_inputs and latent.equal(call.last_inputs[0]) and timestep.equal(call.last_inputs[1]):
            call.branch += 1
        else:
            call.step, call.branch = call.step + 1, 0
            call.last_inputs = [latent.clone(), timestep.clone()]
        return call.step

    def sharing(self, shape: torch.Size) -> Group:
        """Return the ranks that share out a batch of latents. One half of the ranks takes an odd batch."""
        halves = self._mesh.cfg
        return Group(halves.traffic) if shape[0] % halves.size else halves

    def cache_for(self, net: Any, blocks: int, shape: torch.Size) -> Cache | None:
        """Return the step cache for the pass last noted, or None if caching is off or there is no call."""
        call = self.call
        if call is None or not self._keys.on:
            return None
        key = net, call.branch, shape
        if key not in call.caches:
            mesh = copy.copy(self._mesh)
            mesh.cfg = self.sharing(shape)  # a cache decides together with the ranks that make its pass
            call.caches[key] = new_cache(self._keys, blocks, mesh)
        return call.caches[key]


def read_keys(group: str, argument: object, schema: type[M], settle: Callable[[M], M]) -> M:
    """Check an argument such as `cache`, which is a method's name or a dict of keys, and return its keys."""
    given = {"name": argument or "none"} if argument is None or isinstance(argument, str) else argument
    if not isinstance(given, Mapping) or "name" not in given:
        raise BadInput(f'{group}={argument!r} must be a method\'s name, or a dict that has it under "name"')
    for key, value in given.items():
        if key not in schema.FIELDS:
            raise BadInput(f"{group} has no key {key}; it has {', '.join(schema.FIELDS)}")
        try:
            msgspec.convert(value, schema.FIELDS[key].type | None)
        except msgspec.ValidationError as error:
            raise BadInput(f"{group}'s {key}={value!r}: {error}") from None
    settled = settle(schema.of(given))
    unused = [key for key, value in given.items() if value is not None and settled[key] is None]
    if unused:
        raise BadInput(f"{group}={settled.name} takes no {unused[0]}")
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
