"""This module declares the pipeline workload's keys, and checks a point's config without torch."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import field, replace
from pathlib import Path
from typing import Any, ClassVar

from parallel.layout import Axis
from parallel.rules import Limits
from workloads.config import NULL, ModelSpec, PointConfig
from workloads.deploy.limits import AXES
from workloads.diffusion import catalog, diffusers_internals, estimate, experts, quality, tiles
from workloads.diffusion.loading import packages, parts
from workloads.diffusion.loading.configs import GENERIC_TRANSFORMER
from workloads.lossy import WithinStep
from workloads.pipeline import arguments, checkpoint, prompts
from workloads.pipeline.checkpoint import Checkpoint
from workloads.spec import (
    MANY_PASSES,
    ONE_PASS,
    BadInput,
    Config,
    Task,
    UserCode,
    fill,
    require_at_least,
)

_FACTORY = re.compile(r"\w+(\.\w+)*:\w+")
_FULL_SIZE_WIDTH = 1024
_TRUE_CFG = "true_cfg_scale"  # where `guidance_scale` is only an input of the transformer
_STORED_AS = {"float32": ("F32", 4), "bfloat16": ("BF16", 2), "float16": ("F16", 2)}  # with a weight's bytes
_SIZES = ("height", "width", "num_frames", "num_images_per_prompt", "num_videos_per_prompt")


class PipelineSpec(prompts.PictureKeys):
    """PipelineSpec tells the planner what it needs to know about the pipeline workload."""

    name: str = "pipeline"
    target: str = "workloads.pipeline.workload.Pipeline"
    factory: str = NULL
    """A function that returns the pipeline, as `module:function`. If null, `model.checkpoint` is loaded."""
    call: dict[str, Any] = field(default_factory=dict)
    """The arguments of the pipeline's call, as in `+workload.call.height=512`."""
    vae_tile: int | None = None
    """The side of a decoded tile, in pixels. It turns on the VAE's tiling. If null, the VAE decides."""

    CACHEABLE = OFFLOADABLE = True
    UNROUNDED = ("first_step",)
    BASELINE: ClassVar = {"compile": False}  # the baseline is the untouched pipeline
    SIZES: ClassVar = {
        **dict.fromkeys(("call.height", "call.width"), "max_side"),
        **dict.fromkeys(("call.num_images_per_prompt", "call.num_videos_per_prompt"), "max_batch"),
        "call.num_frames": "max_frames",
        "call.max_sequence_length": "max_sequence",
        "call.num_inference_steps": "max_steps",
        "prompt_list": "max_prompts",
    }
    UNUSED = ("model.transformer", "model.scheduler", "model.vae", "cuda_graph")

    @classmethod
    def describe(cls, config: "PointConfig[PipelineSpec]") -> Task:
        workload, model = config.workload, config.model
        _require_one_source(workload.factory, model)
        require_at_least(config, 1, "workload.vae_tile")
        quality.check(config.quality)
        workload.call = prompts.adopt(workload, arguments.settle(workload.call))
        config.cuda_graph = None
        if workload.factory:
            fill(config, **cls.DEFAULTS)
            config.model = NULL
            task = Task(_limits(None, workload.call), weights=workload.factory)
        else:
            task = _adopt(config, checkpoint.read(model.checkpoint, model.revision))
        decodes = workload.call.get("output_type") != "latent"
        workload.vae_tile = workload.vae_tile if decodes else None
        # A trained model can turn 16-bit rounding into another picture.
        output = MANY_PASSES["float32"] if config.dtype == "float32" else None
        tolerances = {"output": output, "first_step": ONE_PASS[config.dtype]}
        # Unless a tile is given, spreading is what turns tiling on, and the pixels change with it.
        lossy = ("parallel.vae",) if decodes and config.parallel.vae and not workload.vae_tile else ()
        shape = (*map(workload.call.get, _SIZES), cls.runs_untimed(config))
        return replace(task, tolerances=tolerances, decodes=decodes, lossy=lossy, shape=shape)

    @classmethod
    def host_memory(cls, config: "PointConfig[PipelineSpec]") -> int | None:
        """Under `offload`, return what a rank needs beyond its share of the offloaded blocks.

        Weights that are stored in the row's dtype stay in their file. Of any others, each rank first makes a
        whole converted copy.
        """
        if not config.offload:
            return None
        stored_as, item_bytes = _STORED_AS[config.dtype]
        encoders, transformers = _count_weights(config, "*encoder*"), _count_weights(config, "transformer*")
        converted = item_bytes * (transformers.total() - transformers[stored_as])
        beyond_share = max(converted - cls.offloaded_bytes(config) // config.n_gpus, 0)
        return estimate.GPU_RANK_BYTES + item_bytes * encoders.total() + beyond_share

    @classmethod
    def offloaded_bytes(cls, config: "PointConfig[PipelineSpec]") -> int:
        share = 1 if _count_weights(config, experts.SECOND) else config.offload
        item_bytes = _STORED_AS[config.dtype][1] if config.quantize == "none" else 1
        return int(share * item_bytes * _count_weights(config, "transformer*").total())

    @classmethod
    def user_code(cls, config: "PointConfig[PipelineSpec]") -> list[UserCode]:
        factory = config.workload.factory
        users = [UserCode("workload.factory", factory.replace(":", "."))] if factory else []
        return super().user_code(config) + users + quality.user_code(config.quality)

    @classmethod
    def input_files(cls, config: "PointConfig[PipelineSpec]") -> dict[str, Path]:
        model, workload = config.model, config.workload
        paths = list(map(Path, arguments.pictures(workload.call, *prompts.from_file(workload))))
        if not (workload.factory or model.revision):  # on the hub, a commit pins the weights
            saved = checkpoint.read(model.checkpoint, None)
            paths += [saved.source.local / part for part in ("model_index.json", *saved.classes)]
        return {str(path): path for path in paths}

    @classmethod
    def missing_package(cls, config: "PointConfig[PipelineSpec]") -> str | None:
        if config.workload.factory:
            return None
        saved = checkpoint.read(config.model.checkpoint, config.model.revision)
        return packages.missing(saved.source.name, saved.classes)

    @classmethod
    def modules(cls, config: "PointConfig[PipelineSpec]") -> list[str]:
        return ["torch._dynamo", *super().modules(config), "diffusers.models.autoencoders"]

    @classmethod
    def fetch(cls, config: "PointConfig[PipelineSpec]") -> None:
        quality.fetch(config.quality)
        if config.workload.factory:
            return
        from workloads.pipeline import loading  # imports torch, which planning must not

        model = config.model
        config.workload.require_fits(loading.class_of(model))  # before the download
        checkpoint.fetch(model.checkpoint, model.revision)

    def require_fits(self, pipeline: type) -> None:
        """Raise `BadInput` unless this class of pipeline takes the call's arguments, and needs no others."""
        prompts.require_taken(self, pipeline)
        arguments.require_known(self.call, pipeline)
        arguments.require_pictures(self.call, pipeline)


def _count_weights(config: PointConfig[PipelineSpec], pattern: str) -> Counter[str]:
    """Count the weights of the checkpoint's matching parts by their dtype, as far as they are on disk."""
    counts: Counter[str] = Counter()
    if config.workload.factory:
        return counts
    saved = checkpoint.read(config.model.checkpoint, config.model.revision)
    for folder in saved.source.local.glob(f"{pattern}/"):
        with suppress(parts.Incomplete):
            for file in parts.whole_weights(folder).files(folder):
                counts += parts.count_weights(file)
    return counts


def _require_one_source(factory: str | None, model: ModelSpec) -> None:
    if (factory is None) == (model.checkpoint is None):
        both = "" if factory is None else ", not both"
        raise BadInput(f"workload=pipeline needs model.checkpoint or workload.factory=module:function{both}")
    if factory is not None and not _FACTORY.fullmatch(factory):
        raise BadInput(f"workload.factory={factory} must be module:function, as in my_package.models:make")
    for key in ("lora", "lora_2", "transformer_from"):
        if model[key]:
            raise BadInput(f"workload=pipeline does not take model.{key}; load it in a workload.factory")


def _adopt(config: PointConfig[PipelineSpec], saved: Checkpoint) -> Task:
    """Keep only the checkpoint's location in `model`, and return the task with the layouts it allows."""
    net, source = saved.transformer, saved.source
    full_size = net.get("num_attention_heads", 0) * net.get("attention_head_dim", 0) >= _FULL_SIZE_WIDTH
    fill(config, **PipelineSpec.DEFAULTS | {"dtype": "bfloat16" if full_size else config.model.dtype})
    config.model = ModelSpec.of(
        {"name": saved.pipeline, "checkpoint": source.name, "revision": source.revision}
    )
    spreads = config.parallel.vae and config.workload.call.get("output_type") != "latent"
    vae = saved.classes.get("vae", "a pipeline with no VAE")
    return Task(
        _limits(saved, config.workload.call),
        model=saved.pipeline,
        weights=source.name,
        skipped=_why_not_methods(config, saved) or (tiles.why_not_spread(vae) if spreads else None),
    )


def _why_not_methods(config: PointConfig[PipelineSpec], saved: Checkpoint) -> str | None:
    """Return why `parallelize` would refuse one of the point's methods, as far as the configs tell."""
    name = saved.classes.get("transformer")
    needs_adapter = [f"cache={config.cache.name}"] if config.cache.on else []
    needs_adapter += WithinStep.of(config).on
    if config.layout.shard_weights:
        needs_adapter.append("parallel.fsdp=true")
    if not name and (needs_adapter or config.compile):
        return f"{saved.pipeline} has no transformer for {next(iter(needs_adapter), 'compile=true')}"
    if name and needs_adapter and name != GENERIC_TRANSFORMER and not catalog.model_of_transformer(name):
        return f"{needs_adapter[0]} needs an adapter, and {name} has none"
    return None


def _limits(saved: Checkpoint | None, call: Config) -> Limits:
    """Return the layouts that `parallelize` takes, as far as the configs tell. A factory has no `saved`."""
    return Limits(
        axes=AXES,
        ruled_out=tuple(_ruled_out(saved)) if saved else (),
        heads=saved.transformer.get("num_attention_heads") if saved else None,
        without_cfg=_without_cfg(saved, call),
        shards_weights=True,
    )


def _without_cfg(saved: Checkpoint | None, call: Config) -> str | None:
    """Return why a step of this call makes only one prediction, as far as the configs tell."""
    name = saved.classes.get("transformer") if saved else None
    model = catalog.model_of_transformer(name)
    argument = _TRUE_CFG if _TRUE_CFG in call else catalog.facts_of_transformer(name).guidance_argument
    scale = call.get(argument)
    if isinstance(scale, int | float) and scale <= (model.unguided_up_to if model else 1):
        return f"workload.call.{argument}={scale} turns guidance off"
    if not (saved and model):
        return None
    if argument == _TRUE_CFG and call.get("negative_prompt") is None:
        return f"{saved.pipeline} has only one without workload.call.negative_prompt"
    model = catalog.with_variants(model, {"transformer": saved.transformer, "pipeline": saved.index})
    if argument == _TRUE_CFG or model.cfg:
        return None
    if any("cfg" in variant["then"] for variant in model.variants):
        return f"this {saved.pipeline} has no classifier-free guidance"
    return f"{saved.pipeline} has only one without workload.call.{_TRUE_CFG}"


def _ruled_out(saved: Checkpoint) -> Iterator[tuple[Axis, str]]:
    """Yield each axis that this checkpoint cannot be split along, with the reason."""
    name = saved.classes.get("transformer")
    if not name:
        yield from ((axis, f"{saved.pipeline} has no transformer to split") for axis in AXES)
        return
    if name == GENERIC_TRANSFORMER:  # only loading it tells its class
        return
    if catalog.model_of_transformer(name):
        return
    import diffusers  # slow, but only the class knows its plans

    net = getattr(diffusers, name, None)
    if not diffusers_internals.context_plan(net):
        for axis in (Axis.ULYSSES, Axis.RING):
            yield axis, f"{axis} needs an adapter or a _cp_plan, and {name} has neither"
    if not diffusers_internals.tensor_plan(net):
        yield Axis.TENSOR, f"tensor needs an adapter or a _tp_plan, and {name} has neither"
