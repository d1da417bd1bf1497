"""Writes a sample's pixels into its point's folder, as PNG files."""

from PIL import Image
from torch import Tensor

from workloads.base import Rank


def save(pixels: Tensor, rank: Rank, number: int) -> str:
    """Save sample `number`, and return the path within the sweep of its picture, or of its middle frame.

    `pixels` run from 0 to 1, and are [row, column, channel] or [frame, row, column, channel].
    """
    folder, suffix = rank.directory, f"-{number}" if number else ""
    levels = (pixels.nan_to_num(0.5).clamp(0, 1) * 255).round().byte().cpu()
    if levels.ndim == 3:
        frames = {folder / f"image{suffix}.png": levels}
    else:
        frames = {folder / f"frames{suffix}" / f"{n:04}.png": frame for n, frame in enumerate(levels)}
    for path, frame in frames.items():
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(frame.squeeze(-1).numpy()).save(path)
    return list(frames)[len(frames) // 2].relative_to(folder.parents[1]).as_posix()
