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

import yaml
from hydra.core.override_parser.types import Quote, QuotedString

from launcher.config import yaml_files
from workloads.spec import BadInput

_SHAPE = "an experiment has `grids`, a list of KEY: VALUE mappings, and may have `common`, one such mapping"


class _Loader(yaml_files.Loader):
    """PyYAML lets the last of two equal keys win in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def available(directories: list[Path]) -> dict[str, Path]:
    """By name. An earlier directory wins."""
    files = [file for d in reversed(directories) for file in sorted(d.glob("experiment/*.y*ml"))]
    return {file.stem: file for file in files}


def read(name: str, directories: list[Path]) -> list[list[str]]:
    """Each grid of the experiment, as overrides."""
    known = available(directories)
    if name not in known:
        close = difflib.get_close_matches(name.lower(), known, 1)
        hint = f"did you mean {close[0]}?" if close else f"there are: {', '.join(sorted(known))}"
        raise BadInput(f"experiment={name} is not in an experiment/ folder; {hint}")
    path = known[name]
    data = _parse(path)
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


def _parse(path: Path) -> Any:
    try:
        return yaml.load(path.read_bytes(), _Loader)  # given bytes, PyYAML reads a UTF-8 or UTF-16 BOM
    except yaml.MarkedYAMLError as error:
        problem = (
            "a tab cannot stand here in YAML; use spaces" if "'\\t'" in str(error.problem) else error.problem
        )
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadInput(f"{path}{line}: {problem}") from None
    except yaml.reader.ReaderError as error:
        raise BadInput(f"{path} is not UTF-8 text (byte {error.position}); save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise BadInput(f"{path} cannot be read: {error}") from None


def _flat(path: Path, mapping: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """`workload: {steps: 4}` means `workload.steps: 4`."""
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
    if value == []:
        raise BadInput(f"{path}: {key} has no values")
    return f"{key}={','.join(map(_literal, value if isinstance(value, list) else [value]))}"


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_literal(inner)}" for key, inner in value.items()) + "}"
    if value is None or isinstance(value, bool | int | float):
        return "null" if value is None else str(value)
    return QuotedString(str(value), Quote.single).with_quotes()
