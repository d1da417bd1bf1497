"""What the planner asks of a workload. No torch here, nor in any workload's `spec` module."""

import importlib
from dataclasses import dataclass, field
from typing import Any, ClassVar

from parallel.layout import AXES
from parallel.rules import Limits

Config = dict[str, Any]

# The relative error allowed to one forward pass, and to a result that many passes have fed back into.
# docs/checks.md says how they were chosen.
ONE_PASS = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
MANY_PASSES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}


class BadInput(Exception):
    """Something that the user must change. The message names the cause, and the fix where there is one."""


@dataclass(frozen=True)
class Work:
    """A piece of work, whatever layout runs it."""

    limits: Limits
    # Saved tensors, and how far each may be from one rank's (None: reported, not judged).
    tolerances: dict[str, float | None] = field(default_factory=dict)
    steps: int = 1  # a layout is exact if it is so for this many steps
    always_exact: tuple[str, ...] = ()  # the tensors that a stale layout must also get right
    model: str | None = None
    weights: str | None = None
    skipped: str | None = None  # why no layout can run it


@dataclass
class WorkloadSpec:
    """The schema of `workload`. A subclass adds its keys as fields."""

    name: str = "???"
    target: str = "???"  # the `Workload` class that ranks run

    # Values for the top-level keys that were left at null.
    DEFAULTS: ClassVar[Config] = {"dtype": "float32", "warmup_runs": 1, "repeats": 5, "compile": False}
    # The keys hand the layout on to another program, so a baseline resolves them again for one rank.
    KEYS_NAME_LAYOUT: ClassVar[bool] = False
    # If not, each rank works for itself: a layout is only a number of ranks, and there is no baseline.
    SPLITS_WORK: ClassVar[bool] = True

    @classmethod
    def describe(cls, config: Config) -> Work:
        """Check a point's resolved config, and fill in its nulls so that equal points compare equal.

        This one serves a workload that is given by YAML alone, and names its layouts in `workload.axes`.
        """
        workload = config["workload"]
        if not isinstance(workload.get("target"), str):
            raise BadInput("workload.target must name the class that ranks run, as package.module.Class")
        axes = workload.get("axes", [])
        if not isinstance(axes, list) or not all(axis in AXES for axis in axes):
            raise BadInput(f"workload.axes={axes} must be a list drawn from: {', '.join(AXES)}")
        workload.setdefault("name", workload["target"].rpartition(".")[2])
        fill(config, **cls.DEFAULTS)
        config["model"] = None
        checked = ["output"] if workload.get("check", True) else []
        return Work(Limits(axes=tuple(axes)), dict.fromkeys(checked, ONE_PASS[config["dtype"]]))

    @classmethod
    def modules(cls, config: Config) -> list[str]:
        """What to import once, before ranks are forked: the least likely to initialise CUDA first."""
        target = config["workload"]["target"]
        return [target.rpartition(".")[0]] if target == cls.target else []

    @classmethod
    def flops(cls, config: Config) -> float | None:
        """Roughly the arithmetic of one run, over all ranks. None if unknown."""
        return None

    @classmethod
    def host_memory(cls, config: Config) -> int | None:
        """Roughly the most bytes of host memory that each rank needs. None if unknown."""
        return None

    @classmethod
    def fetch(cls, config: Config) -> None:
        """Download what the point needs. The launcher calls it before any job, so ranks need no network."""


def fill(config: Config, **defaults: Any) -> None:
    for key, value in defaults.items():
        if config.get(key) is None:
            config[key] = value


def require_at_least(config: Config, minimum: float, *keys: str) -> None:
    """Each dotted key is null, or `minimum` or more."""
    for key in keys:
        value: Any = config
        for part in key.split("."):
            value = value[part]
        if value is not None and not minimum <= value < float("inf"):
            raise BadInput(f"{key}={value} is out of range: it must be {minimum:g} or more")


def compile_on_gpu(config: Config, worthwhile: bool = True) -> None:
    """Only a rank knows what `device=auto` finds, so `compile` stays null where that would decide."""
    if not worthwhile or config["device"] == "cpu":
        fill(config, compile=False)


def require_one_of(key: str, value: Any, choices: Any) -> None:
    if value is not None and value not in choices:
        raise BadInput(f"{key}={value} is not one of: {', '.join(choices)}")


def locate(path: str) -> Any:
    """The object at `package.module.name`."""
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)
