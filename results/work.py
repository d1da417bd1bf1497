"""Pieces of work: the rows that compute the same thing, and so can be set against each other."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from results import units
from results.merge import Merge
from results.records import Cell
from results.rows import Row

_LAYOUT = ("parallel", "n_gpus")
# These change how a point is run or timed, not what it computes. Who sweeps NCCL's settings wants them to
# compete, as layouts do.
_SETTINGS = ("env", "repeats", "warmup_runs", "timeout", "profile")
_OWN_SETTINGS = {"attention": ("workload.backend", "compile")}  # only some backends are compiled


@dataclass(frozen=True)
class Piece:
    workload: str
    model: str | None
    keys: Row  # the swept keys that tell it from the other pieces of its workload and model
    rows: list[Row]

    @property
    def name(self) -> str:
        return f"{self.workload}, {self.model}" if self.model else self.workload

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.name, assignments(self.keys)]))


def pieces(merge: Merge) -> list[Piece]:
    """In the plan's order."""
    groups: dict[str, list[Row]] = defaultdict(list)
    labels: dict[str, Row] = {}
    for point in merge.points.values():
        # A script's arguments may spell out the layout, so the baseline's config speaks for the point.
        source = merge.points.get(point.baseline or "", point)
        keys, workload = flatten(source.config), source.labels["workload"]
        work = repr(sorted((key, text) for key, text in keys.items() if _is_work(key, workload)))
        groups[work].append(merge.rows[point.id])
        labels.setdefault(work, source.labels)

    swept = merge.folder.plan.swept
    seen: dict[tuple[object, ...], set[str]] = defaultdict(set)
    for own in labels.values():
        for key in swept:
            seen[own["workload"], own.get("model"), key].add(repr(own.get(key)))
    found = []
    for work, rows in groups.items():
        own = labels[work]
        workload, model = own["workload"], own.get("model")
        telling = [key for key in swept if _is_work(key, workload) and len(seen[workload, model, key]) > 1]
        name = str(model) if model else None
        found.append(Piece(str(workload), name, {key: own.get(key) for key in telling}, rows))
    return found


def settings(row: Row, swept: Sequence[str]) -> Row:
    """What, besides its layout, tells a row from others of its piece of work."""
    return {key: row.get(key) for key in swept if not _is_work(key, row["workload"])}


def row_name(row: Row, swept: Sequence[str]) -> str:
    return f"{row['point']} {assignments(settings(row, swept))}".strip()


def assignments(keys: Row) -> str:
    return " ".join(f"{key}={units.label(value)}" for key, value in keys.items() if value is not None)


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Dotted keys, and their values as text."""
    flat: dict[str, str] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = units.label(value) if isinstance(value, str) else json.dumps(value)
    return flat


def _is_work(key: str, workload: Cell) -> bool:
    return key.partition(".")[0] not in _LAYOUT + _SETTINGS and key not in _OWN_SETTINGS.get(
        str(workload), ()
    )
