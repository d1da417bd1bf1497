"""This module translates the keys of Hydra's submitit launcher, `hydra.launcher.*`, into our keys.

The plugin asks for one size for all jobs. Here each point asks for the GPUs that it needs, so the plugin's
sizes describe the largest point of the sweep, and smaller points ask for less.
"""

import json
import math
import re
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, make_dataclass
from typing import Any, Optional

from launcher.config.schema import LAUNCHERS
from parallel.layout import ranks_per_node
from workloads.config import PointConfig
from workloads.spec import BadInput, Config

PREFIX = "hydra.launcher."
_PLUGIN = "hydra_plugins.hydra_submitit_launcher.submitit_launcher"
CLASS_PATHS = {"slurm": f"{_PLUGIN}.SlurmLauncher", "local": f"{_PLUGIN}.LocalLauncher"}  # by our launcher

_GPU_GRES = re.compile(r"(?:gres[:/])?gpu(?::(?!\d+$)(?P<type>[^:]+))?(?::(?P<count>\d+))?")
_START_AND_STOP_S = 120


@dataclass(frozen=True)
class Rule:
    """A Rule says what one key of the plugin becomes."""

    type: Any
    meaning: str
    # It is given the key's value and all of the plugin's keys, and returns values by our dotted keys.
    translate: Callable[[Any, Config], Config] = lambda value, keys: {}


def _renamed(kind: Any, our_key: str) -> Rule:
    return Rule(kind, f"`{our_key}`", lambda value, keys: {our_key: value})


def _time_limits(minutes: int, keys: Config) -> Config:
    seconds = 60 * minutes
    if keys["_target_"] == CLASS_PATHS["local"]:
        return {"timeout": float(seconds)}
    # A point that used all of its job's time would be requeued again and again.
    return {"launcher.time": minutes, "timeout": max(seconds - _START_AND_STOP_S, seconds / 2)}


def _gpu_request(option: str, gpus: int | None) -> Config:
    if gpus == 0:
        return {"launcher.gpu_request": "none"}
    return {"launcher.gpu_request": option} | ({"launcher.gpus_per_node": gpus} if gpus else {})


def _gres(text: str, keys: Config) -> Config:
    ours: Config = {}
    gpu = _gpu_in_gres(text)
    if gpu:
        ours = _gpu_request("gres", _gpus_per_node(keys))
        if gpu["type"]:
            ours["launcher.gpu_type"] = gpu["type"]
    others = [part for part in text.split(",") if not _GPU_GRES.fullmatch(part)]
    if others:
        ours["launcher.sbatch.gres"] = ",".join(others)
    return ours


def _tasks_per_node(tasks: int, keys: Config) -> Config:
    if _gpus_per_node(keys) or not _counts_ranks(keys):
        return {}
    return {"launcher.gpus_per_node": tasks}


def _cpus_per_task(cpus: int, keys: Config) -> Config:
    gpus = _gpus_per_node(keys)
    ranks_per_task = gpus / keys.get("tasks_per_node", 1) if gpus else keys.get("gpus_per_task") or 1
    return {"launcher.cpus_per_rank": math.ceil(cpus / max(ranks_per_task, 1))}


def _sbatch_options(options: Config, keys: Config) -> Config:
    ours = {}
    for name, value in options.items():
        section = "launcher" if name in ("time", "mem", "exclusive") else "launcher.sbatch"
        ours[f"{section}.{name.replace('_', '-')}"] = value
    return ours


RULES = {
    "partition": _renamed(str, "launcher.partition"),
    "account": _renamed(str, "launcher.account"),
    "qos": _renamed(str, "launcher.qos"),
    "constraint": _renamed(str, "launcher.constraint"),
    "exclude": _renamed(str, "launcher.sbatch.exclude"),
    "comment": _renamed(str, "launcher.sbatch.comment"),
    "name": _renamed(str, "launcher.job_name"),
    "timeout_min": Rule(int, "`launcher.time`, and a `timeout` for each point that fits in it", _time_limits),
    "mem_gb": Rule(float, "`launcher.mem`", lambda size, keys: {"launcher.mem": f"{size:g}G"}),
    "mem_per_cpu": _renamed(str, "launcher.mem_per_cpu"),
    "mem_per_gpu": _renamed(str, "launcher.mem_per_gpu"),
    "cpus_per_task": Rule(int, "`launcher.cpus_per_rank`, divided among the task's GPUs", _cpus_per_task),
    "cpus_per_gpu": _renamed(int, "launcher.cpus_per_rank"),
    "gpus_per_node": Rule(
        int,
        "`launcher.gpus_per_node`, the most ranks on a node, and `launcher.gpu_request`",
        lambda gpus, keys: _gpu_request("gpus_per_node", gpus),
    ),
    "gpus_per_task": Rule(
        int,
        "`launcher.gpu_request`, and with `tasks_per_node` also `launcher.gpus_per_node`",
        lambda gpus, keys: _gpu_request("gpus_per_task", gpus and _gpus_per_node(keys)),
    ),
    "gres": Rule(
        str, "`launcher.gpus_per_node` and `launcher.gpu_type`; other resources go to sbatch", _gres
    ),
    "nodes": Rule(int, "Checked: the largest point must take this many nodes"),
    "tasks_per_node": Rule(
        int, "Checked, if over 1: the largest point must have this many ranks on a node", _tasks_per_node
    ),
    "setup": _renamed(list[str], "launcher.setup"),
    "srun_args": _renamed(list[str], "launcher.srun_args"),
    "python": _renamed(str, "launcher.python"),
    "additional_parameters": Rule(
        dict[str, Any], "`launcher.sbatch`, or our key for that option if there is one", _sbatch_options
    ),
    "array_parallelism": _renamed(int, "launcher.max_jobs"),
    "max_num_timeout": _renamed(int, "launcher.max_requeues"),
    "signal_delay_s": Rule(int, "No effect: a job requeues itself before its time limit"),
    "stderr_to_stdout": Rule(bool, "No effect: both streams always go to one log"),
    "submitit_folder": Rule(str, "No effect: scripts and logs are in the sweep folder"),
}
_FIELDS = [(name, Optional[rule.type], None) for name, rule in RULES.items()]  # noqa: UP045
SCHEMA = make_dataclass("hydra.launcher", [("_target_", str, ""), *_FIELDS])

# These sbatch options have another name among the plugin's keys.
_KEY_OF_OPTION = {"ntasks_per_node": "tasks_per_node", "job_name": "name"}
_LEAST = dict.fromkeys(("nodes", "tasks_per_node", "cpus_per_task", "cpus_per_gpu", "timeout_min"), 1)
_LEAST |= {"gpus_per_node": 0, "gpus_per_task": 0}


@dataclass(frozen=True)
class Translation:
    """A Translation records what became of the plugin's keys in one point, and the size that they ask for."""

    lines: tuple[str, ...] = ()  # the plan shows these
    nodes: int | None = None
    tasks_per_node: int | None = None
    gpus_per_task: int = 1


def translate(config: Config, typed_keys: Container[str]) -> Translation | None:
    """Write the `hydra.launcher` keys of a resolved config into our keys, in place.

    If both forms of a key are set, the one on the command line wins. In a tie, our form wins.
    """
    if config["hydra"]["launcher"] is None:
        return None
    keys = _given_keys(config["hydra"]["launcher"])
    launcher = config["launcher"]["name"]
    our_values: Config = {}
    lines = [f"hydra/launcher=submitit_{launcher} -> launcher={launcher}"]
    for name, rule in RULES.items():
        if name not in keys:
            continue
        changes = rule.translate(keys[name], keys)
        if launcher == "local":
            changes = {key: value for key, value in changes.items() if key == "timeout"}
        is_typed = PREFIX + name in typed_keys
        overridden = [key for key in changes if key in typed_keys or (not is_typed and _is_set(config, key))]
        if name == "timeout_min" and launcher == "slurm":
            overridden += ["launcher.time"] if "time" in keys.get("additional_parameters", {}) else []
            if "launcher.time" in overridden:  # the timeout was made to fit a time that no longer holds
                del changes["timeout"]
        outcomes = []
        for our_key, value in changes.items():
            if our_key in overridden:
                outcomes.append(f"overridden by {our_key}")
            else:
                our_values[our_key] = value
                outcomes.append(f"{our_key}={_shown(value)}")
        if not outcomes:
            outcomes = ["checked against the points" if name in ("nodes", "tasks_per_node") else "no effect"]
        lines.append(f"{PREFIX}{name}={_shown(keys[name])} -> {', '.join(outcomes)}")
    for our_key, value in our_values.items():
        section, name = _section_of(config, our_key)
        section[name] = value
    tasks = keys.get("tasks_per_node", 1)
    gpus_per_task = keys.get("gpus_per_task") or 1
    return Translation(tuple(lines), keys.get("nodes"), tasks if tasks > 1 else None, gpus_per_task)


def require_matching_sizes(points: Iterable[tuple[Translation, PointConfig[Any]]], appending: bool) -> None:
    """Raise `BadInput` if `nodes` or `tasks_per_node` contradicts the size of the largest point.

    The largest point may already be stored when `appending`, so then only a point that is too large fails.
    """
    configs_by_size: dict[Translation, list[PointConfig[Any]]] = {}
    for translation, config in points:
        size = Translation((), translation.nodes, translation.tasks_per_node, translation.gpus_per_task)
        configs_by_size.setdefault(size, []).append(config)

    for size, configs in configs_by_size.items():
        largest = max(configs, key=lambda config: config.n_gpus)
        ranks = ranks_per_node(largest.n_gpus, largest.launcher.get("gpus_per_node") or largest.n_gpus)
        nodes = largest.n_gpus // ranks
        asked_ranks = size.tasks_per_node and size.tasks_per_node * size.gpus_per_task
        sizes = [("nodes", size.nodes, size.nodes, nodes)]
        sizes.append(("tasks_per_node", size.tasks_per_node, asked_ranks, ranks))
        for name, value, asked, needed in sizes:
            if asked and (needed > asked or (needed < asked and not appending)):
                raise BadInput(
                    f"{PREFIX}{name}={value} contradicts the largest point, whose n_gpus={largest.n_gpus} "
                    f"takes {nodes} × {ranks} (nodes × ranks on each). A point's size comes from n_gpus or "
                    f"degree, and its nodes from gpus_per_node; change those, or set {PREFIX}{name}=null"
                )


def _given_keys(section: Config) -> Config:
    """Return the keys that are set. As in the plugin, `additional_parameters` overrides the other keys."""
    keys = {name: value for name, value in section.items() if value not in (None, [], {})}
    other_options = {}
    for option, value in keys.pop("additional_parameters", {}).items():
        name = str(option).lstrip("-").replace("-", "_")
        name = _KEY_OF_OPTION.get(name, name)
        if name == "gpus":
            raise BadInput(
                f"{PREFIX}additional_parameters.gpus is not supported, because each point asks for its GPUs; "
                f"give n_gpus={value}, and {PREFIX}gpus_per_node"
            )
        if name not in RULES or RULES[name].type not in (str, int):
            other_options[name] = value
        elif value is not None:
            keys[name] = str(value) if RULES[name].type is str else value
    if other_options:
        keys["additional_parameters"] = other_options
    for name, least in _LEAST.items():
        if name in keys and (type(keys[name]) is not int or keys[name] < least):
            raise BadInput(f"{PREFIX}{name}={keys[name]} must be a whole number, {least} or more")
    return keys


def _counts_ranks(keys: Config) -> bool:
    """Return whether the plugin's keys ask for several Slurm tasks, so that their number limits the ranks.

    A job with a single task starts its ranks itself, so its `tasks_per_node=1` says nothing about them.
    """
    return bool(keys.get("tasks_per_node", 1) > 1 or keys.get("nodes", 1) > 1)


def _gpu_in_gres(text: str) -> re.Match[str] | None:
    matches = [match for match in map(_GPU_GRES.fullmatch, text.split(",")) if match]
    if len(matches) > 1:
        raise BadInput(f"{PREFIX}gres={text} names GPUs twice; a point runs on GPUs of one type")
    return matches[0] if matches else None


def _gpus_per_node(keys: Config) -> int | None:
    """Return the number of GPUs that the plugin would ask for on each node, if its keys say."""
    counts = {}
    if "gpus_per_node" in keys:
        counts["gpus_per_node"] = keys["gpus_per_node"]
    gpu = _gpu_in_gres(keys.get("gres", ""))
    if gpu:
        counts["gres"] = int(gpu["count"] or 1)
    if "gpus_per_task" in keys and _counts_ranks(keys):
        counts["gpus_per_task"] = keys["gpus_per_task"] * keys.get("tasks_per_node", 1)
    if len(set(counts.values())) > 1:
        asked = " and ".join(f"{PREFIX}{name} asks for {count}" for name, count in counts.items())
        raise BadInput(f"the GPUs on a node are given twice: {asked}; keep one of them")
    return next(iter(counts.values()), None)


def _section_of(config: Config, key: str) -> tuple[Config, str]:
    *path, name = key.split(".", 2)
    for part in path:
        config = config[part]
    return config, name


def _is_set(config: Config, key: str) -> bool:
    """Return whether one of our keys has another value than its default."""
    section, name = _section_of(config, key)
    if key.startswith("launcher.sbatch."):
        return name in section
    defaults = LAUNCHERS["slurm"]() if key.startswith("launcher.") else PointConfig()
    return bool(section[name] != getattr(defaults, name))


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.10g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
