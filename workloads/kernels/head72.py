"""This module is attention for heads of size 72 (PixArt, DiT) on Hopper, which other kernels pad to 96 or
128.

A head lies within 80 aligned columns of its row, which are taken as a tile of 64 and a tile of 16. The
queries are zero in the 8 columns that belong to a neighbour, and those columns of the output are not stored.

The schedule is FlashAttention-3's. One warp loads all tiles. Each of two warpgroups has 64 queries, and takes
the softmax of one block while the previous block's values are multiplied.
"""

import math
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from workloads.kernels.slots import async_load, barriers

HEAD = gl.constexpr(72)
ROWS = gl.constexpr(64)  # queries of a warpgroup
GROUPS = gl.constexpr(2)
KEYS = gl.constexpr(128)  # in a block, and as many as a task has queries
SLOTS = gl.constexpr(4)  # blocks that shared memory holds


def attend(q: Tensor, k: Tensor, v: Tensor, alone: bool) -> tuple[Tensor, Tensor]:
    """Do as `Kernel.with_lse` does, for 16-bit tensors. `alone` says that no transfer is under way.

    Then each multiprocessor is dealt its tasks beforehand, and loads the next while it ends the last. Beside
    NCCL some multiprocessors are taken, so each task is a program that goes to whichever is free.
    """
    batch, queries, heads, _ = q.shape
    q, k, v = (x.flatten(2) for x in (q, k, v))
    sources = [
        TensorDescriptor.from_tensor(x, [1, KEYS.value, width], gl.NVMMASharedLayout(2 * width, 16, rank=3))
        for x in (k, v, q)
        for width in (64, 16)
    ]
    out = torch.empty_like(q)  # in the same order: where tokens lead, Ulysses sends it as it is
    lse = q.new_empty(batch, queries, heads, 1, dtype=torch.float32)
    tasks = batch * heads * math.ceil(queries / (GROUPS.value * ROWS.value))
    programs = min(
        tasks, torch.cuda.get_device_properties(q.device).multi_processor_count if alone else tasks
    )
    sizes = heads, queries, k.shape[1], tasks
    _kernel[programs,](*sources, out, *out.stride()[:2], lse, *sizes, num_warps=4, maxnreg=168)
    return out.unflatten(2, (heads, -1)), lse


@gluon.jit(do_not_specialize=["heads", "queries", "keys", "tasks"])
def _kernel(
    k: tma.tensor_descriptor,
    k_tail: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    v_tail: tma.tensor_descriptor,
    q: tma.tensor_descriptor,
    q_tail: tma.tensor_descriptor,
    out: gl.tensor,
    batch_stride: gl.tensor,
    row_stride: gl.tensor,
    lse: gl.tensor,
    heads: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    tasks: gl.tensor,
) -> None:
    tiles = _slots(k), _slots(k_tail), _slots(v), _slots(v_tail)
    filled, emptied = barriers(SLOTS, 1), barriers(SLOTS, GROUPS)
    hopper.fence_async_shared()
    tensors, sizes = (out, batch_stride, row_stride, lse), (heads, queries, keys, tasks)
    gl.warp_specialize(
        [
            (_compute, (tensors, tiles, filled, emptied, sizes, 0)),
            (_compute, (tensors, tiles, filled, emptied, sizes, 1)),
            (_load, ((k, k_tail, v, v_tail, q, q_tail), tiles, filled, emptied, sizes)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


@gluon.jit
def _load(
    sources: gl.tuple,
    tiles: gl.tuple,
    filled: gl.shared_memory_descriptor,
    emptied: gl.shared_memory_descriptor,
    sizes: gl.tuple,
) -> None:
    """Load the tiles. A slot gets one block's keys and the previous block's values.

    The last block, which may be short, comes first. A task's first slot has its queries in the place of
    values.
    """
    _, _, keys, tasks = sizes
    blocks, count = gl.cdiv(keys, KEYS), 0
    for task in range(gl.program_id(0), tasks, gl.num_programs(0)):
        batch, head, row = _place(task, sizes)
        for block in range(blocks + 1):
            slot = count % SLOTS
            mbarrier.wait(emptied.index(slot), (count // SLOTS & 1) ^ 1)
            mbarrier.expect(filled.index(slot), 2 * KEYS * 80 * 2)
            for part in gl.static_range(4):  # what lies outside a tensor is loaded as zeros
                at = [batch, (blocks - 1 - block + part // 2) * KEYS, _window(head) + part % 2 * 64]
                into = filled.index(slot), tiles[part].index(slot)
                if part < 2:
                    async_load(sources[part], at, *into)
                else:
                    async_load(sources[part], at, *into, block > 0)
                    async_load(sources[part + 2], [batch, row, at[2]], *into, block == 0)
            count += 1


@gluon.jit
def _compute(
    tensors: gl.tuple,
    tiles: gl.tuple,
    filled: gl.shared_memory_descriptor,
    emptied: gl.shared_memory_descriptor,
    sizes: gl.tuple,
    group: gl.constexpr,
) -> None:
    out, batch_stride, row_stride, lse = tensors
    heads, queries, keys, tasks = sizes
    dtype: gl.constexpr = out.dtype.element_ty
    scale: gl.constexpr = 1.4426950408889634 / HEAD.value**0.5  # exponents are to base 2
    blocks, count = gl.cdiv(keys, KEYS), 0
    for task in range(gl.program_id(0), tasks, gl.num_programs(0)):
        batch, head, row = _place(task, sizes)
        row += group * ROWS
        _await(filled, count)
        query = _queries(tiles[2], count, group, head, 0), _queries(tiles[3], count, group, head, 64)
        scores = warpgroup_mma_wait(0, deps=[_start_scores(query, tiles, count)])
        mbarrier.arrive(emptied.index(count % SLOTS))
        count += 1
        present = gl.arange(0, KEYS, gl.SliceLayout(0, _product(KEYS))) < keys - (blocks - 1) * KEYS
        scores = gl.where(present[None, :], scores, float("-inf"))
        top = gl.max(scores, 1) * scale
        fresh = gl.exp2(scores * scale - top[:, None])
        total, weights = gl.sum(fresh, 1), fresh.to(dtype)
        sums = gl.zeros([ROWS, 64], gl.float32, _product(64))
        tail = gl.zeros([ROWS, 16], gl.float32, _product(16))
        _await(filled, count)

        for _block in range(1, blocks):
            scoring = _start_scores(query, tiles, count)
            summing, summing_tail = _start_sums(weights, sums, tail, tiles, count)
            scores = warpgroup_mma_wait(2, deps=[scoring])
            new_top = gl.maximum(top, gl.max(scores, 1) * scale)
            fresh, shrink = gl.exp2(scores * scale - new_top[:, None]), gl.exp2(top - new_top)
            total, top = total * shrink + gl.sum(fresh, 1), new_top

            _await(filled, count + 1)  # its loop also keeps ptxas from moving the next wait above the softmax
            sums, tail, weights, fresh = warpgroup_mma_wait(0, deps=[summing, summing_tail, weights, fresh])
            mbarrier.arrive(emptied.index(count % SLOTS))
            count += 1
            sums, tail, weights = _by_row(sums, shrink), _by_row(tail, shrink), fresh.to(dtype)

        last, last_tail = _start_sums(weights, sums, tail, tiles, count)
        sums, tail, weights = warpgroup_mma_wait(0, deps=[last, last_tail, weights])
        mbarrier.arrive(emptied.index(count % SLOTS))
        count += 1

        first, sample = batch.to(gl.int64) * queries, out + batch.to(gl.int64) * batch_stride
        _store(sample, row_stride, _by_row(sums, 1 / total), 0, row, queries, head)
        _store(sample, row_stride, _by_row(tail, 1 / total), 64, row, queries, head)
        rows = row + gl.arange(0, ROWS, total.type.layout)
        gl.store(
            lse + (first + rows) * heads + head, (top + gl.log2(total)) * 0.6931471805599453, rows < queries
        )


@gluon.jit
def _start_scores(query: gl.tuple, tiles: gl.tuple, count: gl.tensor) -> Any:
    scores = gl.zeros([ROWS, KEYS], gl.float32, _product(KEYS))
    scores = warpgroup_mma(
        query[0], _tile(tiles[0], count).permute((1, 0)), scores, use_acc=False, is_async=True
    )
    return warpgroup_mma(query[1], _tile(tiles[1], count).permute((1, 0)), scores, is_async=True)


@gluon.jit
def _start_sums(
    weights: gl.tensor, sums: gl.tensor, tail: gl.tensor, tiles: gl.tuple, count: gl.tensor
) -> gl.tuple:
    return (
        warpgroup_mma(gl.convert_layout(weights, _left(64)), _tile(tiles[2], count), sums, is_async=True),
        warpgroup_mma(gl.convert_layout(weights, _left(16)), _tile(tiles[3], count), tail, is_async=True),
    )


@gluon.jit
def _place(task: gl.tensor, sizes: gl.tuple) -> gl.tuple:
    """Return a task's sample, its head, and its first query."""
    per_head = gl.cdiv(sizes[1], GROUPS * ROWS)
    return task // per_head // sizes[0], task // per_head % sizes[0], task % per_head * GROUPS * ROWS


@gluon.jit
def _window(head: gl.tensor) -> gl.tensor:
    return head * HEAD // 16 * 16


@gluon.jit
def _columns(x: gl.tensor, start: gl.constexpr, head: gl.tensor) -> gl.tuple:
    """Return the columns of a tile of the head's window, and which of them belong to the head."""
    columns = _window(head) + start + gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    return columns, (columns >= head * HEAD) & (columns < (head + 1) * HEAD)


@gluon.jit
def _queries(
    slots: gl.shared_memory_descriptor,
    count: gl.tensor,
    group: gl.constexpr,
    head: gl.tensor,
    start: gl.constexpr,
) -> gl.tensor:
    x = _tile(slots, count).slice(group * ROWS, ROWS).load(_left(KEYS))
    return gl.where(_columns(x, start, head)[1], x, gl.zeros_like(x))


@gluon.jit
def _store(
    base: gl.tensor,
    stride: gl.tensor,
    x: gl.tensor,
    start: gl.constexpr,
    row: gl.tensor,
    queries: gl.tensor,
    head: gl.tensor,
) -> None:
    rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, x.type.layout))[:, None]
    columns, in_head = _columns(x, start, head)
    gl.store(
        base + rows.to(gl.int64) * stride + columns, x.to(base.dtype.element_ty), in_head & (rows < queries)
    )


@gluon.jit
def _by_row(x: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return x * gl.convert_layout(factors, gl.SliceLayout(1, x.type.layout))[:, None]


@gluon.jit
def _slots(source: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [SLOTS, 1, KEYS, source.block_shape[2]], source.layout)


@gluon.jit
def _tile(slots: gl.shared_memory_descriptor, count: gl.tensor) -> gl.shared_memory_descriptor:
    return slots.index(count % SLOTS).reshape([KEYS, slots.shape[3]])


@gluon.jit
def _await(filled: gl.shared_memory_descriptor, count: gl.tensor) -> None:
    mbarrier.wait(filled.index(count % SLOTS), count // SLOTS & 1)


@gluon.constexpr_function
def _product(columns: int) -> Any:
    """Return how a warpgroup's registers hold a product."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.constexpr_function
def _left(columns: int) -> Any:
    """Return how a warpgroup's registers hold the left operand of a product."""
    return gl.DotOperandLayout(operand_index=0, parent=_product(columns), k_width=2)
