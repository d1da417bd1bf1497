"""What a program keeps on each GPU that its row did not."""

import math
from pathlib import Path

from safetensors import SafetensorError, safe_open

from launcher.export.recipe import Recipe
from results import units
from workloads.diffusion.loading import parts


def added(recipe: Recipe) -> list[str]:
    """Return a note for a row that measured denoising alone, with a size if the checkpoint is on disk."""
    if recipe.whole_call:
        return []
    weights, width = recipe.weights, 4 if recipe.config.dtype == "float32" else 2
    folders = [] if weights.stands_for else sorted(weights.source.local.glob("text_encoder*/"))
    counts = [_parameters(folder) for folder in folders]
    size = f" The encoders' weights take {units.size(sum(counts) * width)}." if counts and all(counts) else ""
    return [
        "Beyond the memory that the row measured, each GPU holds any text encoders and the VAE, "
        f"and needs room to decode.{size}"
    ]


def _parameters(folder: Path) -> int:
    """Count a part's parameters from its files' headers. Return 0 if they are not all there."""
    count = 0
    try:
        for file in parts.whole_weights(folder).files(folder):
            with safe_open(file, "numpy") as stored:
                count += sum(math.prod(stored.get_slice(name).get_shape()) for name in stored.offset_keys())
    except (parts.Incomplete, SafetensorError):
        return 0
    return count
