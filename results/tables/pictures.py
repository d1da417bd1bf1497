"""This module reads decoded pictures, and measures their PSNR and SSIM against another point's."""

import math
import re
import statistics
from functools import reduce

import numpy as np
from PIL import Image, ImageChops

from results.store.folder import SweepFolder
from results.store.records import Cell

_PATTERNS = ("image*.png", "frames*/*.png")  # of the pictures in a point's directory
_WINDOW = 7


def home(image: str) -> str:
    """Return the directory of the point that made a picture. Both paths are relative to the sweep folder."""
    return "/".join(image.split("/")[:2])


def counterpart(picture: str, image: str, theirs: str) -> str:
    """Return the path of the same picture in another point. `image` and `theirs` are their `image` cells."""
    return theirs if picture == image else home(theirs) + picture.removeprefix(home(picture))


def position(picture: str) -> tuple[int, int | None]:
    """Return the number of a picture's sample, counted over all prompts, and of its frame in a video."""
    found = re.search(r"(?:-(\d+))?(?:/(\d+))?\.png$", picture.removeprefix(home(picture)))
    sample, frame = found.groups() if found else (None, None)
    return int(sample or 0), None if frame is None else int(frame)


def measure(folder: SweepFolder, image: str, theirs: str) -> dict[str, Cell]:
    """Return the quality columns of one row's pictures against another's, or none if any cannot be read.

    Only one pair of pictures is in memory at a time.
    """
    names = all_pictures(folder, image)
    psnrs, ssims = [], []
    if [counterpart(name, image, theirs) for name in names] != all_pictures(folder, theirs):
        return {}
    for name in names:
        ours = read(folder, name)
        other = ours if image == theirs else read(folder, counterpart(name, image, theirs))
        if not (ours and other and ours.size == other.size):
            return {}
        psnr = psnr_db(ours, other)
        psnrs.append(psnr)
        if min(ours.size) >= _WINDOW:
            ssims.append(ssim(ours, other) if psnr < math.inf else 1.0)
    # One identical picture would make the mean infinite.
    differing = [psnr for psnr in psnrs if psnr < math.inf]
    return {
        "reference_psnr_db": statistics.fmean(differing) if differing else math.inf,
        "worst_psnr_db": min(psnrs),
        "reference_ssim": statistics.fmean(ssims) if ssims else None,
        "worst_ssim": min(ssims, default=None),
        "worst_picture": names[psnrs.index(min(psnrs))],
        "pictures": len(names),
    }


def all_pictures(folder: SweepFolder, image: str) -> list[str]:
    """Return the paths of all of a point's pictures. The first is `image`, which may have any name."""
    directory = folder.path / home(image)
    try:
        found = [path for pattern in _PATTERNS for path in sorted(directory.glob(pattern))]
    except OSError:  # the cell is no path at all
        found = []
    return list(dict.fromkeys([image, *(f"{home(image)}/{path.relative_to(directory)}" for path in found)]))


def ssim(ours: Image.Image, theirs: Image.Image) -> float:
    """Return the structural similarity of two pictures, averaged over 7 × 7 windows and over the channels.

    This follows scikit-image, which we avoid because diffusers would then import SciPy in every rank.
    """
    return statistics.fmean(map(_channel_ssim, ours.split(), theirs.split()))


def _channel_ssim(ours: Image.Image, theirs: Image.Image) -> float:
    x, y = np.asarray(ours, np.int32), np.asarray(theirs, np.int32)
    n = _WINDOW**2
    sum_x, sum_y, squares, products = map(_window_sums, (x, y, x * x + y * y, x * y))
    # The differences are taken in integers, where they are exact, so float32 is enough for the rest.
    means, mean_squares = 2 * sum_x * sum_y, sum_x * sum_x + sum_y * sum_y
    covariance, variances = 2 * n * products - means, n * squares - mean_squares
    c1, c2 = (0.01 * 255) ** 2 * n * n, (0.03 * 255) ** 2 * n * (n - 1)
    brightness = (np.float32(means) + c1) / (np.float32(mean_squares) + c1)
    structure = (np.float32(covariance) + c2) / (np.float32(variances) + c2)
    return float((brightness * structure).mean(dtype=np.float64))


def _window_sums(values: np.ndarray) -> np.ndarray:
    rows, columns = (size - _WINDOW + 1 for size in values.shape)
    tall = reduce(np.add, (values[shift : shift + rows] for shift in range(_WINDOW)))
    return reduce(np.add, (tall[:, shift : shift + columns] for shift in range(_WINDOW)))


def read(folder: SweepFolder, image: Cell) -> Image.Image | None:
    """Return the picture at a path in the folder, or None if it is missing, damaged or outside the folder."""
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
    """Return the peak signal-to-noise ratio of two 8-bit pictures. It is infinite if they are equal."""
    counts = np.reshape(ImageChops.difference(ours, theirs).histogram(), (-1, 256)).sum(axis=0)
    mean_square = float(counts @ np.arange(256) ** 2 / counts.sum())
    return 10 * math.log10(255**2 / mean_square) if mean_square else math.inf


def difference(ours: Image.Image, theirs: Image.Image) -> Image.Image:
    """Return a grey picture of each pixel's largest difference over its channels."""
    red, green, blue = ImageChops.difference(ours, theirs).split()
    return ImageChops.lighter(ImageChops.lighter(red, green), blue)
