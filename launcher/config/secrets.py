"""This module passes a sweep's secrets to its jobs through the environment that they inherit."""

import json
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from results.store.folder import SweepFolder
from results.store.records import Plan, Point
from results.store.secrets import PLACEHOLDER, PREFIX, Secrets
from workloads.spec import BadInput

# The filter is written in shell, because a node may have no Python until the set-up lines have run. It is
# detached from the script, or a `wait` in those lines would never return. The last line gives it time to
# finish, because Slurm kills whatever outlives the script.
_SHELL_FILTER = """\
shardsweep_mask() {
  trap '' HUP INT TERM USR1 USR2
  while IFS= read -r line || [ -n "$line" ]; do
    for name in NAMES; do
      while IFS= read -r part; do
        [ "${#part}" -lt 6 ] || line=${line//"$part"/"***"}
      done <<<"${!name}"
    done
    printf '%s\\n' "$line"
  done
}
exec > >(shardsweep_mask <&0 &) 2>&1
trap 'exec >/dev/null 2>&1; sleep 0.5' EXIT"""


def take_from_plan(plan: Plan) -> Plan:
    """Move a new plan's secrets into this process's environment, and return the plan without them."""
    secrets = Secrets(os.environ)
    plan = secrets.hide_in_plan(plan)
    os.environ.update(secrets.values)
    if plan.secrets and any(_variables(point.config["launcher"].get("sbatch")) for point in plan.points):
        raise BadInput("launcher.sbatch would write a secret into the script; give it as +env.NAME=VALUE")
    if any(point.tags for point in plan.points):
        in_tags = Secrets(os.environ)  # no job needs these, so they are hidden but not passed on
        points = [replace(point, tags=in_tags.mask(in_tags.hide(point.tags))) for point in plan.points]
        plan = replace(plan, points=points)
    return plan


def take_from_environment(folder: SweepFolder, points: Iterable[Point]) -> None:
    """Export the secrets that a stored plan's points need, or raise `BadInput` if one is not set."""
    stored = set(folder.plan.secrets or ())
    if not stored:
        return
    needed = {variable for point in points for variable in _variables(point.config)}
    for variable in sorted(needed & stored):
        name = variable.removeprefix(PREFIX)
        value = folder.secrets.values.get(variable, os.environ.get(name))
        if value is None:
            raise BadInput(
                f"the sweep needs the secret {name}, which its folder does not hold; export {name}"
            )
        os.environ[variable] = folder.secrets.values[variable] = value


def shell_filter(secrets: Secrets) -> list[str]:
    """Return the shell lines that mask secrets in a batch script's output. With no secret there are none."""
    names = [name for name in (*secrets.values, *secrets.carriers) if name.isidentifier()]
    return [_SHELL_FILTER.replace("NAMES", " ".join(names))] if names else []


def _variables(config: Any) -> list[str]:
    return PLACEHOLDER.findall(json.dumps(config))
