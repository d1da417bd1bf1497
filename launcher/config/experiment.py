"""This module reads experiment files.

A file in Hydra's usual form is left for Hydra to compose. A file in our form joins several grids:

    common: {model: pixart, n_gpus: 8}
    grids:
      - {parallel: ulysses, degree: [8, 4]}
      - {parallel: tensor}

In a grid, a list is swept, and any other value is taken as it stands.
"""

from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from launcher.config import config_files, errors, spelling, yaml_files
from launcher.config.limits import FileLimits
from launcher.config.overrides import parse
from workloads.spec import BadInput

_SHAPE = (
    "an experiment starts with `# @package _global_`, or else has `grids`, a list of KEY: VALUE mappings, "
    "and may have `common`, one such mapping"
)


def available(directories: list[Path]) -> dict[str, Path]:
    """Return the experiment files by name. If two directories have a name, the earlier one wins."""
    files = {}
    for directory in reversed(directories):
        folder = directory / "experiment"
        for file in sorted(folder.rglob("*.y*ml")):
            files[str(file.relative_to(folder).with_suffix(""))] = file
    return files


def read(name: str, directories: list[Path], limits: FileLimits | None = None) -> list[list[str]]:
    """Return the overrides of each grid of an experiment. One in Hydra's form is a single choice."""
    known = available(directories)
    if name not in known:
        hint = errors.suggestion(name, sorted(known))
        raise BadInput(f"experiment={name} is not in an experiment/ folder; {hint}")
    path = known[name]
    text, data = yaml_files.read(path, limits or FileLimits())
    if not data:
        raise BadInput(f"{path} is empty; {_SHAPE}")
    if not isinstance(data, dict):
        raise BadInput(f"{path} is not a mapping; {_SHAPE}")
    if "grids" not in data and ("defaults" in data or config_files.package_in_header(text)):
        return [[f"+experiment={name}"]]

    unknown = data.keys() - {"common", "grids"}
    if unknown:
        raise BadInput(f"{path} has the key `{min(map(str, unknown))}`; {_SHAPE}")
    common, grids = data.get("common") or {}, data.get("grids")
    if not (isinstance(grids, list) and grids and all(isinstance(part, dict) for part in [common, *grids])):
        raise BadInput(f"{path}: {_SHAPE}")
    overrides = []
    for grid in grids:
        values = _flattened(path, common) | _flattened(path, grid)
        overrides.append([_override(path, key, value) for key, value in values.items()])
    return overrides


def _flattened(path: Path, mapping: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested keys, so that `workload: {steps: 4}` means `workload.steps: 4`."""
    flat: dict[str, Any] = {}
    for key, value in mapping.items():
        if isinstance(value, dict):
            leaves = _flattened(path, value, f"{prefix}{key}.")
        else:
            leaves = {f"{prefix}{key}": value}
        repeated = flat.keys() & leaves.keys()
        if repeated:
            raise BadInput(f"{path}: {min(repeated)} is given twice")
        flat |= leaves
    return flat


def _override(path: Path, key: str, value: Any) -> str:
    if key.lstrip("+") == "experiment":
        raise BadInput(
            f"{path}: an experiment cannot include itself or another; join them with -m experiment=a,b"
        )
    if value == []:
        raise BadInput(f"{path}: {key} has no values")
    values = value if isinstance(value, list) else [value]
    return f"{key}={','.join(map(_literal, values))}"


def _literal(value: Any) -> str:
    """Write a YAML value in Hydra's override grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_literal(inner)}" for key, inner in value.items()) + "}"
    readings = spelling.readings(value)
    if readings:
        text, parsed = readings
        if parse(f"key={text}").value() == parsed:
            return text  # Hydra reads it as YAML does. Other words, such as `no`, keep their mark
    if value is None or isinstance(value, int):
        return "null" if value is None else str(value)
    return QuotedString(str(value), Quote.single).with_quotes()
