"""This module checks a diffusion point's config and fills in its defaults, before any model is built."""

from pathlib import Path
from typing import ClassVar

from parallel.layout import AXES, Axis
from parallel.rules import Limits
from results.store.records import has_random_weights
from workloads.caching import keys as cache_keys
from workloads.config import NULL, TIMING, ModelSpec
from workloads.diffusion import catalog, estimate, experts, prompt_file, quality, schedulers, settings, tiles
from workloads.diffusion.geometry import Geometry, geometry_of, token_grid, vae_scale
from workloads.diffusion.keys import DiffusionConfig, DiffusionKeys, without_cfg
from workloads.diffusion.loading import checkpoint, origin, packages
from workloads.spec import (
    MANY_PASSES,
    ONE_PASS,
    BadInput,
    Task,
    UserCode,
    compile_on_gpu,
    fill,
    require_at_least,
    require_choices,
)

_AXES = tuple(axis for axis in AXES if axis != Axis.FSDP)
_FULL_SIZE_WIDTH = 1024


class DiffusionSpec(DiffusionKeys):
    """DiffusionSpec tells the planner what it needs to know about the diffusion workload."""

    TRACEABLE = CACHEABLE = OFFLOADABLE = True
    UNROUNDED = ("first_step", "output")
    COLUMNS_SHOWN = 0
    KEYS: ClassVar = dict.fromkeys(("warmup_runs", "repeats"), TIMING)  # every run gives the same output
    SIZES: ClassVar = {
        "height": "max_side",
        "width": "max_side",
        "frames": "max_frames",
        "text_tokens": "max_sequence",
        "steps": "max_steps",
        "batch_size": "max_batch",
        "prompt_list": "max_prompts",
    }

    @classmethod
    def describe(cls, config: DiffusionConfig) -> Task:
        model, workload = config.model, config.workload
        # A checkpoint's configs are about to replace these two.
        given_scheduler = model.scheduler
        usual_vae = model.vae.get("_class_name")
        catalog.forget_built_in_facts(model)
        settings.require_known(model)
        origin.adopt(model)
        schedulers.check(model, given_scheduler)
        geometry = geometry_of(model)
        _require_sizes(model, geometry)
        require_choices(model, "model.")
        undecodable = origin.why_not_decode(model, usual_vae)
        # A lossy row's quality is measured on its pictures, and any row may become a later row's reference.
        decodes_by_default = (model.trained or bool(model.checkpoint)) and not undecodable
        quality.check(config.quality)
        _settle_workload(config, decode=decodes_by_default or bool(config.quality))
        schedulers.require_fit(config, given_scheduler)
        if workload.decode:
            if undecodable:
                raise BadInput(undecodable)
            tiles.require_tile(workload.vae_tile, geometry.vae_scale)
        spreads = workload.decode and config.parallel.vae

        fill(config, **cls.DEFAULTS | {"dtype": model.dtype, "compile": None})
        compile_on_gpu(config, worthwhile=geometry.width >= _FULL_SIZE_WIDTH)

        rows, columns = token_grid(config)
        limits = Limits(
            axes=_AXES,
            heads=geometry.heads,
            mlp_width=geometry.mlp_width,
            blocks=geometry.blocks,
            rows=rows,
            columns=columns,
            batch=workload.batch_size,
            without_cfg=without_cfg(config),
            whole_latent=schedulers.needs_whole_latent(model.scheduler, workload.steps),
            shards_weights=True,
        )
        dtype = config.dtype
        weights = origin.label(model)
        # 16-bit rounding can change a trained model's picture, or an adaptive cache's decision.
        steady = has_random_weights(weights) and not cache_keys.is_adaptive(config.cache)
        judged = dtype == "float32" or steady
        sizes = workload.height, workload.width, workload.frames, workload.batch_size
        return Task(
            cache_keys.narrowed(limits, config.cache),
            tolerances={"output": MANY_PASSES[dtype] if judged else None, "first_step": ONE_PASS[dtype]},
            steps=workload.steps,
            always_exact=("first_step",),
            model=model.name,
            weights=weights,
            shape=(*sizes, cls.runs_untimed(config)),
            skipped=tiles.why_not_spread(model.vae["_class_name"]) if spreads else None,
            decodes=workload.decode,
        )

    @classmethod
    def compiled_key(cls, config: DiffusionConfig) -> str:
        sizes = [config.workload[key] for key in ("height", "width", "frames", "batch_size")]
        return repr((config.model, sizes, config.dtype, config.layout))

    @classmethod
    def flops(cls, config: DiffusionConfig) -> float:
        return estimate.flops(config, branches=1 if without_cfg(config) else 2)

    @classmethod
    def host_memory(cls, config: DiffusionConfig) -> int:
        return estimate.host_memory(config)

    @classmethod
    def offloaded_bytes(cls, config: DiffusionConfig) -> int:
        return estimate.offloaded_bytes(config)

    @classmethod
    def user_code(cls, config: DiffusionConfig) -> list[UserCode]:
        adapter = config.model.adapter
        users = [] if catalog.is_built_in(adapter) else [UserCode("model.adapter", adapter)]
        return super().user_code(config) + users + quality.user_code(config.quality)

    @classmethod
    def input_files(cls, config: DiffusionConfig) -> dict[str, Path]:
        return origin.local_files(config.model, config.workload.decode)

    @classmethod
    def missing_package(cls, config: DiffusionConfig) -> str | None:
        model = config.model
        return packages.missing(model.checkpoint, checkpoint.text_parts(model)) if model.checkpoint else None

    @classmethod
    def modules(cls, config: DiffusionConfig) -> list[str]:
        adapter = config.model.adapter.rpartition(".")[0]
        ours = [adapter] if adapter.startswith("workloads.") else []
        vaes = ["diffusers.models.autoencoders"] if config.workload.decode else []
        # diffusers imports the compiler, which stays preloaded where diffusers itself cannot be.
        return ["torch._dynamo", *super().modules(config), *ours, *vaes]

    @classmethod
    def fetch(cls, config: DiffusionConfig) -> None:
        quality.fetch(config.quality)
        origin.fetch(config.model, config.workload.decode)


def _require_sizes(model: ModelSpec, geometry: Geometry) -> None:
    geometry.check()
    ratio = experts.boundary(model)
    if ratio is not None and (type(ratio) not in (int, float) or not 0 <= ratio <= 1):
        raise BadInput(f"model.pipeline.boundary_ratio={ratio} must be a number from 0 to 1")
    if model.frames is not None and geometry.frame_group is None:
        raise BadInput(f"model.frames={model.frames}: {model.name} makes no video")
    if model.class_label is not None and "num_embeds_ada_norm" not in model.transformer:
        raise BadInput(f"model.class_label={model.class_label}: {model.name} has no classes")


def _settle_workload(config: DiffusionConfig, decode: bool) -> None:
    """Fill in the model's defaults and drop the keys that it does not take, so that equal points merge."""
    workload, model = config.workload, config.model
    published = {"checkpoint_scheduler": checkpoint.published_scheduler(model)} if model.checkpoint else {}
    model = catalog.with_variants(model, published)
    config.model.cfg = model.cfg  # the ranks read it, so a variant's value must be stored
    if workload.height is None:
        height = model.height or model.transformer["sample_size"] * vae_scale(model)
        fill(workload, height=height, width=model.width)
    fill(workload, guidance_2=model.guidance_2 if workload.guidance is None else workload.guidance)
    fill(workload, width=workload.height, steps=model.steps, guidance=model.guidance)
    fill(workload, guidance_2=workload.guidance)
    if experts.boundary(model) is None or without_cfg(config):
        workload.guidance_2 = None
    for key in ("text_tokens", "class_label", "frames"):
        if model[key] is None or workload[key] is None:
            workload[key] = model[key]
    if workload.text_tokens is None:
        workload.prompt, workload.prompts = NULL, None
    prompt_file.adopt(workload)
    fill(workload, decode=decode or config.parallel.vae)
    workload.vae_tile = workload.vae_tile if workload.decode else None
    fill(workload, negative_prompt="")
    if workload.text_tokens is None or without_cfg(config):
        workload.negative_prompt = None

    counts = ("height", "width", "steps", "batch_size", "text_tokens", "frames")
    require_at_least(config, 1, *(f"workload.{key}" for key in counts))
    require_at_least(config, 0, "workload.guidance", "workload.guidance_2")
    label = workload.class_label
    if label is not None:
        classes = model.transformer["num_embeds_ada_norm"]
        if not 0 <= label < classes:
            raise BadInput(f"workload.class_label={label} is out of range: it must be 0 to {classes - 1}")
