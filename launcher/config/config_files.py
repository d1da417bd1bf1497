"""Prepares a file of a config group for Hydra: where its keys go, and what becomes of its `hydra` keys."""

import re
from pathlib import Path
from typing import Any

from launcher.config import spelling, yaml_files
from launcher.config.limits import FileLimits
from launcher.config.overrides import hydra_refusal
from launcher.config.schema import Schema
from results.keys import flatten
from workloads.spec import BadInput

_PREAMBLE = re.compile(r"(?:[ \t]*(?:[#%].*|---.*)?\r?\n)*")
_PACKAGE = re.compile(r"#\s*@package[ \t]+(\S+)")
_GLOBAL = "_global_"
_ENV, _PARAMS = "job.env_set.", "sweeper.params."


def read(path: Path, group: str, limits: FileLimits) -> tuple[str | None, Any]:
    """A file's package, or None for its group's, and its contents."""
    text, data = yaml_files.read(path, limits)
    if not isinstance(data, dict | list | None):
        raise BadInput(f"{path} must hold KEY: VALUE lines")
    preamble = _PREAMBLE.match(text)
    header = _PACKAGE.search(preamble[0] if preamble else "")
    package = header[1] if header else None
    if group == "site":
        if not data:
            raise BadInput(f"{path} is empty; conf/site/example.yaml shows what a site file holds")
        if not isinstance(data, dict):
            raise BadInput(f"{path} must hold KEY: VALUE lines")
        if not package and not data.keys() & {*Schema.FIELDS, "hydra"}:  # it has only a launcher's keys
            data = {"defaults": data.pop("defaults", []), "launcher": data}
        package = package or _GLOBAL
        if data.get("launcher", {}) is None:  # a heading with nothing under it
            del data["launcher"]
    if isinstance(data, dict):
        _refuse_hydra_groups(path, data.get("defaults"))
        if "hydra" in data and (package == _GLOBAL or not group):
            _adopt_hydra_keys(path, data)
    return package, {} if data is None else data


def _refuse_hydra_groups(path: Path, defaults: Any) -> None:
    for entry in defaults if isinstance(defaults, list) else []:
        for name in entry if isinstance(entry, dict) else [entry]:
            if found := re.search(r"(?:^|[ /])(hydra/\S+)", str(name)):
                raise BadInput(f"{path}: {hydra_refusal(found[1])}")


def _adopt_hydra_keys(path: Path, data: dict[str, Any]) -> None:
    """Move `hydra.job.env_set` to `env`, leave `hydra.sweeper.params` to be merged, and refuse the rest."""
    given = flatten({"hydra": data.pop("hydra")})
    env, params = {}, {}
    for key, value in given.items():
        name = key.removeprefix("hydra.")
        if name.startswith(_ENV):
            env[name.removeprefix(_ENV)] = value
        elif name.startswith(_PARAMS):
            if isinstance(value, list):
                raise BadInput(f"{path}: {key} is a list; write it as on the command line, as in 1,2,4")
            params[name.removeprefix(_PARAMS)] = "null" if value is None else str(spelling.as_text(value))
        elif value is not None:
            raise BadInput(f"{path}: {hydra_refusal(key)}")
    if params:
        data["hydra"] = {"sweeper": {"params": params}}
    if env and isinstance(ours := data.get("env") or {}, dict):
        if twice := env.keys() & ours.keys():
            raise BadInput(f"{path}: {min(twice)} is in both env and hydra.job.env_set; keep one")
        data["env"] = env | ours
