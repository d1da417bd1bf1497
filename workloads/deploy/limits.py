"""This module lists the layouts that `parallelize` takes. The planner reads it, so it imports no torch."""

from parallel.layout import Axis
from workloads.diffusion.catalog import facts_of_transformer

AXES = (Axis.ULYSSES, Axis.RING, Axis.TENSOR, Axis.CFG)
OTHER_AXES = {
    Axis.PIPEFUSION: "PipeFusion needs the denoising loop, which stays the pipeline's",
    Axis.PATCH: "patch parallel reuses keys from step to step, and the loop stays the pipeline's",
    Axis.DATA: "every rank returns the same result; for data parallel, start several programs",
    Axis.FSDP: "fsdp takes no degree here; fsdp=True shards the weights over those of ulysses and ring",
}


def why_not_split_guidance(transformer: str) -> str | None:
    """Return why `cfg=2` is refused for an adapted transformer of the class with this name, if it is."""
    if facts_of_transformer(transformer).batches_guidance:
        return None
    return f"cfg=2 halves a batch of both guidance branches, but {transformer} is called once for each branch"
