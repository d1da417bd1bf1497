"""This module runs the `quality` measures on rank 0, after a point's timed runs.

A row and its reference may run in any order, even in jobs that overlap. So each point first marks its
pictures as saved, and then scores every pair that it has completed. No pair is missed by both of its points.
"""

import functools
import statistics
import traceback
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from results.store.files import FolderError
from results.store.folder import SweepFolder
from results.store.records import Point, Status, one_line
from results.store.references import picture_sources
from results.tables import pictures, scores
from results.tables.scores import Score, Scores
from workloads import memory
from workloads.base import Rank
from workloads.diffusion import quality
from workloads.diffusion.quality import Measure
from workloads.spec import BadInput, locate

_DINO_SIDE, _DINO_PATCH = 224, 14
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def score_pictures(measures: Sequence[str], rank: Rank, image: object) -> list[str]:
    """Score the pairs of points that this one completes, and return a warning for each measure that failed.

    `image` is this point's `image` cell, which only rank 0 has.
    """
    if not (measures and isinstance(image, str)):
        return []
    folder = SweepFolder(rank.directory.parents[1])
    stored = Scores(image.removeprefix(f"{pictures.home(image)}/"))
    scores.write(rank.directory, stored)

    load = functools.cache(functools.partial(_load, device=rank.device))
    warnings = []
    for point, ours, theirs in _pairs(folder, rank.directory.name):
        if not _are_comparable(folder, ours, theirs):
            continue
        found = stored.pairs.setdefault(scores.pair_key(folder, ours, theirs), {})
        for measure in point.config.get("quality") or ():
            name = scores.name_of(measure)
            if name in found:  # another point has drawn the very same pictures
                continue
            try:
                found[name] = _score(load(measure), folder, ours, theirs)
            except Exception as error:  # the timings stand without this measure
                traceback.print_exception(error)
                cause = str(error) if isinstance(error, BadInput) else f"{type(error).__name__}: {error}"
                warnings.append(one_line(f"quality=[{measure}] failed: {cause}", 300))
                found[name] = Score(error=warnings[-1])
    scores.write(rank.directory, stored)
    load.cache_clear()
    memory.release()
    return list(dict.fromkeys(warnings))


def _pairs(folder: SweepFolder, point_id: str) -> Iterator[tuple[Point, str, str]]:
    """Yield each row that this point lets us score, with its `image` cell and that of its reference."""
    points = {point.id: point for point in folder.plan.points}
    reference = points[point_id].reference
    for candidate in picture_sources(points.values(), reference) if reference else ():
        theirs = _finished_image(folder, candidate.id)
        if theirs is None:
            continue
        rows = [points[point_id]]
        if candidate.id == point_id:
            rows = [point for point in points.values() if point.reference == reference]
        for row in rows:
            ours = _finished_image(folder, row.id)
            if ours:
                yield row, ours, theirs
        return


def _finished_image(folder: SweepFolder, point: str) -> str | None:
    """Return a point's `image` cell if all of its pictures are saved, and otherwise None."""
    try:
        stored = scores.read(folder.point_dir(point))
        if stored:
            return f"{folder.home(point)}/{stored.image}"
        record = folder.record(point, 0)  # it may have run without `quality`, before others were appended
    except FolderError:  # its row says so
        return None
    image = record.columns.get("image") if record and record.status == Status.OK else None
    return image if isinstance(image, str) else None


def _are_comparable(folder: SweepFolder, image: str, reference: str) -> bool:
    names, theirs = (pictures.all_pictures(folder, first) for first in (image, reference))
    return len(names) == len(theirs) and all((folder.path / name).is_file() for name in names + theirs)


@torch.no_grad()
def _score(measure: Measure, folder: SweepFolder, image: str, reference: str) -> Score:
    """Measure each picture or frame of a point against the reference's, and return the mean and the worst."""
    values = []
    for name in pictures.all_pictures(folder, image):
        counterpart = pictures.counterpart(name, image, reference)
        values.append(quality.call(measure, _read(folder, name), _read(folder, counterpart)))
    worst = max(values) if _is_distance(measure, _read(folder, reference)) else min(values)
    return Score(statistics.fmean(values), worst)


def _read(folder: SweepFolder, name: str) -> Image.Image:
    picture = pictures.read(folder, name)
    if picture is None:
        raise BadInput(f"the picture {name} is missing or damaged")
    return picture


def _is_distance(measure: Measure, reference: Image.Image) -> bool:
    """Return whether higher is worse: whether pure noise scores above a copy that is only slightly noisy."""
    pixels = np.random.default_rng(0).integers(0, 256, (reference.height, reference.width, 3), np.uint8)
    noise = Image.fromarray(pixels)
    slightly_noisy = Image.blend(reference, noise, 0.02)
    return quality.call(measure, noise, reference) > quality.call(measure, slightly_noisy, reference)


def _load(measure: str, device: torch.device) -> Measure:
    return Dino(device) if measure == quality.DINO else locate(measure.replace(":", "."))


class Dino:
    """Dino measures the cosine similarity of two pictures' DINOv2 embeddings. Equal pictures give 1."""

    def __init__(self, device: torch.device) -> None:
        from transformers import Dinov2Model  # slow, and most sweeps do without it

        self._device = device
        self._net: torch.nn.Module = Dinov2Model.from_pretrained(quality.DINO_MODEL.local)
        self._net.to(device)

    def __call__(self, picture: Image.Image, reference: Image.Image) -> float:
        batch = torch.stack([_dino_input(picture), _dino_input(reference)]).to(self._device)
        ours, theirs = self._net(pixel_values=batch).pooler_output.double()
        return round(float(F.cosine_similarity(ours, theirs, dim=0)), 9)


def _dino_input(picture: Image.Image) -> torch.Tensor:
    """Scale a picture so that its shorter side is 224 pixels. A crop would hide faults at its edges."""
    scale = _DINO_SIDE / min(picture.size)
    width, height = (round(side * scale / _DINO_PATCH) * _DINO_PATCH for side in picture.size)
    pixels = np.asarray(picture.resize((width, height), Image.Resampling.BICUBIC)) / 255
    return torch.from_numpy((pixels - _IMAGENET_MEAN) / _IMAGENET_STD).float().permute(2, 0, 1)
