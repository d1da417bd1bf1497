"""This module passes tiles through shared memory on Hopper, from a warp that loads to warps that compute.

A queue is a tuple of its slots, a barrier that says each is filled, and a barrier that says each is free.
Its users count the tiles that have passed, and `count` names a tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # its name in Triton 3.6


@gluon.jit
def barriers(number: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    """Allocate barriers, each of which opens after so many `arrivals`."""
    allocated = gl.allocate_shared_memory(gl.int64, [number, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(number):
        mbarrier.init(allocated.index(index), arrivals)
    return allocated


@gluon.jit
def new_queue(source: tma.tensor_descriptor, slots: gl.constexpr, readers: gl.constexpr) -> gl.tuple:
    """Allocate a queue for tiles of `source`. A slot is free again once all its `readers` release it."""
    shape: gl.constexpr = [slots, 1, source.block_shape[1], source.block_shape[2]]
    tiles = gl.allocate_shared_memory(source.dtype, shape, source.layout)
    return tiles, barriers(slots, 1), barriers(slots, readers)


@gluon.jit
def fill(queue: gl.tuple, count: gl.tensor, source: tma.tensor_descriptor, corner: gl.tuple) -> None:
    """Wait for a free slot, and start to load the tile at `corner` into it."""
    tiles, filled, free = queue
    slot, lap = count % tiles.shape[0], count // tiles.shape[0]
    mbarrier.wait(free.index(slot), (lap & 1) ^ 1)
    mbarrier.expect(filled.index(slot), source.block_type.nbytes)
    async_load(source, corner, filled.index(slot), tiles.index(slot))


@gluon.jit
def wait(queue: gl.tuple, count: gl.tensor) -> None:
    tiles, filled, _ = queue
    mbarrier.wait(filled.index(count % tiles.shape[0]), count // tiles.shape[0] & 1)


@gluon.jit
def tile(queue: gl.tuple, count: gl.tensor) -> gl.shared_memory_descriptor:
    tiles = queue[0]
    return tiles.index(count % tiles.shape[0]).reshape([tiles.shape[2], tiles.shape[3]])


@gluon.jit
def release(queue: gl.tuple, count: gl.tensor) -> None:
    tiles, _, free = queue
    mbarrier.arrive(free.index(count % tiles.shape[0]))
