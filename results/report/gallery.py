"""This module makes thumbnails of each row's worst picture, the reference's, and their difference."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass

from PIL import Image

from results.columns import Row
from results.ranking.tasks import TaskGroup
from results.store.records import Point
from results.tables import pictures
from results.tables.merge import Merge
from results.tables.reference import samples

GAIN = 8  # every difference is amplified by this factor, so that their brightness can be compared
_SIDE = 384  # pixels


@dataclass(frozen=True)
class Thumbnail:
    row: Row
    picture: str
    baseline: str | None = None  # the id of the point that it is compared with
    difference: str | None = None
    reference_picture: str = ""  # the page stores this once, however many rows show it
    subject: str = ""  # the prompt, sample and frame that it shows
    new_bytes: int = 0  # of `reference_picture`, if no earlier thumbnail has it

    @property
    def size(self) -> int:
        """Return roughly how many bytes the thumbnail adds to the page."""
        return 1000 + len(self.picture) + len(self.difference or "") + self.new_bytes


def thumbnails(merge: Merge, group: TaskGroup) -> Iterator[Thumbnail]:
    """Yield a thumbnail for each row, except for a reference that is already shown next to other rows."""
    points = [merge.points[str(row["point"])] for row in group.rows]
    references = {point.id: _reference_picture(merge, point) for point in points}
    shown_anyway = {found[0] for found in references.values() if found}
    inlined: dict[str, str] = {}
    for point, row in zip(points, group.rows, strict=True):
        name = row.get("worst_picture") or row.get("image")
        ours = None if point.id in shown_anyway else pictures.read(merge.folder, name)
        if not ours:
            continue
        other, their_name = references[point.id] or ("", "")
        theirs = pictures.read(merge.folder, their_name)
        if not theirs or theirs.size != ours.size:
            yield Thumbnail(row, _inline(ours))
            continue
        new_bytes = 0
        if their_name not in inlined:
            inlined[their_name] = _inline(theirs)
            new_bytes = len(inlined[their_name])
        difference = _inline(pictures.difference(ours, theirs).point(lambda level: min(255, GAIN * level)))
        subject = _subject(point, row, str(name)) if row.get("pictures") != 1 else ""
        yield Thumbnail(row, _inline(ours), other, difference, inlined[their_name], subject, new_bytes)


def _reference_picture(merge: Merge, point: Point) -> tuple[str, str] | None:
    """Return the id of a point's reference, and its counterpart of the point's worst picture."""
    worst = merge.rows[point.id].get("worst_picture")
    other = merge.pictures_for(point)
    if not (worst and other and other is not point):
        return None
    images = (str(merge.rows[side.id].get("image")) for side in (point, other))
    return other.id, pictures.counterpart(str(worst), *images)


def _subject(point: Point, row: Row, name: str) -> str:
    sample, frame = pictures.position(name)
    prompts = point.config.get("workload", {}).get("prompt_list")
    batch = max(round(samples(point, row)), 1)
    prompt, sample = divmod(sample, batch) if prompts else (0, sample)
    parts = [
        f"“{prompts[prompt]}”" if isinstance(prompts, list) and prompt < len(prompts) else "",
        f"sample {sample}" if batch > 1 or sample else "",
        "" if frame is None else f"frame {frame}",
    ]
    return ", ".join(filter(None, parts))


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _inline(picture: Image.Image) -> str:
    """Return a picture as a data URI, reduced so that a page with sixty of them can be mailed."""
    small = picture.copy()
    content = io.BytesIO()
    small.thumbnail((_SIDE, _SIDE))
    small.save(content, "JPEG", quality=90, subsampling=0)
    return data_uri(content.getvalue(), "jpeg")
