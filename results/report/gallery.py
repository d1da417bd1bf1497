"""Each layout's picture beside its baseline's, and where the two differ."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass

from PIL import Image

from results.analysis.work import WorkGroup
from results.store.records import Cell
from results.tables import pictures
from results.tables.merge import Merge
from results.tables.rows import Row

GAIN = 8  # one for all differences, so that a brighter one is a larger one
_SIDE = 384  # pixels


@dataclass(frozen=True)
class Thumbnail:
    row: Row
    picture: str
    baseline: str | None = None  # the id of the point that it is set beside
    difference: str | None = None

    @property
    def size(self) -> int:
        """About the bytes that it adds to the page. A baseline's picture is in the style sheet too."""
        return 1000 + len(self.picture) + len(self.difference or self.picture)


def thumbnails(merge: Merge, group: WorkGroup) -> Iterator[Thumbnail]:
    baselines: dict[Cell, Image.Image] = {}
    # A baseline comes before the points that need it.
    for row in group.rows:
        if not (ours := pictures.read(merge.folder, row.get("image"))):
            continue
        theirs = baselines.get(row["baseline"])
        if row["baseline"] == row["point"]:
            baselines[row["point"]] = ours
        if theirs and theirs.size == ours.size:
            difference = pictures.difference(ours, theirs).point(lambda level: min(255, GAIN * level))
            yield Thumbnail(row, _inline(ours), str(row["baseline"]), _inline(difference))
        else:
            yield Thumbnail(row, _inline(ours))


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _inline(picture: Image.Image) -> str:
    """A thumbnail as a data URI.

    Small enough that a page of sixty can be mailed. Figures and differences come from the full PNG.
    """
    small, content = picture.copy(), io.BytesIO()
    small.thumbnail((_SIDE, _SIDE))
    small.save(content, "JPEG", quality=90, subsampling=0)
    return data_uri(content.getvalue(), "jpeg")
