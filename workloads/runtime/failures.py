"""This module turns a rank's error into the row's status, and a reason that says what to do."""

import re
from collections.abc import Iterator

from parallel import torch_internals
from results.store.records import Status, one_line
from workloads.base import Unavailable, Wrong
from workloads.spec import BadInput

# Only torch's allocator raises a typed error. NCCL, cuBLAS, cuDNN and the driver each word it differently.
OUT_OF_MEMORY = re.compile(
    r"out of memory|OUT_OF_MEMORY|OutOfMemory|MemoryError|can't allocate memory|std::bad_alloc"
    r"|Failed to CUDA (host )?c?alloc|_ALLOC(ATION)?_FAILED"
)
_END = 300  # characters that are kept of each end of a long reason
_NO_COMPILER = re.compile(r"Failed to find C compiler|No working C\+\+ compiler")


def classify(error: BaseException, rank: int) -> tuple[Status, str]:
    """Return the row's status and reason for an error that a rank raised."""
    if isinstance(error, Unavailable):
        return Status.SKIPPED, str(error)
    if isinstance(error, Wrong):
        return Status.WRONG, f"rank {rank}: {error}"
    messages = [f"{type(cause).__name__}: {cause}" for cause in _causes(error)]
    if cause := next(filter(OUT_OF_MEMORY.search, messages), None):
        return Status.OOM, f"rank {rank}: {cause}"
    if isinstance(error, BadInput):
        return Status.FAILED, f"rank {rank}: {error}"
    if any(map(_NO_COMPILER.search, messages)):
        advice = "this node has no C compiler, which compiling needs; load one, or run with compile=false"
        return Status.FAILED, f"rank {rank}: {advice}"
    if torch_internals.is_compiler_error(error):
        advice = "compiling failed, and compile=false runs without it"
        return Status.FAILED, f"rank {rank}: {advice}: {messages[0]}"
    return Status.FAILED, f"rank {rank}: {messages[0]}"


def shortened(reason: str) -> str:
    """Return a reason as one line. A long one loses its middle, as libraries put their advice at the end."""
    line = one_line(reason, limit=len(reason))
    return line if len(line) <= 2 * _END else f"{line[:_END]} … {line[-_END:]}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error, and then each error that it was raised from."""
    while error is not None:
        yield error
        error = error.__cause__
