"""This module describes what a row ran in diffusers' terms, whichever workload ran it."""

import inspect
from dataclasses import dataclass
from typing import Any

from launcher.export.weights import Weights, of_diffusion, of_pipeline
from parallel.layout import Layout, ranks_per_node
from results.columns import Row
from results.store.records import Point, RankRecord
from results.store.secrets import PLACEHOLDER
from results.tables.merge import Merge
from workloads.config import PointConfig
from workloads.diffusion.call import arguments
from workloads.diffusion.geometry import geometry_of, token_grid
from workloads.diffusion.keys import DiffusionKeys
from workloads.registry import config_of
from workloads.spec import BadInput, Config

WORKLOADS = ("diffusion", "pipeline")  # those whose rows can be exported

_TILE = 1024  # the diffusion workload decodes a larger picture in tiles of this size
# Other engines have different defaults for these arguments, so the pipeline's defaults are written out.
_EXPLICIT = ("height", "width", "num_frames", "num_inference_steps", "guidance_scale", "true_cfg_scale")


@dataclass(frozen=True)
class Generation:
    """A Generation is all that an engine needs in order to repeat a row."""

    config: PointConfig[Any]
    weights: Weights
    call: Config  # the arguments of the pipeline's call, except for the generator
    layout: Layout
    nodes: int
    compile: bool
    graphed: bool
    adapter_refusal: str | None  # why `parallelize` would refuse the user's adapter, as a rank found
    vae_tile: int | None = None
    tokens: tuple[int, ...] = ()  # the length of each sequence that is split, if the lengths are known

    @property
    def whole_call(self) -> bool:
        """Return whether the row timed a pipeline's whole call, and not only the denoising loop."""
        return bool(self.config.workload.name == "pipeline")

    @property
    def samples(self) -> int:
        return int(self.call.get("num_images_per_prompt") or self.call.get("num_videos_per_prompt") or 1)

    @property
    def env(self) -> dict[str, str]:
        """Return the row's variables that a shell can set and that hold no secret."""
        return {
            name: str(value)
            for name, value in self.config.env.items()
            if name.isascii() and name.isidentifier() and not PLACEHOLDER.search(str(value))
        }

    @property
    def methods(self) -> Config:
        """Return the methods that the row turned on, such as a cache, as arguments of `parallelize`.

        These are the top-level keys that declare a `Search`, so a new method needs no line here.
        """
        methods = {}
        for name, declared in PointConfig.FIELDS.items():
            if declared.search is None:
                continue
            value = getattr(self.config, name)
            if declared.section is None:
                if value != declared.default:
                    methods[name] = value
            elif value.name != declared.section.FIELDS["name"].default:
                methods[name] = {key: setting for key, setting in value.items() if setting is not None}
        return methods

    def settings(self) -> Config:
        """Return every setting that an engine must either carry or be said to leave out.

        The layout is not among them, because an engine refuses a layout that it lacks.
        """
        weights, attention = self.weights, self.config.workload.get("attention")
        model: Config = self.config.model or {}
        methods = {
            name: value["name"] if isinstance(value, dict) else value for name, value in self.methods.items()
        }
        settings = {
            "model.revision": weights.revision,
            "variant": weights.variant,
            "model.transformer_from": model.get("transformer_from"),
            "float8 scales": not self.whole_call and weights.scaled_float8,
            "model.lora": model.get("lora"),
            "model.lora_2": model.get("lora_2"),
            "model.adapter": weights.user_adapter,
            "dtype": self.config.dtype,
            **methods,
            "compile": self.compile,
            "cuda_graph": self.graphed,
            "parallel.fsdp": self.layout.shard_weights,
            "parallel.vae": self.layout.vae,
            "workload.prompts": self.config.workload.get("prompts"),
            "workload.vae_tile": self.vae_tile,
            "workload.attention": attention != "auto" and attention,
        }
        scheduler = {f"model.scheduler.{key}": value for key, value in weights.scheduler_changes.items()}
        return {name: value for name, value in settings.items() if value} | self.call | scheduler


def of_row(merge: Merge, point: Point) -> Generation:
    """Return what a row of a sweep ran. Raise `BadInput` if it was no diffusion pipeline."""
    return of_point(point, merge.rows[point.id], merge.states[point.id].records)


def of_point(point: Point, row: Row, records: list[RankRecord]) -> Generation:
    """Return what a point runs. The row and the records are empty if it has not run yet."""
    name = point.config["workload"].get("name")
    if name not in WORKLOADS:
        raise BadInput(f"it ran workload={name}, which is no diffusion pipeline")
    config = config_of(point)
    workload = config.workload
    # The plan of a diffusion row leaves `compile` null where a GPU would compile.
    planned_compile = name == "diffusion" if config.compile is None else config.compile
    common: Config = {
        "config": config,
        "layout": config.layout,
        "nodes": _count_nodes(config, row, records),
        "compile": bool(row.get("compiled", planned_compile)),
        "graphed": bool(row.get("graphed", config.cuda_graph)),
        "adapter_refusal": row.get("adapter_refusal"),
    }
    if name == "pipeline":
        weights = of_pipeline(config)
        call = _with_defaults(workload.call, weights)
        return Generation(weights=weights, call=call, vae_tile=workload.vae_tile, **common)

    weights = of_diffusion(config)
    is_large = max(workload.height, workload.width) > _TILE and not config.parallel.vae
    rows, columns = token_grid(config)
    joint_text = (workload.text_tokens,) if geometry_of(config.model).joint_text else ()
    return Generation(
        weights=weights,
        call=arguments(config, weights.read_json("tokenizer/tokenizer_config.json")),
        vae_tile=workload.vae_tile or (_TILE if is_large else None),
        tokens=(rows * columns, *joint_text),
        **common,
    )


def _count_nodes(config: PointConfig[Any], row: Row, records: list[RankRecord]) -> int:
    gpus_per_node = config.launcher.get("gpus_per_node") or config.n_gpus
    planned = int(row.get("forecast_nodes") or config.n_gpus // ranks_per_node(config.n_gpus, gpus_per_node))
    return max(planned, len({record.host for record in records}))


def _with_defaults(call: Config, weights: Weights) -> Config:
    """Return the pipeline workload's call, with the arguments that it left to their defaults."""
    if weights.factory:
        return dict(call)
    import diffusers  # late, as it imports torch

    if not hasattr(diffusers, weights.pipeline):
        raise BadInput(f"diffusers {diffusers.__version__} has no {weights.pipeline}")
    parameters = inspect.signature(getattr(diffusers, weights.pipeline).__call__).parameters
    defaults = {"prompt": DiffusionKeys().prompt} if "prompt" in parameters else {}
    defaults |= {name: parameters[name].default for name in _EXPLICIT if name in parameters}
    call = {name: value for name, value in defaults.items() if value is not None} | call
    if "true_cfg_scale" in call and "negative_prompt" not in call:
        call["true_cfg_scale"] = 1.0  # diffusers ignores it then, and another engine would not
    return call
