"""Experiment files: several grids joined into one sweep.

    common: {model: pixart, n_gpus: 8}
    grids:
      - {parallel: ulysses, degree: [8, 4]}
      - {parallel: tensor}

A list is swept; any other value is taken as it stands.
"""

import difflib
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from launcher.config import spelling, yaml_files
from launcher.config.limits import FileLimits
from launcher.config.overrides import parse
from workloads.spec import BadInput

_SHAPE = "an experiment has `grids`, a list of KEY: VALUE mappings, and may have `common`, one such mapping"


def available(directories: list[Path]) -> dict[str, Path]:
    """The experiment files by name. An earlier directory wins."""
    files = [file for d in reversed(directories) for file in sorted(d.glob("experiment/*.y*ml"))]
    return {file.stem: file for file in files}


def read(name: str, directories: list[Path], limits: FileLimits | None = None) -> list[list[str]]:
    """Each grid of the experiment, as overrides."""
    known = available(directories)
    if name not in known:
        close = difflib.get_close_matches(name.lower(), known, 1)
        hint = f"did you mean {close[0]}?" if close else f"there are: {', '.join(sorted(known))}"
        raise BadInput(f"experiment={name} is not in an experiment/ folder; {hint}")
    path = known[name]
    _, data = yaml_files.read(path, limits or FileLimits())
    if not data:
        raise BadInput(f"{path} is empty; {_SHAPE}")
    if not isinstance(data, dict):
        raise BadInput(f"{path} is not a mapping; {_SHAPE}")
    if unknown := data.keys() - {"common", "grids"}:
        raise BadInput(f"{path} has the key `{min(map(str, unknown))}`; {_SHAPE}")
    common, grids = data.get("common") or {}, data.get("grids")
    if not (isinstance(grids, list) and grids and all(isinstance(one, dict) for one in [common, *grids])):
        raise BadInput(f"{path}: {_SHAPE}")
    joined = [_flat(path, common) | _flat(path, grid) for grid in grids]
    return [[_override(path, key, value) for key, value in grid.items()] for grid in joined]


def _flat(path: Path, mapping: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested keys. `workload: {steps: 4}` means `workload.steps: 4`."""
    flat: dict[str, Any] = {}
    for key, value in mapping.items():
        leaves = (
            _flat(path, value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
        )
        if twice := flat.keys() & leaves.keys():
            raise BadInput(f"{path}: {min(twice)} is given twice")
        flat |= leaves
    return flat


def _override(path: Path, key: str, value: Any) -> str:
    if key.lstrip("+") == "experiment":
        raise BadInput(
            f"{path}: an experiment cannot include itself or another; join them with -m experiment=a,b"
        )
    if value == []:
        raise BadInput(f"{path}: {key} has no values")
    return f"{key}={','.join(map(_literal, value if isinstance(value, list) else [value]))}"


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_literal(inner)}" for key, inner in value.items()) + "}"
    if (both := spelling.readings(value)) and parse(f"key={both[0]}").value() == both[1]:
        return both[0]  # Hydra reads it as YAML does. Others, such as `no`, stay marked
    if value is None or isinstance(value, int):
        return "null" if value is None else str(value)
    return QuotedString(str(value), Quote.single).with_quotes()
