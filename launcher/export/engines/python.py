"""diffusers' pipeline, split by `shardsweep.parallelize`."""

from launcher.export.engine import Script, require_axes
from launcher.export.program import program
from launcher.export.recipe import Recipe
from launcher.export.source import call, literal
from parallel.layout import Axis
from workloads.caching.keys import is_adaptive
from workloads.diffusion.spec import without_cfg
from workloads.pipeline.limits import BATCHED
from workloads.spec import BadInput

NAME = "shardsweep.parallelize"
_APART = (
    "This pipeline's guidance branches decide apart which steps to skip, and the row's decided together, "
    "so its picture may differ. workload=pipeline measures what this program does."
)


def write(recipe: Recipe) -> Script:
    layout = recipe.layout
    require_axes(layout, (Axis.ULYSSES, Axis.RING, Axis.TENSOR, Axis.CFG))
    if layout.cfg > 1 and recipe.weights.pipeline == "WanPipeline":
        raise BadInput("cfg=2 halves a batch of both guidance branches, and WanPipeline runs them in turn")
    asked = {"fsdp": layout.shard_weights, "vae": layout.vae, "compile": recipe.compile}
    switches = {name: "True" for name, on in asked.items() if on}
    if (cache := recipe.config.cache).on:
        switches["cache"] = literal({key: value for key, value in cache.items() if value is not None})
    if recipe.config.quantize != "none":
        switches["quantize"] = literal(recipe.config.quantize)
    degrees = {str(axis): str(degree) for axis, degree in layout.degrees.items()}
    split = call("pipe = shardsweep.parallelize", "pipe", **degrees, **switches)
    shrinks = layout.splits_blocks or recipe.config.quantize != "none"
    script = program(recipe, [split], shrinks, ["import shardsweep"])
    script.carried |= {"cache", "quantize", "compile", "parallel.fsdp", "parallel.vae"}
    if is_adaptive(cache) and not (recipe.whole_call or without_cfg(recipe.config)):
        script.notes += [_APART] if recipe.config.model.transformer["_class_name"] not in BATCHED else []
    return script
