"""Passes a sweep's secrets to its jobs, in the environment that they inherit."""

import json
import os
from collections.abc import Iterable
from typing import Any

from results.store.folder import SweepFolder
from results.store.records import Plan, Point
from results.store.secrets import PLACEHOLDER, PREFIX, Secrets
from workloads.spec import BadInput

# A node may have no Python until the set-up lines have run. The filter is no child of the script, or a
# `wait` among them would never return. The last line lets it finish, as Slurm kills what outlives the script.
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
    for point in plan.points if plan.secrets else ():
        if _variables(point.config["launcher"].get("sbatch")):
            raise BadInput("launcher.sbatch would write a secret into the script; give it as +env.NAME=VALUE")
    return plan


def take_from_environment(folder: SweepFolder, points: Iterable[Point]) -> None:
    """Find the secrets that a stored plan's points need, under the names that they had, and pass them on."""
    stored = set(folder.plan.secrets or ())
    needed = {name for point in points if stored for name in _variables(point.config)}
    for variable in sorted(needed & stored):
        name = variable.removeprefix(PREFIX)
        if (value := folder.secrets.values.get(variable, os.environ.get(name))) is None:
            raise BadInput(
                f"the sweep needs the secret {name}, which its folder does not hold; export {name}"
            )
        os.environ[variable] = folder.secrets.values[variable] = value


def shell_filter(secrets: Secrets) -> list[str]:
    """Return the lines that mask secrets in all that a batch script goes on to print, if there are any."""
    names = [name for name in (*secrets.values, *secrets.carriers) if name.isidentifier()]
    return [_SHELL_FILTER.replace("NAMES", " ".join(names))] if names else []


def _variables(config: Any) -> list[str]:
    return PLACEHOLDER.findall(json.dumps(config))
