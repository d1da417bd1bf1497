"""The real sweep that follows a forecast."""

import re
import shlex
from collections.abc import Iterable, Sequence

from results.analysis.matching import Matching
from results.analysis.work import SETTINGS
from results.forecast.ranking import KINDS, kind
from results.store.records import Point
from results.store.state import UNFINISHED
from results.tables.merge import Merge
from results.tables.rows import number

BEST = 3
INVITATION = f"To run the best {BEST} for real:"

# The keys that said how the forecast was made and where it went.
_OWN_KEY = re.compile(r"[+~]*(launcher|out|dry_run)([.=]|$)")


def is_own(override: str) -> bool:
    """Whether an override, or its key, belongs to the forecast and not to the sweep that it foretells."""
    return bool(_OWN_KEY.match(override))


def match(points: Iterable[Point], forecast: Merge, ignore: Sequence[str] = ()) -> Matching:
    """Real points to their forecasts, which hold however a point is launched, timed or seeded."""
    free = [*SETTINGS, "seed", "launcher", "workload.attention", *ignore]
    return Matching(points, forecast.points.values(), free)


def unfinished(forecast: Merge) -> int:
    return sum(state.status in (*UNFINISHED, "cancelled") for state in forecast.states.values())


def command(forecast: Merge) -> str:
    """What runs the best layouts for real. Empty if that would be refused."""
    asked = [forecast.rows[point.id] for point in forecast.points.values() if not point.added]
    if unfinished(forecast) or not any(kind(row) in KINDS for row in asked):
        return ""
    kept = [word for word in forecast.folder.plan.command if not is_own(word)]
    crossing = [row for row in asked if number(row, "forecast_nodes") > 1]
    if per_node := [int(number(row, "n_gpus") / number(row, "forecast_nodes")) for row in crossing]:
        kept += ["launcher=slurm", f"launcher.gpus_per_node={max(per_node)}"]
        kept += ["device=cpu"] if str(crossing[0]["device"]).startswith("cpu") else []
    return shlex.join(
        ["shardsweep", *kept, f"forecast={_for_hydra(str(forecast.folder.path))}", f"best={BEST}"]
    )


def _for_hydra(path: str) -> str:
    if re.fullmatch(r"[\w/.+-]+", path, re.ASCII):
        return path
    # Backslashes are plain, except before an interpolation (to OmegaConf) or a quote (to Hydra).
    path = re.sub(r"(\\*)\$\{", r"\1\1\\${", path)
    return "'" + re.sub(r"(\\*)'", r"\1\1\\'", re.sub(r"(\\+)$", r"\1\1", path)) + "'"
