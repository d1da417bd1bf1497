"""What a row ran, in diffusers' terms, whichever workload ran it."""

import inspect
from dataclasses import dataclass
from typing import Any

from launcher.export.weights import Weights, of_diffusion, of_pipeline
from parallel.layout import Layout, ranks_per_node
from results.columns import Row
from results.store.records import Point, RankRecord
from results.store.secrets import PLACEHOLDER
from workloads.config import PointConfig
from workloads.diffusion.call import arguments
from workloads.diffusion.geometry import geometry_of, token_grid
from workloads.diffusion.keys import DiffusionKeys
from workloads.registry import config_of
from workloads.spec import BadInput, Config

_TILE = 1024  # the diffusion workload decodes a larger picture in tiles of this size
# Other engines have their own defaults for these, so the pipeline's are written out.
_DEFAULTS = ("height", "width", "num_frames", "num_inference_steps", "guidance_scale", "true_cfg_scale")


@dataclass(frozen=True)
class Recipe:
    config: PointConfig[Any]
    weights: Weights
    call: Config  # the arguments of the pipeline's call, but for the generator
    layout: Layout
    nodes: int
    compile: bool
    graphed: bool
    vae_tile: int | None = None
    tokens: tuple[int, ...] = ()  # the length of each sequence that is split, if they are known

    @property
    def whole_call(self) -> bool:
        """Whether the row timed a pipeline's call, and not the denoising loop alone."""
        return bool(self.config.workload.name == "pipeline")

    @property
    def samples(self) -> int:
        return int(self.call.get("num_images_per_prompt") or self.call.get("num_videos_per_prompt") or 1)

    @property
    def env(self) -> dict[str, str]:
        """The variables that a shell can set, and that hold no secret."""
        return {
            name: str(value)
            for name, value in self.config.env.items()
            if name.isascii() and name.isidentifier() and not PLACEHOLDER.search(str(value))
        }

    def settings(self) -> Config:
        """All that an engine must either carry or be said to leave out. The layout is refused instead."""
        weights, attention = self.weights, self.config.workload.get("attention")
        model: Config = self.config.model or {}
        chosen = {
            "model.revision": weights.revision,
            "variant": weights.variant,
            "model.transformer_from": model.get("transformer_from"),
            "float8 scales": not self.whole_call and weights.scaled_float8,
            "model.lora": model.get("lora"),
            "model.lora_2": model.get("lora_2"),
            "model.adapter": weights.own_adapter,
            "dtype": self.config.dtype,
            "cache": self.config.cache.on and self.config.cache.name,
            "quantize": self.config.quantize != "none" and self.config.quantize,
            "compile": self.compile,
            "cuda_graph": self.graphed,
            "parallel.fsdp": self.layout.shard_weights,
            "parallel.vae": self.layout.vae,
            "workload.prompts": self.config.workload.get("prompts"),
            "workload.vae_tile": self.vae_tile,
            "workload.attention": attention != "auto" and attention,
        }
        scheduler = {f"model.scheduler.{key}": value for key, value in weights.scheduler_changes.items()}
        return {name: value for name, value in chosen.items() if value} | self.call | scheduler


def read(point: Point, row: Row, records: list[RankRecord]) -> Recipe:
    name = point.config["workload"].get("name")
    if name not in ("diffusion", "pipeline"):
        raise BadInput(f"it ran workload={name}, which is no diffusion pipeline")
    config = config_of(point)
    # The plan of a diffusion row leaves it null where a GPU would compile.
    compiled = bool(row.get("compiled", name == "diffusion" if config.compile is None else config.compile))
    common: Config = {"config": config, "layout": config.layout, "compile": compiled}
    common |= {"nodes": _nodes(config, row, records), "graphed": bool(row.get("graphed", config.cuda_graph))}
    workload = config.workload
    if name == "pipeline":
        weights = of_pipeline(config)
        return Recipe(
            weights=weights, call=_completed(workload.call, weights), vae_tile=workload.vae_tile, **common
        )

    weights = of_diffusion(config)
    large = max(workload.height, workload.width) > _TILE and not config.parallel.vae
    rows, columns = token_grid(config)
    joint = (workload.text_tokens,) if geometry_of(config.model).joint_text else ()
    return Recipe(
        weights=weights,
        call=arguments(config, weights.saved("tokenizer/tokenizer_config.json")),
        vae_tile=workload.vae_tile or (_TILE if large else None),
        tokens=(rows * columns, *joint),
        **common,
    )


def _nodes(config: PointConfig[Any], row: Row, records: list[RankRecord]) -> int:
    most = config.launcher.get("gpus_per_node") or config.n_gpus
    planned = int(row.get("forecast_nodes") or config.n_gpus // ranks_per_node(config.n_gpus, most))
    return max(planned, len({record.host for record in records}))


def _completed(call: Config, weights: Weights) -> Config:
    """The pipeline workload's call, with what it left to defaults."""
    if weights.factory:
        return dict(call)
    import diffusers  # torch

    if not hasattr(diffusers, weights.pipeline):
        raise BadInput(f"diffusers {diffusers.__version__} has no {weights.pipeline}")
    taken = inspect.signature(getattr(diffusers, weights.pipeline).__call__).parameters
    defaults = {"prompt": DiffusionKeys().prompt} if "prompt" in taken else {}
    defaults |= {name: taken[name].default for name in _DEFAULTS if name in taken}
    call = {name: value for name, value in defaults.items() if value is not None} | call
    if "true_cfg_scale" in call and "negative_prompt" not in call:
        call["true_cfg_scale"] = 1.0  # diffusers ignores it then, and another engine would not
    return call
