"""This module declares and checks the attention workload's keys."""

import math
import re
from typing import Annotated, ClassVar

from parallel.layout import Axis
from parallel.rules import Limits
from results.store.traits import Key, Kind, Match, Rate
from workloads.config import NULL, PointConfig
from workloads.spec import (
    ONE_PASS,
    BadInput,
    Task,
    UserCode,
    WorkloadSpec,
    compile_on_gpu,
    fill,
    require_at_least,
)

SDPA_BACKENDS = ("auto", "flash", "cudnn", "efficient", "math")
BACKENDS = (*SDPA_BACKENDS, "flex")
_PLAINEST = ("auto", "math", "flash", "efficient", "cudnn", "flex")  # the first two run everywhere
# Each is held to float32 attention, and two that pass can be twice the tolerance apart.
_BACKEND = Key(Kind.METHOD, Match.ALWAYS, plain=_PLAINEST, checked_apart=True)
GRADIENTS = ("grad_q", "grad_k", "grad_v")


class AttentionSpec(WorkloadSpec):
    name: str = "attention"
    target: str = "workloads.attention.workload.Attention"
    backend: Annotated[str, _BACKEND] = "auto"
    """SDPA's `auto`, `flash`, `cudnn`, `efficient` or `math`; `flex`; or your function as
    `package.module.function`.
    """
    mode: Annotated[str, ("fwd", "bwd")] = "fwd"
    """`fwd` times the forward pass, and `bwd` the forward and backward passes together."""
    batch_size: int = 4
    """The number of sequences."""
    heads: int = 8
    """The number of heads."""
    seq_len: int = 512
    """The number of tokens in a sequence."""
    head_size: int = 64
    """The number of features in a head."""
    causal: bool = False
    """Whether to apply a causal mask."""
    scale: float = NULL
    """The factor on the attention scores. Null is 1 / √`head_size`."""
    v_transposed: bool = False
    """Whether V is stored as [batch, head, size, token] and passed as a strided view."""
    calls: int = 1
    """How many calls are made back to back in one run. Raise it for a kernel too short to time alone."""
    tolerance: float = NULL
    """The largest relative error against float32 attention. Null is the dtype's one-pass tolerance."""

    SIZES: ClassVar = {"batch_size": "max_batch", "seq_len": "max_sequence", "calls": "max_repeats"}
    RATE = Rate("tflops", "TFLOP/s", "TFLOP/s")
    COLUMNS_SHOWN = 0

    @classmethod
    def describe(cls, config: "PointConfig[AttentionSpec]") -> Task:
        workload = config.workload
        sizes = ("batch_size", "heads", "seq_len", "head_size", "calls")
        require_at_least(config, 1, *(f"workload.{key}" for key in sizes))
        require_at_least(config, 0, "workload.scale", "workload.tolerance")
        if workload.scale == 0:
            raise BadInput("workload.scale=0 is out of range: it must be above 0")
        backend = workload.backend = workload.backend.replace(":", ".")
        if backend not in BACKENDS and not re.fullmatch(r"\w+(\.\w+)+", backend):
            raise BadInput(
                f"workload.backend={backend} is neither one of: {', '.join(BACKENDS)}, "
                "nor a function, as package.module.function"
            )

        if backend in SDPA_BACKENDS:
            config.compile = False  # the compiler might put another backend in its place
        compile_on_gpu(config, worthwhile=backend == "flex")
        fill(config, **cls.DEFAULTS | {"compile": None, "cuda_graph": False})
        fill(workload, scale=1 / math.sqrt(workload.head_size), tolerance=ONE_PASS[config.dtype])
        config.model = NULL

        no_ring = (Axis.RING, f"ring needs each query's log-sum-exp, which {backend} does not return")
        limits = Limits(
            axes=(Axis.ULYSSES, Axis.RING, Axis.DATA),
            ruled_out=() if backend in BACKENDS else (no_ring,),
            heads=workload.heads,
            rows=workload.seq_len,
            batch=workload.batch_size,
        )
        tensors = ("output", *(GRADIENTS if workload.mode == "bwd" else ()))
        return Task(limits, dict.fromkeys(tensors, workload.tolerance))

    @classmethod
    def user_code(cls, config: "PointConfig[AttentionSpec]") -> list[UserCode]:
        backend = config.workload.backend
        function = [] if backend in BACKENDS else [UserCode("workload.backend", backend, optional=True)]
        return super().user_code(config) + function

    @classmethod
    def modules(cls, config: "PointConfig[AttentionSpec]") -> list[str]:
        return super().modules(config) + (["torch._dynamo"] if config.workload.backend == "flex" else [])
