"""This engine writes a program in which `shardsweep.parallelize` splits diffusers' pipeline."""

from launcher.export.engine import Script, require_axes
from launcher.export.generation import Generation
from launcher.export.program import program
from launcher.export.statements import call, literal
from workloads.caching.keys import is_adaptive
from workloads.deploy import limits
from workloads.diffusion.catalog import facts_of_transformer
from workloads.diffusion.keys import without_cfg
from workloads.spec import BadInput, Config

NAME = "shardsweep.parallelize"
_ADAPTER_NOTE = (
    "The adapter runs the transformer, and the pipeline does the encoding, guidance and scheduling."
)
_CACHE_NOTE = (
    "Each guidance branch of this pipeline decides separately which steps to skip. In the row they decided "
    "together, so the picture may differ. workload=pipeline measures what this program does."
)


def arguments(generation: Generation) -> Config:
    """Return the arguments of `parallelize` that repeat a row. Raise `BadInput` if it would refuse them.

    `adapter` is a class path here.
    """
    layout, weights = generation.layout, generation.weights
    require_axes(layout, limits.AXES)
    if generation.adapter_refusal:
        raise BadInput(generation.adapter_refusal)
    given: Config = {str(axis): degree for axis, degree in layout.degrees.items()}
    switches = {"fsdp": layout.shard_weights, "vae": layout.vae, "compile": generation.compile}
    given |= {name: True for name, is_on in switches.items() if is_on}
    given |= generation.methods
    path = weights.user_adapter.split(".")
    if len(path) > 1 and all(map(str.isidentifier, path)):
        given["adapter"] = weights.user_adapter
    return given


def write(generation: Generation) -> Script:
    given = arguments(generation)
    module, _, adapter = given.pop("adapter", "").rpartition(".")
    sources = {name: literal(value) for name, value in given.items()}
    imports = ["import shardsweep"]
    if adapter:
        imports.append(f"from {module} import {adapter} as Adapter")
        sources["adapter"] = "Adapter"
    split = call("pipe = shardsweep.parallelize", "pipe", **sources)
    shrinks = generation.layout.splits_blocks or "quantize" in given or "offload" in given
    script = program(generation, [split], shrinks, imports, offloads="offload" in given)
    script.carried |= {*generation.methods, "compile", "parallel.fsdp", "parallel.vae"}
    if adapter:
        script.carried.add("model.adapter")
        script.notes.append(f"Save it where Python finds {module}. {_ADAPTER_NOTE}")
    config = generation.config
    if is_adaptive(config.cache) and _runs_branches_in_turn(generation) and not without_cfg(config):
        script.notes.append(_CACHE_NOTE)
    return script


def _runs_branches_in_turn(generation: Generation) -> bool:
    """Return whether the pipeline runs the guidance branches one after the other, unlike the row."""
    if generation.whole_call:  # the row ran the pipeline itself
        return False
    of_transformer = facts_of_transformer(generation.config.model.transformer["_class_name"])
    return not (of_transformer.batches_guidance and generation.weights.facts.batches_guidance)
