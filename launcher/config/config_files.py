"""This module prepares a YAML file for Hydra: it finds the file's package and completes its defaults list."""

import re
from pathlib import Path
from typing import Any

from launcher.config import hydra_keys, spelling, yaml_files
from launcher.config.limits import FileLimits
from launcher.config.schema import Schema
from results.keys import flatten
from workloads.spec import BadInput

CONF = Path(__file__).resolve().parents[2] / "conf"

_PREAMBLE = re.compile(r"(?:[ \t]*(?:[#%].*|---.*)?\r?\n)*")
_PACKAGE = re.compile(r"#\s*@package[ \t]+(\S+)")
_GLOBAL = "_global_"


def read(path: Path, group: str, limits: FileLimits, is_primary: bool) -> tuple[str | None, Any]:
    """Return a file's package and its contents. A package of None puts the keys under the file's group."""
    text, data = yaml_files.read(path, limits)
    if not isinstance(data, dict | list | None):
        raise BadInput(f"{path} must hold KEY: VALUE lines")
    package = package_in_header(text)
    if group == "site":
        data = _site_keys(path, data, package)
    if group in ("site", "experiment"):
        package = package or _GLOBAL
    if data is None:
        data = {}
    if isinstance(data, dict):
        if is_primary and path.parent != CONF:
            data["defaults"] = _with_our_defaults(path, data.get("defaults") or [], limits)
        if "hydra" in data and (package == _GLOBAL or not group):
            _prepare_hydra_keys(path, data)
    return package, data


def package_in_header(text: str) -> str | None:
    """Return the name in a file's `# @package NAME` line, which may follow other comments."""
    preamble = _PREAMBLE.match(text)
    header = _PACKAGE.search(preamble[0] if preamble else "")
    return header[1] if header else None


def _site_keys(path: Path, data: Any, package: str | None) -> dict[str, Any]:
    if not data:
        raise BadInput(f"{path} is empty; conf/site/example.yaml shows what a site file holds")
    if not isinstance(data, dict):
        raise BadInput(f"{path} must hold KEY: VALUE lines")
    has_only_launcher_keys = not data.keys() & Schema.FIELDS.keys()
    if has_only_launcher_keys and not package:
        data = {"defaults": data.pop("defaults", []), "launcher": data}
    if data.get("launcher", {}) is None:  # a heading with nothing under it
        del data["launcher"]
    return data


def _with_our_defaults(path: Path, entries: Any, limits: FileLimits) -> list[Any]:
    """Return the defaults list of a user's primary config, with our schema and the groups that it omits."""
    if not isinstance(entries, list):
        raise BadInput(f"{path}: defaults must be a list, with entries such as `- parallel: ring`")
    includes_ours = "config" in entries and path.stem != "config"
    if includes_ours or "schema" in entries:
        return entries

    _, our_config = yaml_files.read(CONF / "config.yaml", limits)
    defaults, remaining = [], list(entries)
    for entry in our_config["defaults"]:
        if entry == "_self_":
            continue
        # The user's choice for one of our groups takes its place, because the order of merging matters.
        chosen = next((theirs for theirs in remaining if _group_of(theirs) == _group_of(entry)), None)
        if chosen:
            remaining.remove(chosen)
        defaults.append(chosen or entry)
    overrides = [entry for entry in remaining if _group_of(entry).startswith("override ")]
    defaults += [entry for entry in remaining if entry not in overrides]
    if "_self_" not in defaults:
        defaults.append("_self_")
    return defaults + overrides  # Hydra wants the overrides last


def _group_of(entry: Any) -> str:
    name = next(iter(entry), "") if isinstance(entry, dict) else entry
    return str(name).lstrip("/")


def _prepare_hydra_keys(path: Path, data: dict[str, Any]) -> None:
    """Drop the empty headings under `hydra`, and write each value of `hydra.sweeper.params` as text."""
    section = data["hydra"] or {}
    if not isinstance(section, dict):
        raise BadInput(f"{path}: hydra must hold KEY: VALUE lines")
    data["hydra"] = {key: value for key, value in section.items() if value is not None}
    if "searchpath" in data["hydra"]:
        raise BadInput(f"{path}: {hydra_keys.refusal('hydra.searchpath')}")
    sweeper = section.get("sweeper")
    if isinstance(sweeper, dict) and isinstance(sweeper.get("params"), dict):
        params = {}
        for key, value in flatten(sweeper["params"]).items():
            if isinstance(value, list):
                raise BadInput(
                    f"{path}: hydra.sweeper.params.{key} is a list; write it as on the command line: 1,2,4"
                )
            params[key] = "null" if value is None else str(spelling.as_text(value))
        sweeper["params"] = params
