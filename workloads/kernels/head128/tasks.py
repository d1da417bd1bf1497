"""This module holds what both number formats share: the order of the blocks, loading, and storing.

`work` is an `operands.Work`, and `queues` are the queues of the queries, the keys and the values.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from workloads.kernels import slots

HEAD = gl.constexpr(128)
BLOCK = gl.constexpr(128)  # tokens
GROUPS = gl.constexpr(2)  # warpgroups that compute
ROWS = gl.constexpr(64)  # queries of a warpgroup
SCALE = gl.constexpr(1.4426950408889634 / 128**0.5)  # of the scores, for exponents to base 2


@gluon.jit
def count_tasks(work: gl.tuple) -> gl.tensor:
    return work.batch * work.heads * gl.cdiv(work.queries, BLOCK)


@gluon.jit
def place(work: gl.tuple, task: gl.tensor) -> gl.tuple:
    """Return a task's sample, its head, and its first query."""
    per_head = gl.cdiv(work.queries, BLOCK)
    return task // per_head // work.heads, task // per_head % work.heads, task % per_head * BLOCK


@gluon.jit
def count_turns(work: gl.tuple, task: gl.tensor, wanted: gl.tensor) -> gl.tensor:
    """Return how many blocks of keys a task attends to. With `wanted`, only the tasks it marks have any."""
    if work.counts is None:  # noqa: SIM108 (Triton would compile both branches of an expression)
        turns = gl.cdiv(work.keys, BLOCK)
    else:
        turns = gl.load(work.counts + task)
    if wanted is not None:
        turns *= gl.load(wanted + task)
    return turns


@gluon.jit
def block_at(work: gl.tuple, task: gl.tensor, turn: gl.tensor) -> gl.tensor:
    """Return the block of keys for this turn. Blocks come last first, so only the first may be short."""
    blocks = gl.cdiv(work.keys, BLOCK)
    turn = gl.minimum(turn, blocks - 1)  # the FP8 kernel looks ahead
    if work.lists is None:
        return blocks - 1 - turn
    else:
        return gl.load(work.lists + task * blocks + turn)


@gluon.jit
def load(work: gl.tuple, sources: gl.tuple, queues: gl.tuple, wanted: gl.tensor) -> None:
    """Load every tile that this program's tasks need, in the order in which they are used."""
    count, query_count = 0, 0
    for task in range(gl.program_id(0), count_tasks(work), gl.num_programs(0)):
        sample, head, row = place(work, task)
        column = head * HEAD
        for turn in range(count_turns(work, task, wanted)):
            first_key = block_at(work, task, turn) * BLOCK
            slots.fill(queues[1], count, sources[1], [sample, first_key, column])
            if turn == 0:
                for group in gl.static_range(GROUPS):
                    slots.fill(queues[0], query_count, sources[0], [sample, row + group * ROWS, column])
                    query_count += 1
            if sources[2].dtype.is_fp8():
                slots.fill(queues[2], count, sources[2], [sample, column, first_key])
            else:
                slots.fill(queues[2], count, sources[2], [sample, first_key, column])
            count += 1


@gluon.jit
def start_product(left: gl.base_value, right: gl.shared_memory_descriptor) -> Any:
    """Start a product that adds to nothing. `warpgroup_mma_wait` returns it."""
    unused = gl.zeros([ROWS, BLOCK], gl.float32, product_layout(right.dtype.primitive_bitwidth))
    return warpgroup_mma(left, right, unused, use_acc=False, is_async=True)


@gluon.jit
def without_padding(scores: gl.tensor, work: gl.tuple, block: gl.tensor) -> gl.tensor:
    keys = block * BLOCK + gl.arange(0, BLOCK, gl.SliceLayout(0, scores.type.layout))
    return gl.where((keys < work.keys)[None, :], scores, float("-inf"))


@gluon.jit
def store(
    work: gl.tuple, task: gl.tensor, group: gl.constexpr, out: gl.tensor, log2_total: gl.tensor
) -> None:
    """Store a warpgroup's output and its log-sum-exp, each at its query's original place."""
    sample, head, row = place(work, task)
    rows = row + group * ROWS + gl.arange(0, ROWS, log2_total.type.layout)
    present = rows < work.queries
    if work.order is not None:
        rows = gl.load(work.order + rows, present, 0)
    sample, rows = sample.to(gl.int64), rows.to(gl.int64)
    starts = work.out + sample * work.sample_stride + rows * work.token_stride + head * HEAD
    columns = gl.arange(0, HEAD, gl.SliceLayout(0, out.type.layout))
    gl.store(starts[:, None] + columns[None, :], out.to(work.out.dtype.element_ty), present[:, None])
    lse = work.lse + (sample * work.queries + rows) * work.heads + head
    gl.store(lse, log2_total * 0.6931471805599453, present)


@gluon.constexpr_function
def product_layout(bits: int) -> Any:
    """Return how a warpgroup's registers hold the product of operands that have so many bits."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 256 // bits])


@gluon.constexpr_function
def left_layout(bits: int) -> Any:
    """Return how a warpgroup's registers hold the left operand of a product."""
    return gl.DotOperandLayout(operand_index=0, parent=product_layout(bits), k_width=32 // bits)
