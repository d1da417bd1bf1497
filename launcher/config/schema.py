"""This module declares the keys that Hydra composes, and checks the values that their types allow."""

from dataclasses import field, make_dataclass
from functools import cache
from typing import Any, Optional

from hydra.core.config_store import ConfigStore

from launcher.config.command import CommandKeys
from launcher.config.limits import FileLimits, SizeLimits
from launcher.slurm.keys import SlurmSchema
from parallel.layout import AXES
from results.prices import read_prices
from workloads import lossy, placeholders
from workloads.caching import keys as cache_keys
from workloads.config import LauncherSpec, ParallelSchema, PointConfig, Section
from workloads.forecast.spec import ForecastSchema
from workloads.offloading.keys import require_share
from workloads.registry import SPECS
from workloads.spec import BadInput, require_at_least, require_choices, require_one_of

MAX_RANKS = 4096


class LocalSchema(CommandKeys):
    """LocalSchema declares the keys of `launcher=local`."""

    name: str = "local"
    """Internal: `launcher=local` sets it."""
    max_ranks: int = 64
    """The most ranks that a point may start on this machine. It guards against a typing slip."""
    side_by_side: bool = False
    """Run several jobs at once, each on separate devices."""

    BACKEND = "launcher.backends.local.Local"
    SCHEDULING = ("max_ranks", "side_by_side")

    @classmethod
    def why_not(cls, config: PointConfig[Any], spec: Any) -> str | None:
        limit = cls.of(config.launcher).max_ranks
        if config.n_gpus > limit:
            return f"{config.n_gpus} ranks on one machine is over launcher.max_ranks={limit}"
        return None


class Settings(SizeLimits, FileLimits):
    """Settings declares the keys that take one value for the whole sweep."""

    out: str | None = None
    """The sweep folder, which must be new or empty unless you append. Null makes one in `sweeps/`."""
    append: bool = False
    """Add points to the sweep in `out`. The overrides apply on top of the command that made that sweep."""
    dry_run: bool = False
    """Print the plan and an estimate of its cost, write the table with `pending` rows, and start nothing."""
    baseline: bool = True
    """Add the one-rank point where it is missing. Without it, outputs are not checked."""
    isolate: bool = False
    """Start fresh processes for each point, instead of reusing warm ranks."""
    max_points: int = 10_000
    """The most points in a sweep."""
    forecast: str | None = None
    """The folder of a forecast. Only the layouts that it ranks first will run."""
    best: int | None = None
    """How many of the forecast's layouts run, for each task and number of ranks. Null is 3."""
    tags: dict[str, str] = field(default_factory=dict)
    """Labels for the rows: `+tags.NAME=VALUE` fills the column `tags.NAME`. A tag makes no new point."""


class LayoutRequest(Section):
    """A LayoutRequest holds the keys that ask for layouts, as the user gave them."""

    degree: int | None = None
    """The number of ranks on the axis that `parallel=NAME` chooses."""
    n_gpus: int | None = None
    parallel: ParallelSchema = field(default_factory=ParallelSchema)


class PointNames(Section):
    """PointNames declares `${point}` and `${point_dir}`. They resolve to placeholders that ranks fill in."""

    point: str = "\\" + placeholders.POINT
    point_dir: str = "\\" + placeholders.POINT_DIR


class Schema(Section):
    """Schema declares every top-level key."""

    FIELDS = PointConfig.FIELDS | {"degree": LayoutRequest.FIELDS["degree"]} | Settings.FIELDS
    FIELDS |= PointNames.FIELDS

    # Hydra's default folders are blanked, so that a folder here is one that the user named.
    hydra: Any = field(default_factory=lambda: {"run": {"dir": ""}, "sweep": {"dir": ""}})


SWEEP_KEYS = tuple(Settings.FIELDS)
LAUNCHERS: dict[str, type[LauncherSpec]] = {
    "local": LocalSchema,
    "slurm": SlurmSchema,
    "forecast": ForecastSchema,
}


@cache
def register() -> None:
    """Store the schemas in Hydra, where the files in conf/ refer to them."""
    store = ConfigStore.instance()
    store.store(name="schema", node=structured(Schema))
    for group, schemas in (("workload", SPECS), ("launcher", LAUNCHERS)):
        for name, schema in schemas.items():
            store.store(group=f"schema/{group}", name=name, node=structured(schema))


@cache
def structured(section: type[Section]) -> type:
    """Return the dataclass with which OmegaConf checks a section.

    A key whose default is null may be null. So may a list or a mapping, until `fill_empty` has run.
    """
    fields: list[tuple[str, Any, Any]] = []
    for name, declared in section.FIELDS.items():
        factory = getattr(declared.default, "default_factory", None)
        kind, default = declared.type, declared.default
        if factory and declared.section:
            kind = structured(declared.section)
            default = field(default_factory=kind)
        elif name in ("workload", "launcher"):  # the chosen file of the group brings the schema
            kind = Any
        elif factory:
            default = field(default_factory=factory)
        may_be_null = default is None or (factory and not declared.section)
        if may_be_null and kind is not Any:
            kind = Optional[kind]  # noqa: UP045
        fields.append((name, kind, default))
    return make_dataclass(section.__name__, fields)


def validate_layout(config: LayoutRequest) -> None:
    """Raise `BadInput` if a key that asks for a layout has a value out of range."""
    _read_fsdp(config.parallel)
    counts = (f"parallel.{key}" for key in (*AXES, "num_patches", "warmup_steps"))
    require_at_least(config, 1, "degree", "n_gpus", *counts)
    require_one_of("parallel.preset", config.parallel.preset, (*AXES, "all"))
    require_choices(config.parallel, "parallel.")


def _read_fsdp(parallel: ParallelSchema) -> None:
    """Read `parallel.fsdp`, which is either a degree or a boolean that stands for `shard_weights`."""
    if isinstance(parallel.fsdp, bool):
        parallel.shard_weights, parallel.fsdp = parallel.fsdp, None
    elif parallel.fsdp is not None:
        try:
            parallel.fsdp = int(str(parallel.fsdp))  # as OmegaConf reads the other degrees
        except ValueError:
            raise BadInput(f"parallel.fsdp={parallel.fsdp} must be true, false or a whole number") from None


def validate(config: PointConfig[Any]) -> None:
    """Raise `BadInput` for a value that has the right type but is out of range."""
    require_at_least(config, 1, "repeats", "threads")
    require_at_least(config, 0, "warmup_runs", "seed")
    require_at_least(config, 0.001, "timeout")
    if config.seed >= 2**63:
        raise BadInput(f"seed={config.seed} is out of range: it must be below 2**63")
    require_choices(config)
    require_choices(config.workload, "workload.")
    config.cache = cache_keys.settled(config.cache)
    config.sparsity = lossy.settled_sparsity(config.sparsity)
    require_share(config.offload)
    require_one_of("launcher.name", config.launcher.name, LAUNCHERS)
    LAUNCHERS[config.launcher.name].validate(config)
    read_prices(config.launcher.get("price"))
    config.env = {name: _env_text(name, value) for name, value in config.env.items() if value is not None}


def _env_text(name: str, value: Any) -> str:
    if isinstance(value, dict | list) or "=" in name or "\0" in f"{name}{value}":
        raise BadInput(f"env.{name} must be one plain value; quote it as \"+env.{name}='a,b'\"")
    return str(value).lower() if isinstance(value, bool) else str(value)
