"""diffusers' own parallelism, which follows a transformer's `_cp_plan` or `_tp_plan`."""

import inspect
from typing import Any, get_args

from launcher.export.engine import Script, require_axes
from launcher.export.program import program
from launcher.export.recipe import Recipe
from launcher.export.source import call
from parallel.layout import Axis
from workloads.diffusion import catalog, diffusers_internals
from workloads.spec import BadInput

NAME = "diffusers 0.44"


def write(recipe: Recipe) -> Script:
    layout, net = recipe.layout, _transformer_class(recipe)
    axes = [Axis.ULYSSES, Axis.RING] if net is None or diffusers_internals.context_plan(net) else []
    axes += [Axis.TENSOR] if net is None or diffusers_internals.tensor_plan(net) else []
    require_axes(layout, axes, recipe.weights.pipeline)
    if layout.ring > 1 and recipe.config.dtype == "float32":
        raise BadInput("its ring needs an attention backend that takes only 16 bits, and dtype=float32")

    # Its default backend returns no log-sum-exp, by which a ring merges.
    steps = ['set_attention_backend("_native_cudnn")'] if layout.ring > 1 else []
    steps += ["enable_parallelism(config=config)"] if layout.degrees else []
    if recipe.compile:
        steps.append("compile_repeated_blocks()" if diffusers_internals.repeated_blocks(net) else "compile()")
    lines = [f"pipe.{part}.{step}" for part in recipe.weights.transformers for step in steps]
    start = ["torch.distributed.init_process_group()", *_config(recipe)] if layout.degrees else []
    script = program(recipe, start + lines, shrinks=layout.tensor > 1)
    script.carried.add("compile")
    if layout.degrees:
        script.notes.append("diffusers splits a model only on accelerators, and not on CPU ranks.")
    if layout.degrees and net is None:
        script.notes.append("The factory's transformer must have a plan for this layout.")
    if layout.tensor > 1:
        script.notes.append("Each GPU also holds the whole of any layer that diffusers' plan leaves unsplit.")
    if layout.shard_weights or recipe.config.quantize != "none":
        script.notes.append("Without the row's FSDP or FP8, each GPU holds more of the transformer.")
    model = catalog.model_of_transformer(net.__name__) if net else None
    flaws = catalog.stated_facts(model).engines.get("diffusers", {}) if model else {}
    if layout.ring > 1 and flaws.get("ring_drops_text_mask"):
        script.notes.append("Its ring does not rotate the text's mask, so padded prompts come out wrong.")
    return script


def _transformer_class(recipe: Recipe) -> Any:
    """None if only running the factory would tell."""
    if recipe.weights.factory:
        return None
    import diffusers  # torch

    part = inspect.signature(getattr(diffusers, recipe.weights.pipeline)).parameters.get("transformer")
    if part is None:
        raise BadInput(f"{recipe.weights.pipeline} has no transformer")
    return next(kind for kind in (*get_args(part.annotation), part.annotation) if inspect.isclass(kind))


def _config(recipe: Recipe) -> list[str]:
    """Return the lines that make `config`."""
    layout = recipe.layout
    tensor = f"diffusers.TensorParallelConfig(tp_degree={layout.tensor})"
    if layout.ulysses * layout.ring == 1:
        return [f"config = {tensor}"]
    if layout.tensor == 1:
        return [_context(recipe, "config")]
    both = {"context_parallel_config": "context", "tensor_parallel_config": tensor}
    return [_context(recipe, "context"), call("config = diffusers.ParallelConfig", **both)]


def _context(recipe: Recipe, name: str) -> str:
    layout = recipe.layout
    degrees = {axis: degree for axis, degree in layout.degrees.items() if axis != Axis.TENSOR}
    arguments = {f"{axis}_degree": str(degree) for axis, degree in degrees.items()}
    # The modes that take any number of tokens allow no hybrid.
    uneven = [length for length in recipe.tokens if length % (layout.ulysses * layout.ring)]
    if uneven and len(degrees) > 1:
        raise BadInput(f"its ulysses+ring needs even shares, and {uneven[0]} tokens do not give them")
    if len(degrees) == 1 and (uneven or not recipe.tokens):
        arguments |= {f"{axis}_anything": "True" for axis in degrees}
    return call(f"{name} = diffusers.ContextParallelConfig", **arguments)
