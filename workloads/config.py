"""This module declares every key of a point, with its type, default and kind. It imports no torch.

A config is a dict, as users' workloads and adapters expect. Our code reads the same keys as attributes, so
that mypy catches a misspelt one.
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

# This is the default of a key whose type admits no null. Planning fills the key in wherever it applies.
NULL: Any = None

WORK = Key(Kind.WORK, Match.ALWAYS)
INCIDENTAL = Key(Kind.WORK, Match.NEVER)  # it may differ between two sweeps of the same task
METHOD = Key(Kind.METHOD, Match.ALWAYS)
ORIGIN = Key(Kind.WORK)  # where a model comes from, which may differ between two sweeps that are compared
LOSSY = Key(Kind.LOSSY, Match.ALWAYS)
TIMING = Key(Kind.TIMING, affects_forecast=False)
_RUNS = Key(Kind.TIMING, affects_forecast=False, checked_apart=True)  # each run changes a model in training


@dataclasses.dataclass(frozen=True)
class Search:
    """A Search marks a key that `tune` varies by itself, and lists the values to try.

    List them from the gentlest to the most aggressive: `tune` skips whatever lies beyond a value that lost
    too much quality. With no values, it tries each of the key's choices or each file of its config group.
    A key within a group is searched only under the methods that leave it non-null.
    """

    values: tuple[int | float, ...] = ()
    needs_gpu: bool = False  # whether it can only be faster on a GPU, where `tune` first tries it alone


@dataclasses.dataclass(frozen=True)
class Field:
    """A Field is a declared key of a `Section`. As an attribute, it reads and writes the dict's item."""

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
    """A Section is a dict whose keys are declared as a dataclass's fields are.

    `Annotated` gives a key its kind, its `Search`, and as a tuple its choices. The string under a key is its
    entry in the manual.
    """

    FIELDS: ClassVar[dict[str, Field]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        inherited_fields: dict[str, Field] = {}
        for base in reversed(cls.__bases__):
            inherited_fields |= getattr(base, "FIELDS", {})
        cls.FIELDS = inherited_fields | cls.FIELDS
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
        """Convert `values` and the sections within it to their classes. An instance is returned as it is."""
        if isinstance(values, cls):
            return values
        section = cls.__new__(cls)
        for name, value in values.items():
            inner = cls.FIELDS[name].section if name in cls.FIELDS and value is not None else None
            section[name] = inner.of(value) if inner else value
        return section

    @classmethod
    def declared_keys(cls, prefix: str = "") -> dict[str, Key]:
        """Return the keys that declare a kind, by their dotted names."""
        keys: dict[str, Key] = {}
        for name, declared in cls.FIELDS.items():
            if declared.key:
                keys[prefix + name] = declared.key
            if declared.section:
                keys |= declared.section.declared_keys(f"{prefix}{name}.")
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
    """These are the keys of `parallel`. They are flat, so that any preset takes any strategy's options."""

    preset: str = NULL
    """Internal: the axis that `degree` goes to, or `all`. If null, planning chooses it."""
    ulysses: int = NULL
    """The ranks that split the tokens, and trade them for heads in attention."""
    ring: int = NULL
    """The ranks that split the tokens, and pass keys and values round."""
    tensor: int = NULL
    """The ranks that split each large weight."""
    patch: int = NULL
    """The ranks that split the image into bands, as DistriFusion does."""
    pipefusion: int = NULL
    """The stages that split the blocks."""
    cfg: int = NULL
    """2 gives each guidance branch half of the ranks."""
    data: int = NULL
    """The replicas that split the batch."""
    fsdp: Any = NULL
    """The ranks that shard the weights in training. `true` stands for `parallel.shard_weights=true`."""
    sync_mode: Annotated[str, LOSSY, tuple(SYNC_MODES)] = "corrected_async_gn"
    """How fresh the other bands' keys are under patch parallelism. Only `full_sync` is exact."""
    num_patches: Annotated[int | None, LOSSY] = None
    """The patches that PipeFusion cuts the image into. Null is one for each stage."""
    warmup_steps: Annotated[int, LOSSY] = 1
    """The first steps of patch parallelism or PipeFusion, which use no stale keys."""
    vae: Annotated[bool, Key(Kind.METHOD, affects_forecast=False, plain=(False,))] = False
    """Whether to decode in tiles, spread over all ranks."""
    shard_weights: Annotated[bool, Key(Kind.METHOD, plain=(False,))] = False
    """Whether to shard the weights over the ranks of a sequence split."""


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
    """These are the keys of `model`. A checkpoint replaces the diffusers configs among them."""

    name: Annotated[str, WORK] = "???"
    """The model's name in tables."""
    adapter: str = "???"
    """The model's `Adapter` class."""
    geometry: str | None = None
    """Its `Geometry` class, if diffusers' usual config names do not give its sizes."""
    pipelines: list[str] = field(default_factory=list)
    """The diffusers pipelines whose checkpoints it loads."""
    unsupported: list[str] = field(default_factory=list)
    """The settings that a checkpoint's pipeline must leave unset."""
    checkpoint: Annotated[str, ORIGIN] = NULL
    """A diffusers folder or a hub id. Null uses random weights, or the shipped ones of a trained model."""
    revision: Annotated[str | None, ORIGIN] = None
    """The branch, tag or commit of a hub checkpoint. The plan stores the commit."""
    transformer_from: Annotated[str, ORIGIN] = NULL
    """A transformer alone, as a folder or a single file, to use in place of the checkpoint's."""
    lora: Annotated[Any, ORIGIN] = None
    """A LoRA to fuse into the weights, as a file, a folder or a hub id, or a list of them."""
    lora_scale: Annotated[Any, ORIGIN] = 1.0
    """The strength of the LoRAs: one number, or one for each."""
    lora_2: Annotated[Any, ORIGIN] = None
    """The LoRAs of a second transformer, such as Wan2.2's."""
    lora_scale_2: Annotated[Any, ORIGIN] = None
    """The strength of the second transformer's LoRAs. Null is 1."""
    trained: Annotated[bool, ORIGIN] = False
    """Whether to use the shipped weights, if there is no checkpoint and they fit the configs."""
    transformer: Annotated[dict[str, Any], WORK] = field(default_factory=dict)
    """The transformer's diffusers config: `_class_name` and the arguments of that class."""
    scheduler: Annotated[dict[str, Any], ORIGIN] = field(default_factory=dict)
    """The scheduler's diffusers config."""
    vae: dict[str, Any] = field(default_factory=dict)
    """The VAE's diffusers config."""
    pipeline: Annotated[dict[str, Any] | None, ORIGIN] = None
    """The settings of the pipeline itself, such as `boundary_ratio`."""
    cfg: bool = True
    """Whether guidance takes a second, unconditional prediction."""
    unguided_up_to: float = 1.0
    """The highest guidance at which the unconditional prediction is left out."""
    packing: int = 1
    """The side of the square of latent cells that the pipeline, not the transformer, makes one token."""
    balance_stages: Annotated[str, ("blocks", "weights")] = "blocks"
    """Whether PipeFusion's stages get equal numbers of blocks or of weights."""
    height: int | None = None
    """The default of `workload.height`. Null takes the transformer's `sample_size`."""
    width: int | None = None
    """The default of `workload.width`."""
    steps: int = 20
    """The default of `workload.steps`."""
    guidance: float = 4.5
    """The default of `workload.guidance`."""
    guidance_2: float | None = None
    """The default of `workload.guidance_2`."""
    text_tokens: int = NULL
    """The default of `workload.text_tokens`. Null means that the model takes no text."""
    class_label: int = NULL
    """The default of `workload.class_label`. Null means that the model takes no class."""
    frames: int = NULL
    """The default of `workload.frames`. Null means that the model makes no video."""
    variants: list[Any] = field(default_factory=list)
    """Other defaults. Each entry has `when`, a part of this config to match, and `then`, the values to use.
    """
    dtype: str = "bfloat16"
    """The default of `dtype`."""
    facts: dict[str, Any] | None = None
    """What the planner and `export` know about the model. A built-in model's are read from its file."""


class LauncherSpec(Section):
    """These are the keys of `launcher`, and what its backend asks of a plan. A subclass adds more keys."""

    name: str = "???"
    """Internal: the backend, which the group's file sets."""
    price: str | None = None
    """The price of a GPU-hour, as `2.5` or `'h100=2.5,a100=1.2'`. `pick` then counts cost in money."""

    BACKEND: ClassVar[str]  # the `Backend` class
    WHOLE_SWEEP: ClassVar[tuple[str, ...]] = ("name",)  # the keys that take one value in a sweep
    SCHEDULING: ClassVar[tuple[str, ...]] = ()  # the keys that decide when a point runs, and not what on
    KEY: ClassVar[Key] = Key(Kind.PLACE, per_job=True, affects_forecast=False)
    QUEUES: ClassVar[bool] = False  # whether a job may wait long before it shows a fault
    # `Traits` explains these two.
    MEASURED: ClassVar[bool] = True
    PROGRAM: ClassVar[str | None] = None

    @classmethod
    def validate(cls, config: "PointConfig[Any]") -> None:
        """Raise `BadInput` for values that have the right type but cannot be used."""

    @classmethod
    def why_not(cls, config: "PointConfig[Any]", spec: Any) -> str | None:
        """Return why this backend cannot run a point whose workload has this `WorkloadSpec`, or None."""
        return None

    @classmethod
    def shares_environment(cls, config: "PointConfig[Any]") -> bool:
        """Return whether the ranks find the same Python modules as the launcher."""
        return True

    @classmethod
    def wants_gpus(cls, config: "PointConfig[Any]") -> bool:
        return config.device == "cuda"


_FORMATS = ("none", "fp8", "fp8_attention")
W = TypeVar("W", bound=Section, covariant=True)


class PointConfig(Section, Generic[W]):
    """A PointConfig is all that a rank is told about a point."""

    workload: Annotated[W, WORK]
    """What to time."""
    # It is null for a workload with no model. Its keys are mostly defaults, which would mislead as columns.
    model: Annotated[ModelSpec, Key(Kind.WORK, column=False)] = field(default_factory=ModelSpec)
    """The diffusion transformer."""
    parallel: Annotated[ParallelSchema, METHOD] = field(default_factory=ParallelSchema)
    """The strategy that `degree` applies to, or `all` for every layout of `n_gpus` ranks."""
    cache: Annotated[CacheSchema, LOSSY, Search()] = field(default_factory=CacheSchema.off)
    """A step cache, which skips the blocks at some steps."""
    quantize: Annotated[str, LOSSY, _FORMATS, Search(needs_gpu=True)] = "none"
    """`fp8` runs the blocks' linear layers in FP8. `fp8_attention` runs self-attention in FP8 too."""
    sparsity: Annotated[SparsitySchema, LOSSY, Search(needs_gpu=True)] = field(
        default_factory=SparsitySchema.off
    )
    """`blocks` lets each block of queries attend to only the blocks of keys that score highest."""
    offload: Annotated[float, Key(Kind.METHOD, Match.ALWAYS, plain=(0,)), Search((0.25, 0.5, 0.75, 1.0))] = (
        0.0
    )
    """The share of the blocks whose weights stay in host memory until they are needed, from 0 to 1."""
    quality: Annotated[list[str], Key(Kind.TIMING, Match.NEVER, affects_forecast=False)] = field(
        default_factory=list
    )
    """More measures of each picture against its reference: `dino`, or your function as `module:function`."""
    launcher: LauncherSpec
    """Where the points run: on this machine, on Slurm, or as a forecast."""
    n_gpus: Annotated[int, METHOD] = NULL
    """The number of ranks. Null is the product of the layout's degrees."""

    seed: Annotated[int, Key(Kind.WORK, affects_forecast=False)] = 0
    """The seed of the noise, drawn as diffusers draws it on a CPU. Random weights do not depend on it."""
    dtype: Annotated[str, WORK, ("float32", "float16", "bfloat16")] = NULL
    """The number format. Null is the model's: `float32` for a mini model, and otherwise `bfloat16`."""
    device: Annotated[str, Key(Kind.PLACE, per_job=True, checked_apart=True), ("auto", "cuda", "cpu")] = (
        "auto"
    )
    """`cuda` uses NCCL and `cpu` uses gloo. `auto` takes GPUs if torch sees any."""
    threads: Annotated[int, Key(Kind.PLACE, per_job=True)] = 1
    """The CPU threads of each rank, the same at every degree."""
    compile: Annotated[bool | None, Key(Kind.METHOD, plain=(False, None))] = None
    """Whether to compile the blocks. Null compiles a full-size model on a GPU."""
    cuda_graph: Annotated[bool | None, Key(Kind.METHOD, plain=(False, None))] = None
    """Whether to replay each run from a CUDA graph. Null follows `compile`, but is off under `offload`."""
    warmup_runs: Annotated[int, _RUNS] = NULL
    """The untimed runs. Null is 1 for most workloads. With 0, the first timed run includes compiling."""
    repeats: Annotated[int, _RUNS] = NULL
    """The timed runs. Null is 5 for most workloads."""
    timeout: Annotated[float, TIMING] = 1800
    """The seconds that a point may take, including loading and compiling."""
    profile: Annotated[bool, Key(Kind.TIMING, affects_forecast=False, plain=(False,))] = False
    """Whether to make one more run under torch's profiler."""
    env: Annotated[dict[str, Any], Key(Kind.METHOD, per_job=True, affects_forecast=False, plain=(None,))] = (
        field(default_factory=dict)
    )
    """Variables for the ranks' environment, as `+env.NAME=VALUE`. A null value leaves one as it is."""

    @property
    def layout(self) -> Layout:
        return Layout(**self.parallel)
