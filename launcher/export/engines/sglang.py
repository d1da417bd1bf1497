"""SGLang's `generate` command, on its own pipelines. Its fallback to diffusers' splits nothing."""

import msgspec

from launcher.export import shell
from launcher.export.engine import Script, as_flags, model_of, require_axes
from launcher.export.recipe import Recipe
from launcher.export.weights import Weights
from parallel.layout import Axis, Layout
from workloads.diffusion.loading.transformer_from import is_single_file
from workloads.spec import BadInput, Config

NAME = "SGLang 1.0.1"

_ALL = (Axis.ULYSSES, Axis.RING, Axis.TENSOR, Axis.PATCH, Axis.CFG, Axis.DATA)
_WORK = ("prompt", "negative_prompt", "height", "width", "num_frames", "num_inference_steps")
_FLAGS = {name: f"--{name.replace('_', '-')}" for name in (*_WORK, "guidance_scale", "true_cfg_scale")}
_FLAGS |= dict.fromkeys(("num_images_per_prompt", "num_videos_per_prompt"), "--num-outputs-per-prompt")
_PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


class _Model(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A model's `facts.engines.sglang`."""

    text_tokens: int
    known_as: str | None = None  # it finds most pipelines' settings by the checkpoint's name
    axes: tuple[Axis, ...] = _ALL
    lora: bool = True
    flags: dict[str, str] = {}  # besides the usual ones, or in their place


def write(recipe: Recipe) -> Script:
    layout, weights, model = recipe.layout, recipe.weights, model_of(recipe, "sglang", _Model)
    require_axes(layout, model.axes, weights.pipeline)
    if layout.patch > 1 and layout.ulysses * layout.ring > 1:
        raise BadInput("it does not combine patch with ulysses or ring")
    work, carried = as_flags(recipe, _FLAGS | model.flags, {"max_sequence_length": model.text_tokens})
    sources, loaded = _sources(weights, model)

    options: Config = {"--model-path": weights.checkpoint, "--revision": weights.revision, **sources}
    options |= {"--backend": "sglang", "--model-id": model.known_as, **_degrees(layout)}
    options |= {"--dit-precision": _PRECISIONS[recipe.config.dtype], "--enable-torch-compile": recipe.compile}
    options |= {"--adjust-frames": "false"} if "num_frames" in recipe.call else {}  # or it rounds them
    options |= {"--seed": recipe.config.seed, "--generator-device": "cpu", **work, "--save-output": True}
    arguments = shell.options(options)
    if recipe.nodes > 1:
        arguments += [f"--nnodes {recipe.nodes}", f"--node-rank {shell.NODE_RANK}"]
        arguments.append(f"--dist-init-addr {shell.MASTER_ADDR}:29500")

    carried |= {*loaded, "model.revision", "dtype", "compile", "parallel.vae"}
    notes = ["SGLang has its own models and samplers, so the seed may give another picture."]
    notes += ["Its data parallel shares out requests, and not one batch."] * (layout.data > 1)
    return Script(shell.command(shell.started(recipe, "sglang generate"), arguments), carried, notes)


def _degrees(layout: Layout) -> Config:
    """Those of 1 too, or it would choose a layout itself."""
    sequence = {"--ulysses-degree": layout.ulysses, "--ring-degree": layout.ring}
    return {
        "--num-gpus": layout.world_size,
        **({"--kv-gather-degree": layout.patch} if layout.patch > 1 else sequence),
        "--tp-size": layout.tensor,
        "--cfg-parallel-size": layout.cfg,
        "--dp-size": layout.data,
    }


def _sources(weights: Weights, model: _Model) -> tuple[Config, set[str]]:
    """It takes a transformer from the disk, and one LoRA. Returns the options, and what they carry."""
    options: Config = {}
    carried = set()
    if (net := weights.transformer) and not net.revision:
        options["--transformer-weights-path" if is_single_file(net.name) else "--transformer-path"] = net.name
        carried.add("model.transformer_from")
    # It would put the LoRA into both of two transformers.
    if model.lora and len(weights.loras) == 1 and len(weights.transformers) == 1:
        [(file, scale)] = weights.loras
        options |= {"--lora-path": file.name, "--lora-weight-name": file.path or None, "--lora-scale": scale}
        carried.add("model.lora")
    return options, carried
