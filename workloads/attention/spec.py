"""The attention workload's keys."""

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
    # One of `BACKENDS`, or a function of the user's own, as package.module.function.
    backend: Annotated[str, _BACKEND] = "auto"
    mode: Annotated[str, ("fwd", "bwd")] = "fwd"  # `bwd` is forward plus backward
    batch_size: int = 4
    heads: int = 8
    seq_len: int = 512
    head_size: int = 64
    causal: bool = False
    scale: float = NULL
    v_transposed: bool = False
    calls: int = 1  # back to back in one run, for a kernel too short to time alone
    tolerance: float = NULL  # of the relative error against the float32 reference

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
        own = [] if backend in BACKENDS else [UserCode("workload.backend", backend, optional=True)]
        return super().user_code(config) + own

    @classmethod
    def modules(cls, config: "PointConfig[AttentionSpec]") -> list[str]:
        return super().modules(config) + (["torch._dynamo"] if config.workload.backend == "flex" else [])
