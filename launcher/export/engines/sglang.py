"""This engine writes SGLang's `generate` command, for the pipelines that SGLang implements itself.

SGLang can also fall back to diffusers' pipelines, but it does not split those.
"""

import msgspec

from launcher.export import shell
from launcher.export.engine import Script, as_flags, model_of, require_axes
from launcher.export.generation import Generation
from launcher.export.weights import Weights
from parallel.layout import Axis, Layout
from workloads.diffusion.loading.transformer_from import is_single_file
from workloads.spec import BadInput, Config

NAME = "SGLang 1.0.1"

_ALL = (Axis.ULYSSES, Axis.RING, Axis.TENSOR, Axis.PATCH, Axis.CFG, Axis.DATA)
_CALL = ("prompt", "negative_prompt", "height", "width", "num_frames", "num_inference_steps")
_FLAGS = {name: f"--{name.replace('_', '-')}" for name in (*_CALL, "guidance_scale", "true_cfg_scale")}
_FLAGS |= dict.fromkeys(("num_images_per_prompt", "num_videos_per_prompt"), "--num-outputs-per-prompt")
_PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


class _Model(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """This class is the schema of a model's `facts.engines.sglang`."""

    text_tokens: int
    known_as: str | None = None  # it finds most pipelines' settings by the checkpoint's name
    axes: tuple[Axis, ...] = _ALL
    lora: bool = True
    flags: dict[str, str] = {}  # besides the usual ones, or in their place


def write(generation: Generation) -> Script:
    layout, weights, model = generation.layout, generation.weights, model_of(generation, "sglang", _Model)
    require_axes(layout, model.axes, weights.pipeline)
    if layout.patch > 1 and layout.ulysses * layout.ring > 1:
        raise BadInput("it does not combine patch with ulysses or ring")
    call_flags, carried = as_flags(
        generation, _FLAGS | model.flags, {"max_sequence_length": model.text_tokens}
    )
    sources, loaded = _sources(weights, model)

    options: Config = {"--model-path": weights.checkpoint, "--revision": weights.revision, **sources}
    options |= {"--backend": "sglang", "--model-id": model.known_as, **_degrees(layout)}
    options |= {
        "--dit-precision": _PRECISIONS[generation.config.dtype],
        "--enable-torch-compile": generation.compile,
    }
    if "num_frames" in generation.call:
        options["--adjust-frames"] = "false"  # or SGLang rounds their number
    options |= {
        "--seed": generation.config.seed,
        "--generator-device": "cpu",
        **call_flags,
        "--save-output": True,
    }
    arguments = shell.options(options)
    if generation.nodes > 1:
        arguments += [f"--nnodes {generation.nodes}", f"--node-rank {shell.NODE_RANK}"]
        arguments.append(f"--dist-init-addr {shell.MASTER_ADDR}:29500")

    carried |= {*loaded, "model.revision", "dtype", "compile", "parallel.vae"}
    notes = ["SGLang has its own models and samplers, so the seed may give another picture."]
    if layout.data > 1:
        notes.append("Its data parallel shares out requests, and does not split one batch.")
    return Script(shell.command(shell.with_env(generation, "sglang generate"), arguments), carried, notes)


def _degrees(layout: Layout) -> Config:
    """Return the flags of the layout. Degrees of 1 are included, or SGLang would choose a layout itself."""
    sequence = {"--ulysses-degree": layout.ulysses, "--ring-degree": layout.ring}
    return {
        "--num-gpus": layout.world_size,
        **({"--kv-gather-degree": layout.patch} if layout.patch > 1 else sequence),
        "--tp-size": layout.tensor,
        "--cfg-parallel-size": layout.cfg,
        "--dp-size": layout.data,
    }


def _sources(weights: Weights, model: _Model) -> tuple[Config, set[str]]:
    """Return the options that load a local transformer and one LoRA, and the settings that they carry."""
    options: Config = {}
    carried = set()
    net = weights.transformer
    if net and not net.revision:
        options["--transformer-weights-path" if is_single_file(net.name) else "--transformer-path"] = net.name
        carried.add("model.transformer_from")
    # SGLang would put the LoRA into both of two transformers.
    if model.lora and len(weights.loras) == 1 and len(weights.transformers) == 1:
        [(file, scale)] = weights.loras
        options |= {"--lora-path": file.name, "--lora-weight-name": file.path or None, "--lora-scale": scale}
        carried.add("model.lora")
    return options, carried
