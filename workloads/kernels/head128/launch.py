"""This module launches the kernel for heads of size 128."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from workloads.kernels import slots
from workloads.kernels.head128 import fp8, half, tasks
from workloads.kernels.head128.tasks import BLOCK, GROUPS, HEAD, ROWS
from workloads.kernels.operands import Work

_SLOTS = gl.constexpr(3)  # blocks of keys, and of values, that shared memory holds
_SHORT = 16_384  # keys. With more, the start of a task is too small a part of it to be worth hiding


def attend(qkv: Sequence[Tensor], work: Work, alone: bool) -> None:
    """Fill `work.out` and `work.lse`. `alone` says that no transfer is under way.

    Short, equal tasks are then dealt out beforehand, so that each multiprocessor loads the next while it
    ends the last. Otherwise each task is a program that goes to whichever multiprocessor is free.
    """
    layout = gl.NVMMASharedLayout(128, 8 * qkv[0].element_size(), rank=3)
    sources = [
        TensorDescriptor.from_tensor(x, [1, rows.value, HEAD.value], layout)
        for x, rows in zip(qkv, (ROWS, BLOCK, BLOCK), strict=True)
    ]

    def launch(programs: int, wanted: Tensor | None, overflowed: Tensor | None) -> None:
        _kernel[programs,](*sources, work, wanted, overflowed, num_warps=4, maxnreg=168)

    dealt = min(work.tasks, torch.cuda.get_device_properties(work.out.device).multi_processor_count)
    programs = dealt if alone and work.lists is None and work.keys <= _SHORT else work.tasks
    if qkv[0].dtype != torch.bfloat16:
        launch(programs, None, None)
        return
    overflowed = work.lse.new_zeros(work.tasks, dtype=torch.int32)
    launch(programs, None, overflowed)
    launch(dealt, overflowed, None)


@gluon.jit
def _kernel(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    work: gl.tuple,
    wanted: gl.tensor,
    overflowed: gl.tensor,
) -> None:
    queues = (
        slots.new_queue(q, GROUPS, 1),
        slots.new_queue(k, _SLOTS, GROUPS),
        slots.new_queue(v, _SLOTS, GROUPS),
    )
    batons = slots.barriers(GROUPS, 1)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_compute, (work, queues, batons, wanted, overflowed, 0)),
            (_compute, (work, queues, batons, wanted, overflowed, 1)),
            (tasks.load, (work, (q, k, v), queues, wanted)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


@gluon.jit
def _compute(
    work: gl.tuple,
    queues: gl.tuple,
    batons: gl.shared_memory_descriptor,
    wanted: gl.tensor,
    overflowed: gl.tensor,
    group: gl.constexpr,
) -> None:
    if queues[0][0].dtype.is_fp8():
        fp8.compute(work, queues, group)
    else:
        half.compute(work, queues, batons, wanted, overflowed, group)
