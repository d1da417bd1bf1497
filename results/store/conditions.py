"""This module finds the conditions, such as library versions, that rows must share to be compared."""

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

    Their scope is the point's `env`, because a user who sweeps `env` means the libraries and variables to
    differ.
    """
    if not state.records:
        return {}
    record = state.records[0]
    env = json.dumps(point.config.get("env"), sort_keys=True)
    versions = {name: record.environment[name] for name in _LIBRARIES if name in record.environment}
    found = {(name, env): value for name, value in (record.conditions | versions).items()}
    if source := record.columns.get("latency_source"):
        found[SOURCE, ""] = str(source)
    return found


def differing(ours: Conditions, theirs: Conditions) -> dict[str, tuple[str, str]]:
    """Return the conditions that both have recorded with different values, by name."""
    different = [key for key in ours if key in theirs and ours[key] != theirs[key]]
    return {name: (ours[name, scope], theirs[name, scope]) for name, scope in different}


def unscoped(conditions: Conditions) -> Conditions:
    """Return the conditions without their scopes, to compare a point with its baseline in all of them."""
    return {(name, ""): value for (name, _), value in conditions.items()}
