"""This module defines `WorkloadSpec`, through which the planner learns about a workload.

Neither this module nor any workload's `spec` module may import torch.
"""

import importlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from parallel.layout import AXES, Axis
from parallel.rules import Limits
from results.errors import ShardsweepError
from results.keys import value_at
from results.store.traits import Key, Kind, Match, Objective, Rate, Traits
from workloads.config import INCIDENTAL, NULL, LauncherSpec, PointConfig, Section

Config = dict[str, Any]  # a config without a schema of ours, such as that of a diffusers model

# The relative error allowed to one forward pass, and to a result that many passes have fed back into.
# docs/results.md says how they were chosen.
ONE_PASS = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
MANY_PASSES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}


class BadInput(ShardsweepError):
    """BadInput is raised for something that the user must change. Its message names the cause and the fix."""


@dataclass(frozen=True)
class Program:
    """A Program says how a user's program learns of its layout, other than through interpolations."""

    axes_with_args: tuple[Axis, ...]
    implied_axes: tuple[Axis, ...] | None  # the axes that it derives from WORLD_SIZE; None if undeclared


@dataclass(frozen=True)
class Task:
    """A Task describes what a point computes, whichever layout runs it."""

    limits: Limits
    # Saved tensors, and how far each may be from one rank's (None: reported, not judged).
    tolerances: dict[str, float | None] = field(default_factory=dict)
    steps: int = 1  # a layout is exact if it is so for this many steps
    always_exact: tuple[str, ...] = ()  # the tensors that even a lossy layout must also get right
    model: str | None = None
    weights: str | None = None
    skipped: str | None = None  # why no layout can run it
    objective: Objective | None = None
    program: Program | None = None
    shape: tuple[int | None, ...] = ()  # of its output, which a reference must share
    decodes: bool = False  # whether it runs a VAE, which `parallel.vae` can then spread
    lossy: tuple[str, ...] = ()  # keys that are exact methods elsewhere, but change this output


@dataclass(frozen=True)
class UserCode:
    """A UserCode names a class or function of the user's that ranks will import."""

    key: str
    path: str
    optional: bool = False  # without it the point is skipped, and the sweep goes on
    check: str | None = None  # the path of a function that takes it, and raises `BadInput` if it is unusable


class WorkloadSpec(Section):
    """A WorkloadSpec declares the keys under `workload`, and tells the launcher about the workload.

    A subclass adds its keys as annotated fields.
    """

    name: str = "???"
    """The workload's name, as rows show it."""
    target: Annotated[str, Key(Kind.WORK, Match.NEVER, per_job=True)] = "???"
    """The `Workload` class that ranks run, as `package.module.Class`."""

    # Values for the top-level keys that were left at null.
    DEFAULTS: ClassVar[Config] = {"dtype": "float32", "warmup_runs": 1, "repeats": 5, "compile": False}
    # Whether its keys pass the layout to another program. If so, a baseline resolves them again for one rank.
    KEYS_NAME_LAYOUT: ClassVar[bool] = False
    # The keys in which its ranks fill in `${point}` and `${point_dir}`.
    KEYS_NAMING_POINT: ClassVar[tuple[str, ...]] = ()
    # Whether its ranks only start another program, and so must leave the GPUs free.
    STARTS_PROGRAM: ClassVar[bool] = False
    # Whether the ranks share one computation. If not, a layout is only a number of ranks, with no baseline.
    SPLITS_WORK: ClassVar[bool] = True
    # Values of top-level keys that the baseline always has, whatever the other points have.
    BASELINE: ClassVar[Config] = {}
    # Whether a forecast can trace it. That takes the diffusion workload's denoising loop.
    TRACEABLE: ClassVar[bool] = False
    # Whether it has a denoising loop, whose steps `cache` can skip.
    CACHEABLE: ClassVar[bool] = False
    # Whether `offload` can keep its transformer's blocks in host memory.
    OFFLOADABLE: ClassVar[bool] = False
    # If it supports `quantize` and `sparsity`: the saved tensors that have an unrounded twin, as a check.
    UNROUNDED: ClassVar[tuple[str, ...]] = ()
    # Kinds for keys that are not its fields, by their full names.
    KEYS: ClassVar[dict[str, Key]] = {}
    # The limit that bounds each of its sizes, as in `{"steps": "max_steps"}`.
    SIZES: ClassVar[dict[str, str]] = {}
    # Keys, by their full names, that reach it only through an interpolation.
    UNUSED: ClassVar[tuple[str, ...]] = ()
    # How its rows are read, as in `Traits`.
    RANKED: ClassVar[bool] = True
    RATE: ClassVar[Rate | None] = None
    COLUMNS_SHOWN: ClassVar[int] = 3
    CHECKS_TABLE: ClassVar[str | None] = None

    @classmethod
    def typed(cls, config: Mapping[str, Any]) -> PointConfig[Self]:
        """Return a point's config as a typed object whose `workload` is of this class."""
        point: PointConfig[Self] = PointConfig.of(config)
        return point if isinstance(point.workload, cls) else point | {"workload": cls.of(point.workload)}

    @classmethod
    def traits(cls, launcher: type[LauncherSpec]) -> Traits:
        """Return the facts that the plan stores about this workload under the given launcher."""
        keys = PointConfig.declared_keys() | {"launcher": launcher.KEY} | cls.declared_keys("workload.")
        reading = cls.RANKED, cls.RATE, cls.COLUMNS_SHOWN, cls.CHECKS_TABLE
        defaults = PointConfig.declared_defaults() | {"launcher": launcher.declared_defaults()}
        del defaults["parallel"]["preset"]  # a planned point has none
        # The defaults of a user's spec may hold secrets, so they are not stored.
        defaults["workload"] = cls.declared_defaults() if cls.__module__.startswith("workloads.") else {}
        return Traits(keys | cls.KEYS, *reading, launcher.MEASURED, launcher.PROGRAM, defaults=defaults)

    @classmethod
    def describe(cls, config: PointConfig[Any]) -> Task:
        """Check a point's config, fill in its nulls so that equal points compare equal, and return its task.

        This default serves a workload that YAML alone describes, and which lists its layouts in
        `workload.axes`.
        """
        workload = config.workload
        if not isinstance(workload.get("target"), str):
            raise BadInput("workload.target must name the class that ranks run, as package.module.Class")
        axes = workload.get("axes", [])
        if not isinstance(axes, list) or not all(axis in AXES for axis in axes):
            raise BadInput(f"workload.axes={axes} must be a list drawn from: {', '.join(AXES)}")
        workload.setdefault("name", workload.target.rpartition(".")[2])
        fill(config, **cls.DEFAULTS)
        config.model = NULL
        checked = ["output"] if workload.get("check", True) else []
        return Task(Limits(axes=tuple(axes)), dict.fromkeys(checked, ONE_PASS[config.dtype]))

    @classmethod
    def check_together(cls, configs: Sequence[PointConfig[Any]]) -> None:
        """Raise `BadInput` if these points of the workload cannot be in one sweep."""

    @classmethod
    def modules(cls, config: PointConfig[Any]) -> list[str]:
        """Return the modules to import before ranks are forked, the least likely to initialise CUDA first."""
        target = config.workload.target
        return [target.rpartition(".")[0]] if target == cls.target else []

    @classmethod
    def user_code(cls, config: PointConfig[Any]) -> list[UserCode]:
        """Return the user's code that ranks import. Ranks fingerprint it, and a dry run tries it first."""
        target = config.workload.target
        shipped = target == cls.target and cls.__module__.startswith("workloads.")
        return [] if shipped else [UserCode("workload.target", target)]

    @classmethod
    def input_files(cls, config: PointConfig[Any]) -> dict[str, Path]:
        """Return the files and folders that a point loads, such as its weights, by the name a row gives them.

        Ranks fingerprint their contents, and rows that loaded different contents are not compared.
        """
        return {}

    @classmethod
    def missing_package(cls, config: PointConfig[Any]) -> str | None:
        """Return a message that says what to install, if the point needs a package that this Python lacks."""
        return None

    @classmethod
    def weights_key(cls, config: PointConfig[Any]) -> Any:
        """Return a key that is equal for points whose ranks hold the same weights.

        Such points run one after another, so that the weights load once.
        """
        layout = config.layout
        return (
            config.model,
            config.dtype,
            config.quantize != "none",
            config.offload,
            layout.tensor,
            layout.pipefusion,
            layout.weight_shards,
        )

    @classmethod
    def compiled_key(cls, config: PointConfig[Any]) -> str | None:
        """Return a key that is equal for points that can share compiled code, or None to compile afresh."""
        return None

    @classmethod
    def flops(cls, config: PointConfig[Any]) -> float | None:
        """Estimate the floating-point operations of one run over all ranks. Return None if unknown."""
        return None

    @classmethod
    def runs_untimed(cls, config: PointConfig[Any]) -> int:
        """Return the number of untimed runs that follow the timed ones."""
        return 0

    @classmethod
    def host_memory(cls, config: PointConfig[Any]) -> int | None:
        """Estimate the peak bytes of host memory that each rank needs. Return None if unknown."""
        return None

    @classmethod
    def offloaded_bytes(cls, config: PointConfig[Any]) -> int | None:
        """Estimate the weights that `offload` keeps in host memory, which a node's ranks share."""
        return None

    @classmethod
    def fetch(cls, config: PointConfig[Any]) -> None:
        """Download what the point needs. The launcher calls it before any job, so ranks need no network."""


class YamlSpec(WorkloadSpec):
    """YamlSpec serves a user's workload that has no spec. Its file paths do not tell two sweeps apart."""

    KEYS: ClassVar = {f"workload.{name}": INCIDENTAL for name in ("path", "directory", "revision", "decode")}


def fill(config: Config, **defaults: Any) -> None:
    """Set each of the given keys that is null or missing in `config`."""
    for key, value in defaults.items():
        if config.get(key) is None:
            config[key] = value


def require_at_least(config: Config, minimum: float, *keys: str) -> None:
    """Raise `BadInput` unless each dotted key is null, or is finite and at least `minimum`."""
    for key in keys:
        value = value_at(config, key)
        if value is not None and not minimum <= value < float("inf"):
            raise BadInput(f"{key}={value} is out of range: it must be {minimum:g} or more")


def compile_on_gpu(config: PointConfig[Any], worthwhile: bool = True) -> None:
    """Turn `compile` off by default on a CPU, and where compiling is not `worthwhile`.

    Only a rank knows which device `device=auto` finds, so in that case `compile` stays null.
    """
    if not worthwhile or config.device == "cpu":
        fill(config, compile=False)


def require_one_of(key: str, value: Any, choices: Any) -> None:
    """Raise `BadInput` unless the value is null or one of the choices."""
    if value is not None and value not in choices:
        raise BadInput(f"{key}={value} is not one of: {', '.join(choices)}")


def locate(path: str) -> Any:
    """Import and return the object at `package.module.name`."""
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except ImportError as error:
        missing_package = (error.name or "").partition(".")[0]
        if hidden := _hidden_by_ours(missing_package):
            advice = f"{hidden} has the name of one of shardsweep's packages; rename it"
            raise ModuleNotFoundError(advice) from error
        raise


def _hidden_by_ours(package: str) -> Path | None:
    """Return the user's module of this name, if a package of ours is imported in its place."""
    ours = Path(__file__).resolve().parents[1] / package
    if package in ("launcher", "parallel", "results", "workloads"):
        for directory in sys.path:
            for path in (Path(directory, f"{package}.py"), *Path(directory, package).glob("*.py")):
                if path.is_file() and path.resolve().parent != ours:
                    return path
    return None


def allow_imports_from(directory: str | Path) -> None:
    """Let `locate` find a user's modules. They come last, so that none can shadow ours."""
    if str(directory) not in sys.path:
        sys.path.append(str(directory))


def require_choices(section: Section, prefix: str = "") -> None:
    """Raise `BadInput` unless each key that declares choices is null or one of them."""
    for name, declared in section.FIELDS.items():
        if declared.choices:
            require_one_of(prefix + name, section.get(name), declared.choices)
