"""What a forecast has learned from a real sweep. Its folder keeps that, so that all its points get it."""

from dataclasses import dataclass, replace

import msgspec

from results import units
from results.store.folder import SweepFolder, read_json, reading, write_json
from results.store.records import Cell
from workloads.forecast.links import Cluster, Correction, apart
from workloads.forecast.pricing import latency_columns
from workloads.forecast.traced import Traced

_FILE = "lessons.json"


@dataclass(frozen=True)
class Lesson:
    """The correction for the layouts of one size on one site's links."""

    site: str
    ranks: int
    examples: int = 0  # how many real points it comes from
    correction: Correction = Correction()  # noqa: RUF009 (it is a tuple)
    left_over: float = 1.0  # the largest factor by which those are still missed

    def columns(self, traced: Traced, cluster: Cluster) -> dict[str, Cell]:
        """Return a point's latency columns under this correction, and those that describe it."""
        columns = latency_columns(traced, replace(cluster, correction=self.correction), self.left_over)
        description = self._describe(traced.layout.world_size, cluster) if self.examples else None
        return columns | {"forecast_learned": description, "forecast_given": False}

    def _describe(self, ranks: int, cluster: Cluster) -> str:
        changed = {name: factor for name, factor in self.correction._asdict().items() if factor != 1}
        factors = ", ".join(f"{name} {units.ratio(factor)}" for name, factor in changed.items())
        return (
            f"from {units.counted(self.examples, 'real point')}, for {ranks} ranks on {cluster.name(ranks)}: "
            f"{factors or 'nothing to correct that a left-out layout confirms'}; "
            f"they are still missed by up to {self.left_over - 1:.0%}"
        )


def store(folder: SweepFolder, lessons: list[Lesson]) -> None:
    write_json(folder.path / _FILE, {"lessons": msgspec.to_builtins(lessons)})


def nearest(folder: SweepFolder, site: str, ranks: int) -> Lesson | None:
    """Return the folder's lesson for these links that is nearest in size, if it has learned."""
    stored = read_json(folder.path / _FILE) or {"lessons": []}
    with reading(folder.path / _FILE):
        lessons = msgspec.convert(stored.get("lessons"), list[Lesson])
    own = [lesson for lesson in lessons if lesson.site == site] or [Lesson(site, ranks)]
    return min(own, key=lambda lesson: apart(lesson.ranks, ranks)) if lessons else None
