"""The keys that Hydra composes: a point's, those of each backend, and those of the sweep as a whole."""

from dataclasses import field, make_dataclass
from functools import cache
from typing import Any, Optional

from hydra.core.config_store import ConfigStore

from launcher.config.command import CommandKeys
from launcher.config.limits import FileLimits, SizeLimits
from launcher.config.slurm_keys import SlurmSchema
from parallel.layout import AXES
from results.prices import read_prices
from workloads import lossy, placeholders
from workloads.caching import keys as cache_keys
from workloads.config import LauncherSpec, ParallelSchema, PointConfig, Section
from workloads.forecast.spec import ForecastSchema
from workloads.registry import SPECS
from workloads.spec import BadInput, require_at_least, require_choices, require_one_of

MAX_RANKS = 4096


class LocalSchema(CommandKeys):
    name: str = "local"
    max_ranks: int = 64  # a slip of the finger should not fork a thousand processes
    side_by_side: bool = False  # run jobs at once, each on devices of its own

    BACKEND = "launcher.backends.local.Local"
    SCHEDULING = ("max_ranks", "side_by_side")

    @classmethod
    def why_not(cls, config: PointConfig[Any], spec: Any) -> str | None:
        if config.n_gpus > (limit := cls.of(config.launcher).max_ranks):
            return f"{config.n_gpus} ranks on one machine is over launcher.max_ranks={limit}"
        return None


class Settings(SizeLimits, FileLimits):
    """The keys that belong to the sweep, not to a point."""

    out: str | None = None
    append: bool = False  # add to the sweep in `out` the points that it lacks
    dry_run: bool = False
    baseline: bool = True
    isolate: bool = False
    max_points: int = 10_000
    forecast: str | None = None  # a forecast's folder: only the layouts that it puts first will run
    best: int | None = None  # how many of them, for each work and number of ranks. Null is 3


class LayoutRequest(Section):
    """The keys that ask for layouts, as they were given."""

    degree: int | None = None
    n_gpus: int | None = None
    parallel: ParallelSchema = field(default_factory=ParallelSchema)


class PointNames(Section):
    """The keys behind `${point}` and `${point_dir}`. They are only read, and give text that ranks fill in."""

    point: str = "\\" + placeholders.POINT
    point_dir: str = "\\" + placeholders.POINT_DIR


class Schema(Section):
    """Every top-level key."""

    FIELDS = PointConfig.FIELDS | {"degree": LayoutRequest.FIELDS["degree"]} | Settings.FIELDS
    FIELDS |= PointNames.FIELDS


SWEEP_KEYS = tuple(Settings.FIELDS)
LAUNCHERS: dict[str, type[LauncherSpec]] = {
    "local": LocalSchema,
    "slurm": SlurmSchema,
    "forecast": ForecastSchema,
}


def register() -> None:
    store = ConfigStore.instance()
    store.store(name="schema", node=_structured(Schema))
    for group, schemas in (("workload", SPECS), ("launcher", LAUNCHERS)):
        for name, schema in schemas.items():
            store.store(group=f"schema/{group}", name=name, node=_structured(schema))


@cache
def _structured(section: type[Section]) -> type:
    """The dataclass by which OmegaConf checks a section. A key whose default is null may be null.

    So may a list or a mapping, until `declared_keys.fill_empty` has run.
    """
    fields: list[tuple[str, Any, Any]] = []
    for name, one in section.FIELDS.items():
        factory = getattr(one.default, "default_factory", None)
        if factory and one.section:
            fields.append((name, _structured(one.section), field(default_factory=_structured(one.section))))
        elif factory:
            fields.append((name, Optional[one.type], field(default_factory=factory)))  # noqa: UP045
        elif name in ("workload", "launcher") or one.type is Any:  # a config group brings its own schema
            fields.append((name, Any, one.default))
        else:
            fields.append((name, Optional[one.type] if one.default is None else one.type, one.default))  # noqa: UP045
    return make_dataclass(section.__name__, fields)


def validate_layout(config: LayoutRequest) -> None:
    _read_fsdp(config.parallel)
    counts = (f"parallel.{key}" for key in (*AXES, "num_patches", "warmup_steps"))
    require_at_least(config, 1, "degree", "n_gpus", *counts)
    require_one_of("parallel.preset", config.parallel.preset, (*AXES, "all"))
    require_choices(config.parallel, "parallel.")


def _read_fsdp(parallel: ParallelSchema) -> None:
    if isinstance(parallel.fsdp, bool):
        parallel.shard_weights, parallel.fsdp = parallel.fsdp, None
    elif parallel.fsdp is not None:
        try:
            parallel.fsdp = int(str(parallel.fsdp))  # as OmegaConf reads the other degrees
        except ValueError:
            raise BadInput(f"parallel.fsdp={parallel.fsdp} must be true, false or a whole number") from None


def validate(config: PointConfig[Any]) -> None:
    """Raise `BadInput` for what the types alone allow."""
    require_at_least(config, 1, "repeats", "threads")
    require_at_least(config, 0, "warmup_runs", "seed")
    require_at_least(config, 0.001, "timeout")
    if config.seed >= 2**63:
        raise BadInput(f"seed={config.seed} is out of range: it must be below 2**63")
    require_choices(config)
    require_choices(config.workload, "workload.")
    config.cache = cache_keys.settled(config.cache)
    config.sparsity = lossy.settled_sparsity(config.sparsity)
    require_one_of("launcher.name", config.launcher.name, LAUNCHERS)
    LAUNCHERS[config.launcher.name].validate(config)
    read_prices(config.launcher.get("price"))
    config.env = {name: _env_text(name, value) for name, value in config.env.items() if value is not None}


def _env_text(name: str, value: Any) -> str:
    if isinstance(value, dict | list) or "=" in name or "\0" in f"{name}{value}":
        raise BadInput(f"env.{name} must be one plain value; quote it as \"+env.{name}='a,b'\"")
    return str(value).lower() if isinstance(value, bool) else str(value)
