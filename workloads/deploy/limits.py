"""This module lists the layouts that `parallelize` takes. The planner reads it, so it imports no torch."""

from parallel.layout import Axis

AXES = (Axis.ULYSSES, Axis.RING, Axis.TENSOR, Axis.CFG)
OTHER_AXES = {
    Axis.PIPEFUSION: "PipeFusion needs the denoising loop, which stays the pipeline's",
    Axis.PATCH: "patch parallel reuses keys from step to step, and the loop stays the pipeline's",
    Axis.DATA: "every rank returns the same result; for data parallel, start several programs",
    Axis.FSDP: "fsdp takes no degree here; fsdp=True shards the weights over those of ulysses and ring",
}
