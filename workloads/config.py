"""The config that planners and ranks read: every key of a point, with its type, default and kind. No torch.

A config is a dict, as users' workloads and adapters expect. Our own code reads the same keys as attributes,
so that mypy catches a misspelt one.
"""

import dataclasses
import inspect
from collections.abc import Mapping
from dataclasses import field
from functools import cached_property
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar, get_args, get_origin

import yaml

from parallel.layout import SYNC_MODES, Layout
from results.store.traits import Key, Kind, Match

# Null, in a key whose type does not admit it: until planning fills the key in, or where it does not apply.
NULL: Any = None

WORK = Key(Kind.WORK, Match.ALWAYS)
INCIDENTAL = Key(Kind.WORK, Match.NEVER)  # it may differ between two sweeps of the same work
METHOD = Key(Kind.METHOD, Match.ALWAYS)
ORIGIN = Key(Kind.WORK)  # where a model comes from, which may differ between two sweeps that are compared
LOSSY = Key(Kind.LOSSY, Match.ALWAYS)
TIMING = Key(Kind.TIMING, affects_forecast=False)
_RUNS = Key(Kind.TIMING, affects_forecast=False, checked_apart=True)  # each may move a workload that learns


@dataclasses.dataclass(frozen=True)
class Search:
    """A Search marks a key that `tune` varies by itself, and lists the values to try.

    List them from the gentlest to the most aggressive: `tune` skips whatever lies beyond a value that lost
    too much quality. With no values, it tries each of the key's choices or each file of its config group.
    A key within a group is searched only under the methods that leave it non-null.
    """

    values: tuple[int | float, ...] = ()
    needs_gpu: bool = False  # whether the method can only be faster on a GPU


@dataclasses.dataclass(frozen=True)
class Field:
    """A declared key of a `Section`, which reads and writes the dict's item."""

    name: str
    type: Any
    default: Any  # or a dataclass field with a factory
    key: Key | None
    choices: tuple[str, ...] = ()  # the values that it takes, if they are a fixed few
    search: Search | None = None

    def __get__(self, section: "Section | None", _: object) -> Any:
        if section is not None and self.name in section:
            return section[self.name]
        # A user's YAML may leave out a key that its spec declares.
        factory = getattr(self.default, "default_factory", None)
        return factory() if factory and section is not None else self.default

    def __set__(self, section: "Section", value: Any) -> None:
        section[self.name] = value

    @cached_property
    def section(self) -> "type[Section] | None":
        return self.type if inspect.isclass(self.type) and issubclass(self.type, Section) else None


class Section(dict[str, Any]):
    """A dict whose keys are declared as a dataclass's fields are.

    `Annotated` gives a key its kind, and as a tuple its choices.
    """

    FIELDS: ClassVar[dict[str, Field]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        inherited_fields = (getattr(base, "FIELDS", {}) for base in reversed(cls.__bases__))
        cls.FIELDS = {name: one for fields in (*inherited_fields, cls.FIELDS) for name, one in fields.items()}
        for name, hint in inspect.get_annotations(cls, eval_str=True).items():
            if ClassVar not in (hint, get_origin(hint)):
                inherited = cls.FIELDS[name].key if name in cls.FIELDS else None
                kind, *marks = get_args(hint) if get_origin(hint) is Annotated else [hint]
                key = next((mark for mark in marks if isinstance(mark, Key)), inherited)
                choices = next((mark for mark in marks if isinstance(mark, tuple)), ())
                search = next((mark for mark in marks if isinstance(mark, Search)), None)
                cls.FIELDS[name] = Field(name, kind, vars(cls).get(name), key, choices, search)
                setattr(cls, name, cls.FIELDS[name])

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """`values` as this class, with its sections as theirs. An instance is returned as it is."""
        if isinstance(values, cls):
            return values
        section = cls.__new__(cls)
        for name, value in values.items():
            inner = cls.FIELDS[name].section if name in cls.FIELDS and value is not None else None
            section[name] = inner.of(value) if inner else value
        return section

    @classmethod
    def declared_keys(cls, prefix: str = "") -> dict[str, Key]:
        """The keys that declare a kind, by their dotted names."""
        keys: dict[str, Key] = {}
        for name, one in cls.FIELDS.items():
            keys |= {prefix + name: one.key} if one.key else {}
            keys |= one.section.declared_keys(f"{prefix}{name}.") if one.section else {}
        return keys

    @classmethod
    def declared_defaults(cls) -> dict[str, Any]:
        """Return the default of each key, nested as a config is."""
        return {
            name: declared.section.declared_defaults() if declared.section else getattr(cls(), name)
            for name, declared in cls.FIELDS.items()
        }

    def __or__(self, changes: Mapping[str, Any]) -> Self:  # type: ignore[override]
        return self.of({**self, **changes})


# PyYAML goes by exact types, and a user's code may dump its config.
yaml.SafeDumper.add_multi_representer(Section, yaml.SafeDumper.represent_dict)


class ParallelSchema(Section):
    """The keys of `parallel`. One flat schema lets any preset compose with any strategy's options."""

    preset: str = "ulysses"  # the axis that `degree` goes to, or `all`. A planned point has none
    ulysses: int = NULL
    ring: int = NULL
    tensor: int = NULL
    patch: int = NULL
    pipefusion: int = NULL
    cfg: int = NULL
    data: int = NULL
    fsdp: Any = NULL  # a degree. As it is asked for, true or false stands for `shard_weights`
    sync_mode: Annotated[str, LOSSY, tuple(SYNC_MODES)] = "corrected_async_gn"
    num_patches: Annotated[int | None, LOSSY] = None
    warmup_steps: Annotated[int, LOSSY] = 1
    # Decode in tiles, on all ranks.
    vae: Annotated[bool, Key(Kind.METHOD, affects_forecast=False, plain=(False,))] = False
    shard_weights: Annotated[bool, Key(Kind.METHOD, plain=(False,))] = False


class MethodSchema(Section):
    """This is a config group of lossy methods. It is flat, and each method takes some of its keys."""

    name: str = "none"
    """Internal: the method, which the group's file sets."""

    @classmethod
    def off(cls) -> Self:
        return cls.of(cls.declared_defaults())

    @property
    def on(self) -> bool:
        return self.name != "none"

    def with_only(self, defaults: Mapping[str, Any]) -> Self:
        """Fill in a method's `defaults`, and set every other key to null, so that equal points merge."""
        taken = {key: default if self.get(key) is None else self[key] for key, default in defaults.items()}
        return self.off() | {"name": self.name} | taken


class CacheSchema(MethodSchema):
    """These are the keys of `cache`."""

    interval: Annotated[int, Search((2, 3, 4, 6))] = NULL
    """The blocks run once in this many steps. Null is 2 under `interval`, and 3 under `taylor`."""
    order: int = NULL
    """The degree of the polynomial by which `taylor` extrapolates, from 0 to 4. Null is 1."""
    threshold: Annotated[float, Search((0.03, 0.06, 0.1, 0.15, 0.25, 0.4))] = NULL
    """`first_block` skips a step if the first block's residual has changed by less. Null is 0.1."""
    warmup_steps: int = NULL
    """The first steps, which always run. Null is 1 under `first_block`, and otherwise 3."""


class SparsitySchema(MethodSchema):
    """These are the keys of `sparsity`."""

    keep: Annotated[float, Search((0.5, 0.3, 0.2, 0.1))] = NULL
    """The share of the image's key blocks that a block of queries attends to. Null is 0.3."""
    warmup_steps: int = NULL
    """The first steps, which attend to every key. Null is 10."""
    block_size: int = NULL
    """The tokens in a block. A GPU saves time only with a multiple of 128. Null is 128."""


class ModelSpec(Section):
    """The keys of `model`. A checkpoint brings its own `transformer`, `scheduler`, `vae` and `pipeline`."""

    name: Annotated[str, WORK] = "???"
    adapter: str = "???"  # the `Adapter` class
    geometry: str | None = None  # its `Geometry` class, if diffusers' usual names do not give its sizes
    pipelines: list[str] = field(default_factory=list)  # the diffusers pipelines whose checkpoints load
    unsupported: list[str] = field(default_factory=list)  # what a checkpoint's pipeline must leave unset
    checkpoint: Annotated[str, ORIGIN] = NULL
    revision: Annotated[str | None, ORIGIN] = None  # a branch, tag or commit; the plan holds the commit
    transformer_from: Annotated[str, ORIGIN] = NULL  # a transformer alone, in place of the checkpoint's
    lora: Annotated[Any, ORIGIN] = None  # a file, folder or hub id, or a list of them
    lora_scale: Annotated[Any, ORIGIN] = 1.0  # a number, or one for each LoRA
    lora_2: Annotated[Any, ORIGIN] = None  # as the two above, for the second transformer
    lora_scale_2: Annotated[Any, ORIGIN] = None
    # Use the shipped weights, if there is no checkpoint and they fit the configs below.
    trained: Annotated[bool, ORIGIN] = False
    # diffusers' own configs: `_class_name` and the arguments of that class.
    transformer: Annotated[dict[str, Any], WORK] = field(default_factory=dict)
    scheduler: Annotated[dict[str, Any], ORIGIN] = field(default_factory=dict)
    vae: dict[str, Any] = field(default_factory=dict)
    pipeline: Annotated[dict[str, Any] | None, ORIGIN] = None  # the pipeline's own, such as `boundary_ratio`
    cfg: bool = True  # whether guidance takes a second, unconditional prediction
    unguided_up_to: float = 1.0  # the most guidance at which that prediction is left out
    packing: int = 1  # the side of the latent cells that the pipeline, not the transformer, makes one token
    balance_stages: Annotated[str, ("blocks", "weights")] = (
        "blocks"  # what PipeFusion's stages get equal shares of: blocks, or weights
    )
    # Defaults for the workload. With no height, it is the transformer's `sample_size`.
    height: int | None = None
    width: int | None = None
    steps: int = 20
    guidance: float = 4.5
    guidance_2: float | None = None  # of a second transformer
    # A model takes those of these three that it has a default for.
    text_tokens: int = NULL
    class_label: int = NULL
    frames: int = NULL
    # Other defaults: each entry has `when`, a part of this config, and `then`, the values to use.
    variants: list[Any] = field(default_factory=list)
    dtype: str = "bfloat16"
    # What the planner and `export` know of the model, as `catalog.Facts`. A built-in one's point has none.
    facts: dict[str, Any] | None = None


class LauncherSpec(Section):
    """The keys of `launcher`, and what its backend asks of a plan. A subclass adds its own keys."""

    name: str = "???"
    price: str | None = None
    """The price of a GPU-hour, as `2.5` or `'h100=2.5,a100=1.2'`. `pick` then counts cost in money."""

    BACKEND: ClassVar[str]  # the `Backend` class
    WHOLE_SWEEP: ClassVar[tuple[str, ...]] = ("name",)  # the keys that take one value in a sweep
    SCHEDULING: ClassVar[tuple[str, ...]] = ()  # the keys that decide when a point runs, and not what on
    KEY: ClassVar[Key] = Key(Kind.PLACE, per_job=True, affects_forecast=False)
    QUEUES: ClassVar[bool] = False  # whether a job may wait long before it shows a fault
    # As in `Traits`.
    MEASURED: ClassVar[bool] = True
    PROGRAM: ClassVar[str | None] = None

    @classmethod
    def validate(cls, config: "PointConfig[Any]") -> None:
        """Raise `BadInput` for what the types alone allow."""

    @classmethod
    def why_not(cls, config: "PointConfig[Any]", spec: Any) -> str | None:
        """Why this backend cannot run a point, whose workload has this `WorkloadSpec`."""
        return None

    @classmethod
    def shares_environment(cls, config: "PointConfig[Any]") -> bool:
        """Whether ranks find the same Python modules as the launcher."""
        return True

    @classmethod
    def wants_gpus(cls, config: "PointConfig[Any]") -> bool:
        return config.device == "cuda"


_FORMATS = ("none", "fp8", "fp8_attention")
W = TypeVar("W", bound=Section, covariant=True)


class PointConfig(Section, Generic[W]):
    """All that a rank is told. docs/config.md explains the keys."""

    workload: Annotated[W, WORK]
    # Null if it has none. Most of its keys are defaults for the workload, which would mislead as columns.
    model: Annotated[ModelSpec, Key(Kind.WORK, column=False)] = field(default_factory=ModelSpec)
    parallel: Annotated[ParallelSchema, METHOD] = field(default_factory=ParallelSchema)
    cache: Annotated[CacheSchema, LOSSY, Search()] = field(default_factory=CacheSchema.off)
    quantize: Annotated[str, LOSSY, _FORMATS, Search(needs_gpu=True)] = "none"
    """`fp8` runs the blocks' linear layers in FP8. `fp8_attention` runs self-attention in FP8 too."""
    sparsity: Annotated[SparsitySchema, LOSSY, Search(needs_gpu=True)] = field(
        default_factory=SparsitySchema.off
    )
    """`blocks` lets each block of queries attend to only the blocks of keys that score highest."""
    launcher: LauncherSpec  # the backend declares its kind
    n_gpus: Annotated[int, METHOD] = NULL

    seed: Annotated[int, Key(Kind.WORK, affects_forecast=False)] = 0
    dtype: Annotated[str, WORK, ("float32", "float16", "bfloat16")] = NULL
    device: Annotated[str, Key(Kind.PLACE, per_job=True, checked_apart=True), ("auto", "cuda", "cpu")] = (
        "auto"
    )
    threads: Annotated[int, Key(Kind.PLACE, per_job=True)] = 1
    # Null leaves these two to the rank, which knows its device.
    compile: Annotated[bool | None, Key(Kind.METHOD, plain=(False, None))] = None
    cuda_graph: Annotated[bool | None, Key(Kind.METHOD, plain=(False, None))] = None
    warmup_runs: Annotated[int, _RUNS] = NULL
    repeats: Annotated[int, _RUNS] = NULL
    timeout: Annotated[float, TIMING] = 1800
    profile: Annotated[bool, Key(Kind.TIMING, affects_forecast=False, plain=(False,))] = False
    env: Annotated[dict[str, Any], Key(Kind.METHOD, per_job=True, affects_forecast=False, plain=(None,))] = (
        field(default_factory=dict)
    )

    @property
    def layout(self) -> Layout:
        return Layout(**self.parallel)
