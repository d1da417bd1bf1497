"""Each row's worst picture beside its reference's, and where the two differ."""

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

GAIN = 8  # one for all differences, so that a brighter one is a larger one
_SIDE = 384  # pixels


@dataclass(frozen=True)
class Thumbnail:
    row: Row
    picture: str
    baseline: str | None = None  # the id of the point that it is set beside
    difference: str | None = None
    beside: str = ""  # that point's picture, which the page stores once however many rows show it
    subject: str = ""  # which of the row's pictures it is
    new_bytes: int = 0  # of `beside`, if no earlier thumbnail has it

    @property
    def size(self) -> int:
        """About the bytes that it adds to the page."""
        return 1000 + len(self.picture) + len(self.difference or "") + self.new_bytes


def thumbnails(merge: Merge, group: TaskGroup) -> Iterator[Thumbnail]:
    """A reference has none of its own if it is beside others."""
    points = [merge.points[str(row["point"])] for row in group.rows]
    beside = {point.id: _their_picture(merge, point) for point in points}
    shown_anyway = {found[0] for found in beside.values() if found}
    inlined: dict[str, str] = {}
    for point, row in zip(points, group.rows, strict=True):
        name = row.get("worst_picture") or row.get("image")
        if point.id in shown_anyway or not (ours := pictures.read(merge.folder, name)):
            continue
        other, their_name = beside[point.id] or ("", "")
        if not (theirs := pictures.read(merge.folder, their_name)) or theirs.size != ours.size:
            yield Thumbnail(row, _inline(ours))
            continue
        new = "" if their_name in inlined else inlined.setdefault(their_name, _inline(theirs))
        difference = _inline(pictures.difference(ours, theirs).point(lambda level: min(255, GAIN * level)))
        subject = _subject(point, str(name)) if row.get("pictures") != 1 else ""
        yield Thumbnail(row, _inline(ours), other, difference, inlined[their_name], subject, len(new))


def _their_picture(merge: Merge, point: Point) -> tuple[str, str] | None:
    """The point's reference, and its picture that the point's worst was set against."""
    worst, other = merge.rows[point.id].get("worst_picture"), merge.reference_of(point)
    if not (worst and other and other is not point):
        return None
    images = (str(merge.rows[one.id].get("image")) for one in (point, other))
    return other.id, pictures.counterpart(str(worst), *images)


def _subject(point: Point, name: str) -> str:
    sample, frame = pictures.position(name)
    workload = point.config.get("workload", {})
    prompts, batch = workload.get("prompt_list"), workload.get("batch_size")
    prompt, sample = divmod(sample, batch) if isinstance(batch, int) and batch > 0 else (0, sample)
    parts = [
        f"“{prompts[prompt]}”" if isinstance(prompts, list) and prompt < len(prompts) else "",
        f"sample {sample}" if batch != 1 else "",
        "" if frame is None else f"frame {frame}",
    ]
    return ", ".join(filter(None, parts))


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
