"""Every key, with its type and default. docs/config.md explains them."""

from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore

from launcher.config.slurm import SlurmSchema
from parallel.layout import AXES, SYNC_MODES
from workloads.diffusion.spec import ModelSpec
from workloads.registry import SPECS
from workloads.spec import ONE_PASS, BadInput, Config, require_at_least, require_one_of

MAX_RANKS = 4096


@dataclass
class ParallelSchema:
    """One flat schema for all strategies, so that any preset composes with any knob."""

    preset: str = "ulysses"  # the axis that `degree` goes to, or `all`
    ulysses: int | None = None
    ring: int | None = None
    tensor: int | None = None
    patch: int | None = None
    pipefusion: int | None = None
    cfg: int | None = None
    data: int | None = None
    fsdp: int | None = None
    sync_mode: str = "corrected_async_gn"
    num_patches: int | None = None
    warmup_steps: int = 1


@dataclass
class LocalSchema:
    name: str = "local"
    max_ranks: int = 64  # a slip of the finger should not fork a thousand processes


@dataclass
class ForecastSchema:
    name: str = "forecast"
    link: str | None = None  # within a node: a profile, or a probe's folder. Null measures this machine
    network: str | None = None  # between nodes. Null goes with `link`
    gpus_per_node: int | None = None  # null: as in the probe, or 8
    card_gib: float | None = None  # the memory that a rank must fit in. Null is this device's
    headroom_gib: float = 2  # of a card, for what torch's allocator does not count


@dataclass
class Schema:
    workload: Any = None
    model: ModelSpec = field(default_factory=ModelSpec)
    parallel: ParallelSchema = field(default_factory=ParallelSchema)
    launcher: Any = None
    degree: int | None = None
    n_gpus: int | None = None

    # Null leaves the choice to the workload.
    seed: int = 0
    dtype: str | None = None
    device: str = "auto"
    threads: int = 1
    compile: bool | None = None
    cuda_graph: bool | None = None
    warmup_runs: int | None = None
    repeats: int | None = None
    timeout: float = 1800
    profile: bool = False
    env: dict[str, Any] = field(default_factory=dict)

    # These belong to the sweep, not to a point.
    out: str | None = None
    dry_run: bool = False
    baseline: bool = True
    isolate: bool = False
    max_points: int = 10_000
    forecast: str | None = None  # a forecast's folder: only the layouts that it puts first will run
    best: int | None = None  # how many of them, for each piece of work and number of ranks. Null is 3


SWEEP_KEYS = ("out", "dry_run", "baseline", "isolate", "max_points", "forecast", "best")
LAUNCHERS: dict[str, type] = {"local": LocalSchema, "slurm": SlurmSchema, "forecast": ForecastSchema}


def register() -> None:
    store = ConfigStore.instance()
    store.store(name="schema", node=Schema)
    for group, schemas in (("workload", SPECS), ("launcher", LAUNCHERS)):
        for name, schema in schemas.items():
            store.store(group=f"schema/{group}", name=name, node=schema)


def validate_layout(config: Config) -> None:
    counts = (f"parallel.{key}" for key in (*AXES, "num_patches", "warmup_steps"))
    require_at_least(config, 1, "degree", "n_gpus", *counts)
    require_one_of("parallel.preset", config["parallel"]["preset"], (*AXES, "all"))
    require_one_of("parallel.sync_mode", config["parallel"]["sync_mode"], SYNC_MODES)


def validate(config: Config) -> None:
    """What the types alone do not say."""
    require_at_least(config, 1, "repeats", "threads")
    require_at_least(config, 0, "warmup_runs", "seed")
    require_at_least(config, 0.001, "timeout")
    if config["seed"] >= 2**63:
        raise BadInput(f"seed={config['seed']} is out of range: it must be below 2**63")
    require_one_of("dtype", config["dtype"], ONE_PASS)
    require_one_of("device", config["device"], ("auto", "cuda", "cpu"))
    require_one_of("launcher.name", config["launcher"]["name"], LAUNCHERS)
    if config["launcher"]["name"] == "slurm":
        SlurmSchema.validate(config)
    elif config["launcher"]["name"] == "forecast":
        require_at_least(config, 1, "launcher.gpus_per_node")
        require_at_least(config, 0.001, "launcher.card_gib")
        require_at_least(config, 0, "launcher.headroom_gib")
        if config["profile"]:
            raise BadInput("profile=true needs real ranks, and launcher=forecast starts none")
    config["env"] = {
        name: _env_text(name, value) for name, value in config["env"].items() if value is not None
    }


def _env_text(name: str, value: Any) -> str:
    if isinstance(value, dict | list) or "=" in name or "\0" in f"{name}{value}":
        raise BadInput(f"env.{name} must be one plain value; quote it as \"+env.{name}='a,b'\"")
    return str(value).lower() if isinstance(value, bool) else str(value)
