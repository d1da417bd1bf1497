"""Limits that catch a slip of the finger or a runaway file. Each is a key, so each can be raised."""

from typing import Any

from workloads.config import PointConfig, Section
from workloads.spec import BadInput, WorkloadSpec

DEEPEST = 64  # OmegaConf recurses several calls a level, so Python's stack ends not far past this


class FileLimits(Section):
    """Of each YAML file. Only the command line is read early enough to set them."""

    max_file_bytes: int = 1_000_000
    max_file_values: int = 100_000  # with each alias counted as all that it stands for
    max_nesting: int = 20


class SizeLimits(Section):
    """Of each point. A spec's `SIZES` says which of its keys each one bounds."""

    max_side: int = 65_536
    max_frames: int = 10_000
    max_sequence: int = 100_000_000
    max_steps: int = 10_000
    max_batch: int = 1_000_000
    max_repeats: int = 1_000_000


def require_within(limits: SizeLimits, config: PointConfig[Any], spec: type[WorkloadSpec]) -> None:
    sizes = [(key, config[key], "max_repeats") for key in ("repeats", "warmup_runs")]
    sizes += [(f"workload.{key}", config.workload.get(key), limit) for key, limit in spec.SIZES.items()]
    for key, value, limit in sizes:
        if isinstance(value, int) and value > limits[limit]:
            raise BadInput(
                f"{key}={value} is over the limit of {limits[limit]:,}; raise it with {limit}={value}"
            )
