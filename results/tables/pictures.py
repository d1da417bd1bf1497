"""Reads a decoded picture, and compares two."""

import math

import numpy as np
from PIL import Image, ImageChops

from results.store.folder import SweepFolder
from results.store.records import Cell


def read(folder: SweepFolder, image: Cell) -> Image.Image | None:
    """The picture that a row's `image` names. None if it is missing, damaged or outside the folder."""
    if not isinstance(image, str):
        return None
    try:
        path = (folder.path / image).resolve()
        if not path.is_relative_to(folder.path.resolve()):
            return None
        with Image.open(path, formats=["PNG"]) as picture:
            return picture.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None


def psnr_db(ours: Image.Image, theirs: Image.Image) -> float:
    """The peak signal-to-noise ratio of two pictures.

    Over all pixels and channels, at 8 bits. Equal pictures give infinity.
    """
    counts = np.reshape(ImageChops.difference(ours, theirs).histogram(), (-1, 256)).sum(axis=0)
    mean_square = float(counts @ np.arange(256) ** 2 / counts.sum())
    return 10 * math.log10(255**2 / mean_square) if mean_square else math.inf


def difference(ours: Image.Image, theirs: Image.Image) -> Image.Image:
    """Each pixel's largest difference over its channels, in grey."""
    red, green, blue = ImageChops.difference(ours, theirs).split()
    return ImageChops.lighter(ImageChops.lighter(red, green), blue)
