"""diffusers' pipeline, split by `shardsweep.parallelize`."""

from launcher.export.engine import Script, require_axes
from launcher.export.program import program
from launcher.export.recipe import Recipe
from launcher.export.source import call, literal
from workloads.caching.keys import is_adaptive
from workloads.deploy import limits
from workloads.diffusion.keys import without_cfg
from workloads.spec import BadInput

NAME = "shardsweep.parallelize"
_PIPELINES_LOOP = (
    "The adapter runs the transformer, and the pipeline does the encoding, guidance and scheduling."
)
_APART = (
    "This pipeline's guidance branches decide apart which steps to skip, and the row's decided together, "
    "so its picture may differ. workload=pipeline measures what this program does."
)


def write(recipe: Recipe) -> Script:
    layout, weights = recipe.layout, recipe.weights
    require_axes(layout, limits.AXES)
    # The planner of a pipeline's row has asked this already.
    transformer = None if recipe.whole_call else recipe.config.model.transformer["_class_name"]
    in_turn = transformer and (
        limits.why_not_split_guidance(transformer) or not weights.facts.batches_guidance
    )
    if layout.cfg > 1 and in_turn:
        raise BadInput(
            f"cfg=2 halves a batch of both guidance branches, and {weights.pipeline} runs them in turn"
        )
    asked = {"fsdp": layout.shard_weights, "vae": layout.vae, "compile": recipe.compile}
    switches = {name: "True" for name, on in asked.items() if on}
    if (cache := recipe.config.cache).on:
        switches["cache"] = literal({key: value for key, value in cache.items() if value is not None})
    if recipe.config.quantize != "none":
        switches["quantize"] = literal(recipe.config.quantize)
    imports = ["import shardsweep"]
    module, _, name = weights.own_adapter.rpartition(".")
    if module and all(map(str.isidentifier, weights.own_adapter.split("."))):
        imports.append(f"from {module} import {name} as Adapter")
        switches["adapter"] = "Adapter"
    degrees = {str(axis): str(degree) for axis, degree in layout.degrees.items()}
    split = call("pipe = shardsweep.parallelize", "pipe", **degrees, **switches)
    shrinks = layout.splits_blocks or recipe.config.quantize != "none"
    script = program(recipe, [split], shrinks, imports)
    script.carried |= {"cache", "quantize", "compile", "parallel.fsdp", "parallel.vae"}
    if "adapter" in switches:
        script.carried.add("model.adapter")
        script.notes.append(f"Save it where Python finds {module}. {_PIPELINES_LOOP}")
    if is_adaptive(cache) and in_turn and not without_cfg(recipe.config):
        script.notes.append(_APART)
    return script
