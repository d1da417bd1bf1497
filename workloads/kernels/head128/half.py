"""This module is a warpgroup's share of attention in bfloat16 or float16.

A softmax subtracts each query's largest score so far, and rescales its sums whenever that grows. bfloat16
has float32's range, so there a fixed reference serves as well, and saves a third of the instructions: the
first block's largest score, plus `_HEADROOM`. A task in which a later score overflows that is marked, and a
second launch repeats it with the running maximum.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from workloads.kernels import slots
from workloads.kernels.head128 import tasks
from workloads.kernels.head128.tasks import GROUPS, HEAD, ROWS, SCALE

_HEADROOM = gl.constexpr(64.0)  # in powers of two. Weights 2**62 below the first block's still count
_LARGEST_TOTAL = gl.constexpr(2.0**96)  # leaves room for values of 2**31


@gluon.jit
def compute(
    work: gl.tuple,
    queues: gl.tuple,
    batons: gl.shared_memory_descriptor,
    wanted: gl.tensor,
    overflowed: gl.tensor,
    group: gl.constexpr,
) -> None:
    """With `overflowed`, the reference is fixed, and the tasks that it cannot serve are marked there."""
    query_queue, keys, values = queues
    dtype: gl.constexpr = keys[0].dtype
    count, query_count, passes = 0, group, 0
    for task in range(gl.program_id(0), tasks.count_tasks(work), gl.num_programs(0)):
        turns = tasks.count_turns(work, task, wanted)
        if turns > 0:
            block = tasks.block_at(work, task, 0)
            slots.wait(query_queue, query_count)
            query = slots.tile(query_queue, query_count).load(tasks.left_layout(16))
            slots.wait(keys, count)
            scoring = tasks.start_product(query, slots.tile(keys, count).permute((1, 0)))
            scores = tasks.without_padding(warpgroup_mma_wait(0, deps=[scoring]), work, block)
            slots.release(keys, count)
            slots.release(query_queue, query_count)
            query_count += GROUPS

            reference = gl.max(scores, 1) * SCALE
            if overflowed is not None:
                reference += _HEADROOM
            fresh = gl.exp2(scores * SCALE - reference[:, None])
            total, weights = gl.sum(fresh, 1), _as_operand(fresh, dtype)
            sums = gl.zeros([ROWS, HEAD], gl.float32, tasks.product_layout(16))
            slots.wait(values, count)

            for _turn in range(1, turns):
                slots.wait(keys, count + 1)
                # The groups take turns at the tensor cores, so one's softmax overlaps the other's products.
                mbarrier.wait(batons.index(group), (passes + group + 1) & 1)
                scoring = tasks.start_product(query, slots.tile(keys, count + 1).permute((1, 0)))
                summing = warpgroup_mma(weights, slots.tile(values, count), sums, is_async=True)
                mbarrier.arrive(batons.index(1 - group))
                passes += 1

                scores = warpgroup_mma_wait(1, deps=[scoring])
                slots.release(keys, count + 1)
                if overflowed is None:
                    raised = gl.maximum(reference, gl.max(scores, 1) * SCALE)
                    shrink = gl.exp2(reference - raised)
                    total, reference = total * shrink, raised
                fresh = gl.exp2(scores * SCALE - reference[:, None])
                total += gl.sum(fresh, 1)

                slots.wait(values, count + 1)  # its loop keeps ptxas from moving the next wait further up
                sums, fresh = warpgroup_mma_wait(0, deps=[summing, fresh])
                slots.release(values, count)
                if overflowed is None:
                    sums *= shrink[:, None]
                weights = _as_operand(fresh, dtype)
                count += 1

            summing = warpgroup_mma(weights, slots.tile(values, count), sums, is_async=True)
            sums = warpgroup_mma_wait(0, deps=[summing])
            slots.release(values, count)
            count += 1
            tasks.store(work, task, group, sums * (1 / total)[:, None], reference + gl.log2(total))
            if overflowed is not None:
                same_cell = gl.zeros_like(total).to(gl.int32)
                gl.store(overflowed + task + same_cell, 1, total > _LARGEST_TOTAL)


@gluon.jit
def _as_operand(weights: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(weights, tasks.left_layout(16), assert_trivial=True).to(dtype)
