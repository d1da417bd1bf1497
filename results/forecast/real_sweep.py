"""This module relates a forecast to the real sweep that follows it: its command, and its matching points."""

import re
import shlex
from collections.abc import Iterable, Sequence

from results.keys import quoted
from results.ranking.matching import Matching
from results.ranking.ranker import KINDS, kind
from results.store.records import Point
from results.store.state import NO_RESULT
from results.tables.merge import Merge
from results.tables.rows import number

BEST = 3
INVITATION = f"To run the best {BEST} for real:"

# These keys say how the forecast was made and where it was stored.
_FORECAST_ONLY = re.compile(r"[+~]*(launcher|out|append|dry_run)([.=]|$)")


def is_forecast_only(override: str) -> bool:
    """Return whether an override or a key belongs to the forecast, and not to the sweep that it predicts."""
    return bool(_FORECAST_ONLY.match(override))


def match(points: Iterable[Point], forecast: Merge, ignore: Sequence[str] = ()) -> Matching:
    """Match real points to their forecasts, which hold however a point is launched, timed or seeded."""
    keys = {item for point in forecast.points.values() for item in point.traits.keys.items()}
    free = [name for name, key in keys if not key.affects_forecast]
    return Matching(points, forecast.points.values(), [*free, *ignore])


def unfinished(forecast: Merge) -> int:
    """Return how many of a forecast's points have no result yet."""
    return sum(state.status in NO_RESULT for state in forecast.states.values())


def command(forecast: Merge) -> str:
    """Return the command that runs the best layouts for real, or an empty string if it would be refused."""
    asked = [forecast.rows[point.id] for point in forecast.points.values() if not point.added]
    if unfinished(forecast) or not any(kind(row) in KINDS for row in asked):
        return ""
    kept = [word for word in forecast.folder.plan.command if not is_forecast_only(word)]
    placed = [row for row in asked if number(row, "forecast_nodes") >= 1]
    crossing = [row for row in placed if number(row, "forecast_nodes") > 1]
    if crossing:
        per_node = max(int(number(row, "n_gpus") / number(row, "forecast_nodes")) for row in placed)
        kept += ["launcher=slurm", f"launcher.gpus_per_node={per_node}"]
        if str(crossing[0]["device"]).startswith("cpu") and "device=cpu" not in kept:
            kept.append("device=cpu")
    return shlex.join(["shardsweep", *kept, f"forecast={quoted(str(forecast.folder.path))}", f"best={BEST}"])
