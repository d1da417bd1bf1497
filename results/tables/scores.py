"""This module stores the results of the `quality` measures, and turns them into a row's columns.

The measures need torch or the user's code, so ranks run them and merging only reads what they wrote. Of a row
and its reference, the one that finishes second scores the pair, and writes to its `scores.json`. A pair is
named by digests of its pictures, so its scores survive renaming and never outlive the pictures.
"""

import hashlib
from pathlib import Path

import msgspec

from results.store.files import FolderError, read_json, reading, write_json
from results.store.folder import SweepFolder
from results.store.records import Cell
from results.tables import pictures

_FILE = "scores.json"


class Score(msgspec.Struct, frozen=True, omit_defaults=True):
    """A Score is the result of one measure over all of a row's pictures, or the error that it raised."""

    mean: float | None = None
    worst: float | None = None
    error: str | None = None


class Scores(msgspec.Struct):
    """Scores is the content of a point's `scores.json`, which exists once all of its pictures are saved."""

    image: str  # the point's `image` cell, without the point's directory
    pairs: dict[str, dict[str, Score]] = {}  # by `pair_key`, and then by the measure's name


def name_of(measure: str) -> str:
    """Return the column of an entry of `quality`, which is `dino` or `module:function`."""
    return measure.rpartition(":")[2]


def write(directory: Path, scores: Scores) -> None:
    write_json(directory / _FILE, msgspec.to_builtins(scores))


def read(directory: Path) -> Scores | None:
    """Return the scores in a point's directory, or None. Raise `FolderError` if the file is damaged."""
    data = read_json(directory / _FILE)
    with reading(directory / _FILE):
        return None if data is None else msgspec.convert(data, Scores)


def pair_key(folder: SweepFolder, image: str, reference: str) -> str:
    """Return a digest of two points' pictures. The arguments are their `image` cells."""
    digest = hashlib.sha256()
    for first in (image, reference):
        for name in pictures.all_pictures(folder, first):
            digest.update((folder.path / name).read_bytes())
    return digest.hexdigest()[:32]


def cells(folder: SweepFolder, image: str, reference: str) -> dict[str, Cell]:
    """Return the columns `NAME` and `worst_NAME` of each measure that was run on this pair of points."""
    try:
        files = [read(folder.path / pictures.home(first)) for first in (reference, image)]
    except FolderError as error:
        return {"quality_error": str(error)}
    if not any(files):
        return {}
    key = pair_key(folder, image, reference)
    found: dict[str, Score] = {}
    for file in filter(None, files):
        found |= file.pairs.get(key, {})
    row: dict[str, Cell] = {}
    for name, score in found.items():
        row |= {name: score.mean, f"worst_{name}": score.worst}
    errors = [score.error for score in found.values() if score.error]
    if errors:
        row["quality_error"] = "; ".join(errors)
    return row
