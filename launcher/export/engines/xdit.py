"""This engine writes xDiT's `xdit` command, which loads only known checkpoints, or runs an example script."""

import msgspec

from launcher.export import shell
from launcher.export.engine import Script, as_flags, model_of, require_axes
from launcher.export.generation import Generation
from parallel.layout import Axis
from workloads.spec import BadInput, Config

NAME = "xDiT 0.7.0"


class _Model(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """This class is the schema of one item in a model's `facts.engines.xdit`."""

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


def write(generation: Generation) -> Script:
    layout, weights, model = generation.layout, generation.weights, _model(generation)
    require_axes(layout, (Axis.ULYSSES, Axis.RING, Axis.DATA, *model.axes), weights.pipeline)
    example = model.is_example
    start, extra = _example(generation, model) if example else _command(generation, model)

    options: Config = {"--model": weights.checkpoint if example else model.loads}
    options |= {_DEGREES[axis]: degree for axis, degree in layout.degrees.items() if axis != Axis.CFG}
    options |= {"--use_cfg_parallel": layout.cfg > 1, "--use_parallel_vae": layout.vae, **extra}
    options |= {"--use_torch_compile": generation.compile, "--seed": generation.config.seed}
    flags = _USUAL | _flags(*model.takes) | model.flags
    call_flags, carried = as_flags(generation, flags, _FIXED | {"max_sequence_length": model.text_tokens})
    carried |= {"prompt", "compile", "parallel.vae", "use_resolution_binning"}

    # xDiT takes a batch as a list of prompts, where a prompt that starts with a dash would read as a flag.
    prompt = generation.call["prompt"]
    if not prompt.startswith("-"):
        prompts = " ".join(["--prompt", *[shell.quote(prompt)] * generation.samples])
        carried |= {"num_images_per_prompt", "num_videos_per_prompt"}
    elif layout.data > 1:
        raise BadInput("data parallel takes a list of prompts, of which none may start with a dash")
    else:
        prompts = shell.option("--prompt", prompt)

    dtype = "float16" if example or layout.pipefusion > 1 else "bfloat16"
    if dtype == generation.config.dtype:
        carried.add("dtype")
    notes = [f"xDiT runs this in {dtype}, and draws its noise on the GPU, so the seed gives another picture."]
    if not example and model.loads != weights.checkpoint:
        notes.append(f"It knows {weights.checkpoint} as {model.loads}, and loads it from there.")
    return Script(shell.command(start, [*shell.options(options | call_flags), prompts]), carried, notes)


def _model(generation: Generation) -> _Model:
    """Return the way in which xDiT loads the row's checkpoint. Raise `BadInput` if it has none."""
    weights = generation.weights
    listed = model_of(generation, "xdit", list[_Model])
    models = [model for model in listed if model.pipeline in (None, weights.pipeline)]
    for model in models:
        if model.is_example or weights.checkpoint in (model.loads, model.same_as):
            return model
    known = ", ".join(model.loads for model in models)
    raise BadInput(f"its command has no {weights.pipeline} but {known}, so not {weights.checkpoint}")


def _command(generation: Generation, model: _Model) -> tuple[str, Config]:
    """Return the start of the `xdit` command, and the options that only that command takes."""
    layout = generation.layout
    if layout.pipefusion > 1 and (layout.num_patches, layout.warmup_steps) != (layout.pipefusion, 1):
        raise BadInput("its command runs PipeFusion only with as many patches as stages, and 1 warm-up step")
    start = shell.with_env(
        generation, "xdit", *(shell.torchrun_options(generation) if generation.nodes > 1 else ())
    )
    return start, {"--task": model.task}


def _example(generation: Generation, model: _Model) -> tuple[str, Config]:
    """Return the command that starts one of xDiT's example scripts, and the options that only those take."""
    options: Config = {
        "--num_pipeline_patch": generation.layout.num_patches,
        "--warmup_steps": generation.layout.warmup_steps,
    }
    options["--no_use_resolution_binning"] = generation.call.get("use_resolution_binning") is False
    return shell.with_env(
        generation, "torchrun", *shell.torchrun_options(generation), "-m", model.loads
    ), options
