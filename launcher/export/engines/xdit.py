"""xDiT: its `xdit` command, which loads only checkpoints that it knows, or its scripts for PixArt."""

from dataclasses import dataclass, field

from launcher.export import shell
from launcher.export.engine import FLOW_SHIFT, Script, as_flags, model_of, require_axes
from launcher.export.recipe import Recipe
from parallel.layout import Axis
from workloads.spec import BadInput, Config

NAME = "xDiT 0.7.0"


@dataclass(frozen=True)
class _Model:
    loads: str  # a checkpoint of the `xdit` command, or a script that takes any
    axes: tuple[Axis, ...] = ()  # besides those that all have
    takes: dict[str, str] = field(default_factory=dict)  # the flags that it passes on, besides the usual
    fixed: Config = field(default_factory=dict)


def _flags(*names: str) -> dict[str, str]:
    return {name: f"--{name}" for name in names}


_DEGREES = {
    Axis.ULYSSES: "--ulysses_degree",
    Axis.RING: "--ring_degree",
    Axis.PIPEFUSION: "--pipefusion_parallel_degree",
    Axis.DATA: "--data_parallel_degree",
}
_USUAL = _flags("height", "width", "num_inference_steps", "guidance_scale")
_FIXED = {"negative_prompt": "", "true_cfg_scale": 1}
_LENGTH, _BOTH = _flags("max_sequence_length"), (Axis.PIPEFUSION, Axis.CFG)
_MODELS = {
    "PixArtAlphaPipeline": _Model("examples.pixartalpha_example", _BOTH, fixed={"max_sequence_length": 120}),
    "PixArtSigmaPipeline": _Model("examples.pixartsigma_example", _BOTH, fixed={"max_sequence_length": 300}),
    "FluxPipeline": _Model("black-forest-labs/FLUX.1-dev", (Axis.PIPEFUSION,), _LENGTH),
    "Flux2Pipeline": _Model("black-forest-labs/FLUX.2-dev", (Axis.PIPEFUSION,), _LENGTH),
    "StableDiffusion3Pipeline": _Model(
        "stabilityai/stable-diffusion-3.5-large", _BOTH, fixed={"max_sequence_length": 256}
    ),
    "WanPipeline": _Model(
        "Wan-AI/Wan2.1-T2V-14B-Diffusers",
        (),
        _flags("num_frames", "negative_prompt") | {FLOW_SHIFT: "--flow_shift"},
        {"max_sequence_length": 512},
    ),
    "QwenImagePipeline": _Model(
        "Qwen/Qwen-Image", (), _flags("negative_prompt") | {"true_cfg_scale": "--guidance_scale"}
    ),
}


def write(recipe: Recipe) -> Script:
    layout, weights, model = recipe.layout, recipe.weights, model_of(recipe, _MODELS)
    require_axes(layout, (Axis.ULYSSES, Axis.RING, Axis.DATA, *model.axes), weights.pipeline)
    example = model.loads.startswith("examples.")
    start, own = _example(recipe, model) if example else _command(recipe, model)

    options: Config = {"--model": weights.checkpoint}
    options |= {_DEGREES[axis]: degree for axis, degree in layout.degrees.items() if axis != Axis.CFG}
    options |= {"--use_cfg_parallel": layout.cfg > 1, "--use_parallel_vae": layout.vae, **own}
    options |= {"--use_torch_compile": recipe.compile, "--seed": recipe.config.seed}
    work, carried = as_flags(recipe, _USUAL | model.takes, _FIXED | model.fixed)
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
    note = f"xDiT runs this in {dtype}, and draws its noise on the GPU, so the seed gives another picture."
    return Script(shell.command(start, [*shell.options(options | work), prompts]), carried, [note])


def _command(recipe: Recipe, model: _Model) -> tuple[str, Config]:
    layout, weights = recipe.layout, recipe.weights
    if layout.pipefusion > 1 and (layout.num_patches, layout.warmup_steps) != (layout.pipefusion, 1):
        raise BadInput("its command runs PipeFusion only with as many patches as stages, and 1 warm-up step")
    if weights.checkpoint != model.loads:
        raise BadInput(
            f"its command has no {weights.pipeline} but {model.loads}, so not {weights.checkpoint}"
        )
    return shell.started(recipe, "xdit", *(shell.ranks(recipe) if recipe.nodes > 1 else ())), {}


def _example(recipe: Recipe, model: _Model) -> tuple[str, Config]:
    """Its wheel installs these scripts. They have options that its command lacks."""
    own: Config = {
        "--num_pipeline_patch": recipe.layout.num_patches,
        "--warmup_steps": recipe.layout.warmup_steps,
    }
    own["--no_use_resolution_binning"] = recipe.call.get("use_resolution_binning") is False
    return shell.started(recipe, "torchrun", *shell.ranks(recipe), "-m", model.loads), own
