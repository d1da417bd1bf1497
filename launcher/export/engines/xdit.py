"""xDiT: its `xdit` command, which loads only checkpoints that it knows, or its example scripts."""

import msgspec

from launcher.export import shell
from launcher.export.engine import Script, as_flags, model_of, require_axes
from launcher.export.recipe import Recipe
from parallel.layout import Axis
from workloads.spec import BadInput, Config

NAME = "xDiT 0.7.0"


class _Model(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One item of a model's `facts.engines.xdit`."""

    loads: str  # a checkpoint of the `xdit` command, or a script that takes any
    same_as: str | None = None  # another repository with the same weights
    pipeline: str | None = None  # if it is for only one of the model's pipelines
    axes: tuple[Axis, ...] = ()  # besides those that all have
    takes: tuple[str, ...] = ()  # the settings that it has a flag of the same name for, besides the usual
    flags: dict[str, str] = {}  # the flags that have another name
    text_tokens: int | None = None  # where it has no flag for them
    task: str | None = None

    @property
    def is_example(self) -> bool:
        return self.loads.startswith("examples.")


def _flags(*names: str) -> dict[str, str]:
    return {name: f"--{name.removeprefix('model.scheduler.')}" for name in names}


_DEGREES = {
    Axis.ULYSSES: "--ulysses_degree",
    Axis.RING: "--ring_degree",
    Axis.PIPEFUSION: "--pipefusion_parallel_degree",
    Axis.DATA: "--data_parallel_degree",
}
_USUAL = _flags("height", "width", "num_inference_steps", "guidance_scale")
_FIXED = {"negative_prompt": "", "true_cfg_scale": 1}


def write(recipe: Recipe) -> Script:
    layout, weights, model = recipe.layout, recipe.weights, _model(recipe)
    require_axes(layout, (Axis.ULYSSES, Axis.RING, Axis.DATA, *model.axes), weights.pipeline)
    example = model.is_example
    start, own = _example(recipe, model) if example else _command(recipe, model)

    options: Config = {"--model": weights.checkpoint if example else model.loads}
    options |= {_DEGREES[axis]: degree for axis, degree in layout.degrees.items() if axis != Axis.CFG}
    options |= {"--use_cfg_parallel": layout.cfg > 1, "--use_parallel_vae": layout.vae, **own}
    options |= {"--use_torch_compile": recipe.compile, "--seed": recipe.config.seed}
    flags = _USUAL | _flags(*model.takes) | model.flags
    work, carried = as_flags(recipe, flags, _FIXED | {"max_sequence_length": model.text_tokens})
    carried |= {"prompt", "compile", "parallel.vae", "use_resolution_binning"}

    # Its batch is a list of prompts, in which one that starts with a dash would read as a flag.
    if not (prompt := recipe.call["prompt"]).startswith("-"):
        prompts = " ".join(["--prompt", *[shell.quote(prompt)] * recipe.samples])
        carried |= {"num_images_per_prompt", "num_videos_per_prompt"}
    elif layout.data > 1:
        raise BadInput("data parallel takes a list of prompts, of which none may start with a dash")
    else:
        prompts = shell.option("--prompt", prompt)

    dtype = "float16" if example or layout.pipefusion > 1 else "bfloat16"
    carried |= {"dtype"} if dtype == recipe.config.dtype else set()
    notes = [f"xDiT runs this in {dtype}, and draws its noise on the GPU, so the seed gives another picture."]
    if not example and model.loads != weights.checkpoint:
        notes.append(f"It knows {weights.checkpoint} as {model.loads}, and loads it from there.")
    return Script(shell.command(start, [*shell.options(options | work), prompts]), carried, notes)


def _model(recipe: Recipe) -> _Model:
    weights = recipe.weights
    listed = model_of(recipe, "xdit", list[_Model])
    models = [model for model in listed if model.pipeline in (None, weights.pipeline)]
    for model in models:
        if model.is_example or weights.checkpoint in (model.loads, model.same_as):
            return model
    known = ", ".join(model.loads for model in models)
    raise BadInput(f"its command has no {weights.pipeline} but {known}, so not {weights.checkpoint}")


def _command(recipe: Recipe, model: _Model) -> tuple[str, Config]:
    layout = recipe.layout
    if layout.pipefusion > 1 and (layout.num_patches, layout.warmup_steps) != (layout.pipefusion, 1):
        raise BadInput("its command runs PipeFusion only with as many patches as stages, and 1 warm-up step")
    start = shell.started(recipe, "xdit", *(shell.ranks(recipe) if recipe.nodes > 1 else ()))
    return start, {"--task": model.task}


def _example(recipe: Recipe, model: _Model) -> tuple[str, Config]:
    """Its wheel installs these scripts. They have options that its command lacks."""
    own: Config = {
        "--num_pipeline_patch": recipe.layout.num_patches,
        "--warmup_steps": recipe.layout.warmup_steps,
    }
    own["--no_use_resolution_binning"] = recipe.call.get("use_resolution_binning") is False
    return shell.started(recipe, "torchrun", *shell.ranks(recipe), "-m", model.loads), own
