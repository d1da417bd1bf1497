"""This module is a warpgroup's share of attention in FP8, with the arithmetic of `kernels.blockwise`.

Hopper adds FP8 products with too few bits for a long sum, which falls short by a third over 32,760 keys
whose values have a mean. So each block's product starts from zero, and is added in float32.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from workloads.kernels import slots
from workloads.kernels.blockwise import MOST_FALL, TOP_CODE
from workloads.kernels.head128 import tasks
from workloads.kernels.head128.tasks import BLOCK, GROUPS, HEAD, ROWS, SCALE

_TOP_CODE, _MOST_FALL = gl.constexpr(TOP_CODE), gl.constexpr(MOST_FALL)
_STEP = gl.constexpr(2.0**-24)  # between float16's subnormal numbers, whose bits are whole multiples of it


@gluon.jit
def compute(work: gl.tuple, queues: gl.tuple, group: gl.constexpr) -> None:
    """`total` is in units of 2**reference. `sums` is in those of the last block that was added to it."""
    query_queue, keys, values = queues
    count, query_count = 0, group
    for task in range(gl.program_id(0), tasks.count_tasks(work), gl.num_programs(0)):
        turns = tasks.count_turns(work, task, None)
        block = tasks.block_at(work, task, 0)
        query_scale = SCALE * gl.exp2(gl.load(work.q_exponents + task))
        key_exponent, value_exponent = _exponents(work, task, block)
        scale = query_scale * gl.exp2(key_exponent)
        # Each load is issued a turn before its use, as nothing else would hide its latency.
        key_exponent, next_value_exponent = _exponents(work, task, tasks.block_at(work, task, 1))
        block_ahead = tasks.block_at(work, task, 2)

        slots.wait(query_queue, query_count)
        query = slots.tile(query_queue, query_count)
        slots.wait(keys, count)
        scoring = tasks.start_product(query, slots.tile(keys, count).permute((1, 0)))
        scores = tasks.without_padding(warpgroup_mma_wait(0, deps=[scoring]), work, block)
        slots.release(keys, count)
        highest = gl.max(scores, 1) * scale
        reference = highest
        even, odd, total = _codes(scores, scale, reference)
        weights = _packed(even, odd)
        sums = gl.zeros([ROWS, HEAD], gl.float32, tasks.product_layout(8))
        rescale = gl.zeros_like(total)
        slots.wait(values, count)

        for turn in range(1, turns):
            scale = query_scale * gl.exp2(key_exponent)
            value_change = gl.exp2(value_exponent - next_value_exponent)
            value_exponent = next_value_exponent
            key_exponent, next_value_exponent = _exponents(work, task, block_ahead)
            block_ahead = tasks.block_at(work, task, turn + 2)

            slots.wait(keys, count + 1)
            scoring = tasks.start_product(query, slots.tile(keys, count + 1).permute((1, 0)))
            summing = _start_sums(weights, slots.tile(values, count))
            scores = warpgroup_mma_wait(1, deps=[scoring])
            slots.release(keys, count + 1)
            largest = gl.max(scores, 1) * scale
            highest = gl.maximum(highest, largest)
            previous, reference = reference, gl.maximum(largest, highest - _MOST_FALL)
            change = gl.exp2(previous - reference)
            even, odd, block_total = _codes(scores, scale, reference)
            total = total * change + block_total

            slots.wait(values, count + 1)  # its loop keeps ptxas from moving the next wait further up
            product, even, odd, total = warpgroup_mma_wait(0, deps=[summing, even, odd, total])
            slots.release(values, count)
            sums = sums * rescale[:, None] + product
            rescale = change * value_change
            weights = _packed(even, odd)
            count += 1

        slots.release(query_queue, query_count)
        query_count += GROUPS
        product = warpgroup_mma_wait(0, deps=[_start_sums(weights, slots.tile(values, count))])
        slots.release(values, count)
        count += 1
        sums = sums * rescale[:, None] + product
        normaliser = gl.exp2(value_exponent) / (256 * total)  # as FP8, the code of a weight of 1 reads 256
        tasks.store(work, task, group, sums * normaliser[:, None], reference + gl.log2(total))


@gluon.jit
def _exponents(work: gl.tuple, task: gl.tensor, block: gl.tensor) -> gl.tuple:
    """Return the exponents of the scales of a block's keys and of its values."""
    index = task // gl.cdiv(work.queries, BLOCK) * gl.cdiv(work.keys, BLOCK) + block
    return gl.load(work.k_exponents + index), gl.load(work.v_exponents + index)


@gluon.jit
def _codes(scores: gl.tensor, scale: gl.tensor, reference: gl.tensor) -> gl.tuple:
    """Return the FP8 codes of the weights, two to a word, and the sum of each query's weights.

    Keys are taken in the order of `operands`, in which a thread's four codes for one word are neighbours.
    """
    steps = scores * (scale * 8 * _STEP) + ((_TOP_CODE - 8 * reference) * _STEP)[:, None]
    fours = steps.reshape([ROWS, 8, 2, 4, 2]).permute((0, 1, 3, 2, 4)).reshape([ROWS, 32, 2, 2])
    even_keys, odd_keys = gl.split(fours)
    even, odd = _rounded_pairs(even_keys), _rounded_pairs(odd_keys)
    # Seven bits further left, a code is the float16 of its weight.
    halves = gl.reduce(_add_pairs(even * 128, odd * 128), 1, _add_pairs)
    total = _low_half(halves) + _low_half(halves >> 16)
    return even, odd, gl.convert_layout(total, reference.type.layout, assert_trivial=True)


@gluon.jit
def _rounded_pairs(steps: gl.tensor) -> gl.tensor:
    """Round two numbers to float16 in one word. What is below zero becomes zero."""
    low, high = gl.split(steps)
    convert: gl.constexpr = "cvt.rn.relu.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(convert, "=r,f,f", [low, high], gl.int32, True, 1)


@gluon.jit
def _add_pairs(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("add.rn.f16x2 $0, $1, $2;", "=r,r,r", [left, right], gl.int32, True, 1)


@gluon.jit
def _low_half(word: gl.tensor) -> gl.tensor:
    return word.to(gl.int16).to(gl.float16, bitcast=True).to(gl.float32)


@gluon.jit
def _packed(even: gl.tensor, odd: gl.tensor) -> gl.tensor:
    """Return each weight's word of four codes. As bytes, they would take a register each between turns."""
    words = odd * 256 + even
    twice = gl.join(words, words)
    by_key = gl.join(twice, twice).reshape([ROWS, BLOCK])
    return gl.convert_layout(by_key, tasks.left_layout(8), assert_trivial=True)


@gluon.jit
def _start_sums(words: gl.tensor, values: gl.shared_memory_descriptor) -> Any:
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [words], gl.float8e4nv, True, 4)
    return tasks.start_product(weights, values.permute((1, 0)))
