"""This module runs `blockwise.attend` on a GPU: by `head128` where it can, and otherwise in plain Triton."""

import traceback
from collections.abc import Sequence
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from parallel.kernel import Part
from workloads.kernels import e4m3
from workloads.kernels.blockwise import BLOCK, MOST_FALL, TOP_CODE, Selection, in_blocks
from workloads.kernels.choice import is_hopper
from workloads.kernels.operands import Work, arrange, padded_size

_BLOCK, _TOP_CODE, _MOST_FALL = tl.constexpr(BLOCK), tl.constexpr(TOP_CODE), tl.constexpr(MOST_FALL)
_KERNELS = "head128", "triton"
_ROWS = tl.constexpr(64)  # queries of a program


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mean: Tensor | None,
    dtype: torch.dtype,
    fp8: bool,
    selection: Selection | None,
    kernel: str | None = None,
) -> Part:
    """Do as `blockwise.attend` does, with the `kernel` of that name or else the best."""
    operand_dtype = e4m3.FORMAT if fp8 else dtype
    head128 = (kernel or best_kernel(q.device, dtype, e4m3.head_size(q), fp8)) == "head128"
    query_order, key_order = (selection.queries, selection.keys) if selection else (None, None)
    queries = arrange(q, query_order, operand_dtype)
    keys = arrange(k, key_order, operand_dtype, mean)
    values = arrange(v, key_order, operand_dtype, transposed=fp8, interleaved=fp8 and head128)

    work = Work.like(q, len(selection.keys) if selection else k.shape[1], dtype)
    work = work._replace(
        q_exponents=queries.exponents, k_exponents=keys.exponents, v_exponents=values.exponents
    )
    if selection:
        lists, counts = _lists(selection, queries.sums, keys.sums)
        work = work._replace(order=query_order, lists=lists, counts=counts)
    qkv = queries.values, keys.values, values.values
    if head128:
        from workloads.kernels.head128 import launch

        launch.attend(qkv, work, alone=False)
    else:
        _attend_portably(qkv, work)
    return work.out, work.lse


@cache
def best_kernel(device: torch.device, dtype: torch.dtype, size: int, fp8: bool) -> str:
    """Return `head128` where it runs and agrees with the portable kernel, and otherwise `triton`."""
    if not (is_hopper(device) and size == 128):
        return "triton"
    generator = torch.Generator(device).manual_seed(0)
    q, k, v = torch.randn(3, 1, 600, 2, size, generator=generator, device=device, dtype=dtype)
    order = torch.arange(600, device=device).flip(0)
    selection = Selection(
        order, order, BLOCK, lambda q, k: torch.ones_like(q @ k.mT, dtype=torch.bool).tril()
    )
    try:
        ours, expected = (attend(q, k, v, None, dtype, fp8, selection, name)[0] for name in _KERNELS)
        error = float((ours - expected).norm() / expected.norm())
        if not error <= 0.02:  # written so that a NaN fails
            raise ArithmeticError(f"its output is {error:.1e} from the portable kernel's")
    except Exception:  # it is written in a part of Triton that changes between releases
        print(f"The attention kernel head128 is left out:\n{traceback.format_exc()}")
        return "triton"
    return "head128"


def _lists(selection: Selection, query_sums: Tensor, key_sums: Tensor) -> tuple[Tensor, Tensor]:
    """Return `Work.lists` and `Work.counts`. A block of the selection may be several of the kernel's."""
    several = selection.block_size // BLOCK
    chosen = selection.choose(in_blocks(query_sums, several).sum(3), in_blocks(key_sums, several).sum(3))
    if several > 1:
        chosen = chosen.repeat_interleave(several, 2).repeat_interleave(several, 3)
        chosen = chosen[:, :, : query_sums.shape[2], : key_sums.shape[2]]
    blocks = chosen.shape[3]
    lists = chosen.new_zeros(chosen.shape, dtype=torch.int32)
    counts = lists.new_empty(chosen.shape[:3])
    _list_chosen[counts.numel(),](chosen.contiguous(), lists, counts, blocks, triton.next_power_of_2(blocks))
    return lists, counts


@triton.jit
def _list_chosen(
    chosen: tl.tensor, lists: tl.tensor, counts: tl.tensor, blocks: tl.tensor, width: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    descending = blocks - 1 - tl.arange(0, width)
    flags = tl.load(chosen + row * blocks + descending, descending >= 0, 0).to(tl.int32)
    tl.store(lists + row * blocks + tl.cumsum(flags, 0) - 1, descending, flags > 0)
    tl.store(counts + row, tl.sum(flags, 0))


def _attend_portably(qkv: Sequence[Tensor], work: Work) -> None:
    size = work.out.shape[3]
    width = padded_size(size)
    # Two stages of 16 KB each for keys and values fit the shared memory of every GPU since Ampere.
    keys_at_once = min(BLOCK, max(2**14 // (width * qkv[0].element_size()), 32))
    _portable[work.tasks * BLOCK // _ROWS.value,](*qkv, work, size, width, keys_at_once, num_stages=2)


@triton.jit
def _portable(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    work: tl.tuple,
    size: tl.constexpr,
    width: tl.constexpr,
    keys_at_once: tl.constexpr,
) -> None:
    fp8: tl.constexpr = q.dtype.element_ty.is_fp8()
    parts: tl.constexpr = _BLOCK // keys_at_once
    query_blocks, blocks = tl.cdiv(work.queries, _BLOCK), tl.cdiv(work.keys, _BLOCK)
    task = (tl.program_id(0) // (_BLOCK // _ROWS)).to(tl.int64)
    sample, head = task // query_blocks // work.heads, task // query_blocks % work.heads
    rows = tl.program_id(0) % (query_blocks * _BLOCK // _ROWS) * _ROWS + tl.arange(0, _ROWS)
    columns, row_width = tl.arange(0, width), work.heads * width
    channels = head * width + columns
    query = tl.load(q + (sample * query_blocks * _BLOCK + rows[:, None]) * row_width + channels[None, :])
    k += sample * blocks * _BLOCK * row_width
    v += sample * blocks * _BLOCK * row_width

    query_scale = 1.4426950408889634 / size**0.5
    if fp8:
        query_scale *= tl.exp2(tl.load(work.q_exponents + task))
    turns = blocks
    if work.counts is not None:
        turns = tl.load(work.counts + task)
    highest = tl.full([_ROWS], float("-inf"), tl.float32)
    total, sums = tl.zeros([_ROWS], tl.float32), tl.zeros([_ROWS, width], tl.float32)
    for part in range(turns * parts):
        block = part // parts
        if work.lists is not None:
            block = tl.load(work.lists + task * blocks + block)
        keys = (block * _BLOCK + part % parts * keys_at_once + tl.arange(0, keys_at_once)).to(tl.int64)
        cell, scale = task // query_blocks * blocks + block, query_scale
        if fp8:
            scale *= tl.exp2(tl.load(work.k_exponents + cell))
        scores = tl.dot(query, tl.load(k + keys[None, :] * row_width + channels[:, None])) * scale
        scores = tl.where(keys[None, :] < work.keys, scores, float("-inf"))
        largest = tl.max(scores, 1)
        raised = tl.maximum(highest, largest)
        shrink, highest = tl.exp2(highest - raised), raised
        if fp8:
            reference = tl.maximum(largest, highest - _MOST_FALL)
            codes = tl.maximum(8 * (scores - reference[:, None]) + (_TOP_CODE + 0.5), 0.0)
            weights = codes.to(tl.uint8).to(tl.float8e4nv, bitcast=True)
            unit = tl.exp2(reference - highest) / 256
            product = tl.dot(weights, tl.load(v + channels[None, :] * blocks * _BLOCK + keys[:, None]))
            value_unit = unit * tl.exp2(tl.load(work.v_exponents + cell))
            sums = sums * shrink[:, None] + product * value_unit[:, None]
            total = total * shrink + unit * tl.sum(weights.to(tl.float32), 1)
        else:
            weights = tl.exp2(scores - highest[:, None])
            values = tl.load(v + keys[:, None] * row_width + channels[None, :])
            sums = tl.dot(weights.to(values.dtype), values, sums * shrink[:, None])
            total = total * shrink + tl.sum(weights, 1)

    present = rows < work.queries
    if work.order is not None:
        rows = tl.load(work.order + rows, present, 0)
    starts = work.out + sample * work.sample_stride + rows.to(tl.int64) * work.token_stride + head * size
    tl.store(starts[:, None] + columns[None, :], sums / total[:, None], present[:, None] & (columns < size))
    lse = work.lse + (sample * work.queries + rows) * work.heads + head
    tl.store(lse, (highest + tl.log2(total)) * 0.6931471805599453, present)
