"""This module declares and validates the config keys of the probe workload."""

from dataclasses import field
from typing import ClassVar

from parallel.layout import AXES
from parallel.rules import Limits
from workloads.config import NULL, PointConfig
from workloads.spec import BadInput, Config, Task, WorkloadSpec, fill, require_at_least

_PACKAGES = (
    *("transformers", "diffusers", "accelerate", "flash_attn", "xformers", "torchao"),
    *("triton", "torchaudio", "torchvision", "bitsandbytes", "xfuser"),
)


class ProbeSpec(WorkloadSpec):
    name: str = "probe"
    target: str = "workloads.probe.workload.Probe"
    packages: list[str] = field(default_factory=lambda: list(_PACKAGES))
    """The Python packages whose installed versions are listed."""
    matmul_size: int | None = None
    """The side of the square matrices whose product is timed. Null means 8192 on a GPU and 512 on a CPU."""
    message_bytes: list[int] = field(default_factory=lambda: [1 << 10, 1 << 16, 1 << 20, 1 << 24])
    """The message sizes at which each collective is timed."""
    links_only: bool = False
    """Whether to skip the checks of software and devices, and time only the links."""
    for_forecast: bool = False
    """Whether to also time what a forecast needs: smaller groups, and how much ranks slow each other."""
    iterations: int = 10
    """How many times each matrix product and each message is timed."""
    check_timeout: float = 30  # even if all of a device's checks hang, they fit in `timeout`
    """The seconds after which a check of a device counts as failed."""

    DEFAULTS: ClassVar[Config] = {"dtype": "float32", "warmup_runs": 0, "repeats": 1, "compile": False}
    SPLITS_WORK: ClassVar[bool] = False
    SIZES: ClassVar = {"matmul_size": "max_side", "iterations": "max_repeats"}
    UNUSED = ("compile", "cuda_graph")
    RANKED = False  # its latency is only how long its checks took
    CHECKS_TABLE = "probe"

    @classmethod
    def describe(cls, config: "PointConfig[ProbeSpec]") -> Task:
        require_at_least(config, 1, "workload.matmul_size", "workload.iterations", "workload.check_timeout")
        sizes = config.workload.message_bytes
        if not all(isinstance(size, int) and size >= 1 for size in sizes):
            raise BadInput(f"workload.message_bytes={sizes} must list sizes of 1 or more")
        fill(config, **cls.DEFAULTS)
        config.model, config.profile = NULL, False
        return Task(Limits(axes=AXES, unsupported_pairs=frozenset()))
