"""This engine uses diffusers' parallelism, which follows a transformer's `_cp_plan` or `_tp_plan`."""

import inspect
from typing import Any, get_args

from launcher.export.engine import Script, require_axes
from launcher.export.generation import Generation
from launcher.export.program import program
from launcher.export.statements import call
from parallel.layout import Axis
from workloads.diffusion import catalog, diffusers_internals
from workloads.spec import BadInput

NAME = "diffusers 0.44"
_AXES = (Axis.ULYSSES, Axis.RING, Axis.TENSOR)


def write(generation: Generation) -> Script:
    layout = generation.layout
    if not set(layout.degrees) <= set(_AXES):  # refused before the slow import of diffusers
        require_axes(layout, _AXES, generation.weights.pipeline)
    net = _transformer_class(generation)
    axes = [Axis.ULYSSES, Axis.RING] if net is None or diffusers_internals.context_plan(net) else []
    if net is None or diffusers_internals.tensor_plan(net):
        axes.append(Axis.TENSOR)
    require_axes(layout, axes, generation.weights.pipeline)
    if layout.ring > 1 and generation.config.dtype == "float32":
        raise BadInput("its ring needs an attention backend that takes only 16 bits, and dtype=float32")

    # A ring merges by the log-sum-exp, which the default backend does not return.
    steps = ['set_attention_backend("_native_cudnn")'] if layout.ring > 1 else []
    if layout.degrees:
        steps.append("enable_parallelism(config=config)")
    if generation.compile:
        steps.append("compile_repeated_blocks()" if diffusers_internals.repeated_blocks(net) else "compile()")
    lines = [f"pipe.{part}.{step}" for part in generation.weights.transformers for step in steps]
    start = ["torch.distributed.init_process_group()", *_config(generation)] if layout.degrees else []
    script = program(generation, start + lines, shrinks=layout.tensor > 1)
    script.carried.add("compile")
    if layout.degrees:
        script.notes.append("diffusers splits a model only on accelerators, and not on CPU ranks.")
    if layout.degrees and net is None:
        script.notes.append("The factory's transformer must have a plan for this layout.")
    if layout.tensor > 1:
        script.notes.append("Each GPU also holds the whole of any layer that diffusers' plan leaves unsplit.")
    if layout.shard_weights or generation.config.quantize != "none":
        script.notes.append("Without the row's FSDP or FP8, each GPU holds more of the transformer.")
    model = catalog.model_of_transformer(net.__name__) if net else None
    flaws = catalog.stated_facts(model).engines.get("diffusers", {}) if model else {}
    if layout.ring > 1 and flaws.get("ring_drops_text_mask"):
        script.notes.append("Its ring does not rotate the text's mask, so padded prompts come out wrong.")
    return script


def _transformer_class(generation: Generation) -> Any:
    """Return the class of the pipeline's transformer, or None if only running the factory would tell."""
    if generation.weights.factory:
        return None
    import diffusers  # late, as it imports torch

    part = inspect.signature(getattr(diffusers, generation.weights.pipeline)).parameters.get("transformer")
    if part is None:
        raise BadInput(f"{generation.weights.pipeline} has no transformer")
    return next(kind for kind in (*get_args(part.annotation), part.annotation) if inspect.isclass(kind))


def _config(generation: Generation) -> list[str]:
    """Return the lines that make `config`."""
    layout = generation.layout
    tensor = f"diffusers.TensorParallelConfig(tp_degree={layout.tensor})"
    if layout.ulysses * layout.ring == 1:
        return [f"config = {tensor}"]
    if layout.tensor == 1:
        return [_context(generation, "config")]
    both = {"context_parallel_config": "context", "tensor_parallel_config": tensor}
    return [_context(generation, "context"), call("config = diffusers.ParallelConfig", **both)]


def _context(generation: Generation, name: str) -> str:
    """Return the statement that assigns the config of Ulysses and ring to `name`."""
    layout = generation.layout
    degrees = {axis: degree for axis, degree in layout.degrees.items() if axis != Axis.TENSOR}
    arguments = {f"{axis}_degree": str(degree) for axis, degree in degrees.items()}
    # The modes that take any number of tokens allow no hybrid.
    uneven = [length for length in generation.tokens if length % (layout.ulysses * layout.ring)]
    if uneven and len(degrees) > 1:
        raise BadInput(f"its ulysses+ring needs even shares, and {uneven[0]} tokens do not give them")
    if len(degrees) == 1 and (uneven or not generation.tokens):
        arguments |= {f"{axis}_anything": "True" for axis in degrees}
    return call(f"{name} = diffusers.ContextParallelConfig", **arguments)
