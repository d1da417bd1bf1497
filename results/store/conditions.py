"""What two rows must have in common, besides their code and inputs, for their times to be compared."""

import json

from results.store.records import Point
from results.store.state import State

SOURCE = "source of latency"
THREADS = "threads"

_LIBRARIES = ("torch", "diffusers", "transformers", "triton", "cuda", "cudnn", "nccl", "nccl backend")

# The value of each condition, by its name and its scope. Only conditions of one scope are compared.
Conditions = dict[tuple[str, str], str]


def of(point: Point, state: State) -> Conditions:
    """Return the conditions under which a point was timed, as far as its records tell.

    Points that differ in `env` were asked to differ in their variables, and so perhaps in their libraries.
    """
    if not state.records:
        return {}
    record, env = state.records[0], json.dumps(point.config.get("env"), sort_keys=True)
    versions = {name: record.environment[name] for name in _LIBRARIES if name in record.environment}
    found = {(name, env): value for name, value in (record.conditions | versions).items()}
    if source := record.columns.get("latency_source"):
        found[SOURCE, ""] = str(source)
    return found


def differing(ours: Conditions, theirs: Conditions) -> dict[str, tuple[str, str]]:
    """Return the conditions that both have recorded with different values, by name."""
    return {key[0]: (ours[key], theirs[key]) for key in ours if theirs.get(key, ours[key]) != ours[key]}


def unscoped(conditions: Conditions) -> Conditions:
    """Return the conditions in one scope, for a point and its baseline, which should agree in all."""
    return {(name, ""): value for (name, _), value in conditions.items()}
