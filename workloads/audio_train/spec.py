"""This module declares and validates the config keys of the audio training workload."""

from typing import Annotated, ClassVar

from parallel.layout import Axis
from parallel.rules import Limits
from results.store.traits import Rate
from workloads.config import NULL, PointConfig
from workloads.spec import (
    MANY_PASSES,
    ONE_PASS,
    BadInput,
    Config,
    Task,
    WorkloadSpec,
    compile_on_gpu,
    fill,
    require_at_least,
)

SIZES = {
    "full": {"width": 768, "depth": 12, "heads": 12, "patch_size": 16, "batch_size": 128},
    "mini": {"width": 64, "depth": 2, "heads": 8, "patch_size": 32, "batch_size": 8},
}


class AudioTrainSpec(WorkloadSpec):
    name: str = "audio_train"
    target: str = "workloads.audio_train.workload.AudioTrain"
    size: Annotated[str, tuple(SIZES)] = "full"
    """The preset that fills in `width`, `depth`, `heads`, `patch_size` and `batch_size`."""
    width: int = NULL
    """The transformer's hidden size. Null means 768, or 64 for `size=mini`."""
    depth: int = NULL
    """The number of blocks. Null means 12, or 2 for `size=mini`."""
    heads: int = NULL
    """The number of attention heads. Null means 12, or 8 for `size=mini`."""
    patch_size: int = NULL
    """The side of the square patch that becomes a token. Null means 16, or 32 for `size=mini`."""
    batch_size: int = NULL
    """The samples in a step, over all ranks. Null means 128, or 8 for `size=mini`."""
    y_res: int = 256
    """The height of a spectrogram, which must be a multiple of `patch_size`."""
    x_res: int = 384
    """The width of a spectrogram, which must be a multiple of `patch_size`."""
    learning_rate: float = 2e-4
    """The learning rate of AdamW."""
    tf32: bool | None = None
    """Whether float32 matrix products may use TF32. Null means yes, unless `dtype=float32`."""
    total_steps: int = 90_000
    """The length of the training run that the column `total_hours` estimates."""

    DEFAULTS: ClassVar[Config] = {"warmup_runs": 10, "repeats": 40}  # a run is one step
    SIZES: ClassVar = {"batch_size": "max_batch", "y_res": "max_side", "x_res": "max_side"}
    RATE = Rate("samples_per_s", "samples/s", "Samples per second")
    COLUMNS_SHOWN = 0

    @classmethod
    def describe(cls, config: "PointConfig[AudioTrainSpec]") -> Task:
        workload = config.workload
        fill(workload, **SIZES[workload.size])
        counts = (*SIZES["full"], "y_res", "x_res", "total_steps")
        require_at_least(config, 1, *(f"workload.{key}" for key in counts))
        require_at_least(config, 0, "workload.learning_rate")
        for key, unit in (("y_res", "patch_size"), ("x_res", "patch_size"), ("width", "heads")):
            if workload[key] % workload[unit]:
                raise BadInput(
                    f"workload.{key}={workload[key]} is not a multiple of workload.{unit}={workload[unit]}"
                )

        full = workload.size == "full"
        fill(config, **cls.DEFAULTS, dtype="bfloat16" if full else "float32")
        fill(workload, tf32=config.dtype != "float32")
        compile_on_gpu(config, worthwhile=full)
        config.model, config.cuda_graph = NULL, None

        dtype = config.dtype
        rounding = "float16" if dtype == "float32" and workload.tf32 else dtype  # both keep 10 bits
        rows, columns = token_grid(workload)
        return Task(
            Limits(
                axes=(Axis.DATA, Axis.FSDP, Axis.ULYSSES),
                heads=workload.heads,
                rows=rows,
                columns=columns,
                batch=workload.batch_size,
            ),
            {"output": ONE_PASS[rounding], "loss": ONE_PASS[rounding], "losses": MANY_PASSES[rounding]},
            model="audio_dit" if full else "audio_dit_mini",
            weights="random",
            skipped="training in float16 needs loss scaling; use bfloat16" if dtype == "float16" else None,
        )

    @classmethod
    def modules(cls, config: "PointConfig[AudioTrainSpec]") -> list[str]:
        return [*super().modules(config), "torch._dynamo"]  # every optimizer imports it


def token_grid(workload: AudioTrainSpec) -> tuple[int, int]:
    return workload.y_res // workload.patch_size, workload.x_res // workload.patch_size
