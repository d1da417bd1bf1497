"""This engine writes the command that starts vllm-omni's server, and the request that generates."""

import json
from pathlib import PurePosixPath

import msgspec

from launcher.export import shell
from launcher.export.engine import Script, as_flags, model_of, require_axes
from launcher.export.generation import Generation
from launcher.export.weights import Weights, is_peft
from parallel.layout import Axis
from workloads.spec import BadInput, Config

NAME = "vllm-omni 0.30.0"

_DEGREES = {
    Axis.ULYSSES: "--usp",
    Axis.RING: "--ring",
    Axis.PATCH: "--allgather-degree",
    Axis.TENSOR: "--tensor-parallel-size",
    Axis.CFG: "--cfg-parallel-size",
}
_FIELDS = {
    name: name
    for name in ("prompt", "negative_prompt", "num_inference_steps", "guidance_scale", "true_cfg_scale")
}
_VIDEO = (
    _FIELDS
    | {name: name for name in ("height", "width", "num_frames", "guidance_scale_2")}
    | {"model.scheduler.flow_shift": "flow_shift"}
)
_SAMPLES = {"num_images_per_prompt": "n"}  # a request for a video returns only one
_HOST, _PORT = "127.0.0.1", 8000
_MOST_SAMPLES = 10
_LONG_TIMEOUT = "VLLM_OMNI_VIDEO_SYNC_TIMEOUT=86400"  # or the server gives up on a video after 600 s


class _Model(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """This class is the schema of a model's `facts.engines.vllm-omni`."""

    # For a model with no `_sp_plan`, it takes --usp and --ring and splits nothing.
    axes: tuple[Axis, ...] = tuple(_DEGREES)
    text_tokens: int | None = None
    spreads_vae: bool = True
    video: bool = False


def write(generation: Generation) -> Script:
    layout, weights, model = generation.layout, generation.weights, model_of(generation, "vllm-omni", _Model)
    require_axes(layout, model.axes, weights.pipeline)
    if layout.patch > 1 and layout.ulysses * layout.ring > 1:
        raise BadInput("it does not combine patch with ulysses or ring")
    if generation.nodes > 1:
        raise BadInput(f"it runs a diffusion model on one node, and the row took {generation.nodes}")

    options: Config = {"--omni": True, "--host": _HOST, "--port": _PORT, "--dtype": generation.config.dtype}
    options |= {_DEGREES[axis]: degree for axis, degree in layout.degrees.items()}
    if layout.vae and model.spreads_vae:
        options["--vae-patch-parallel-size"] = layout.world_size
    options |= {"--enforce-eager": not generation.compile}
    start = shell.with_env(generation, "vllm serve", shell.quote(weights.checkpoint))
    video, lora = model.video, _lora(weights)
    server = shell.command(f"{_LONG_TIMEOUT} {start}" if video else start, shell.options(options))

    names = _VIDEO if video else _FIELDS
    if not video and generation.samples <= _MOST_SAMPLES:
        names = names | _SAMPLES
    fields, carried = as_flags(generation, names, {"max_sequence_length": model.text_tokens})
    if not video and {"height", "width"} <= generation.call.keys():
        fields["size"] = "{width}x{height}".format_map(generation.call)
        carried |= {"height", "width"}
    request = _request(fields | {"seed": generation.config.seed} | lora, video)

    carried |= {"dtype", "compile"}
    if lora:
        carried.add("model.lora")
    if model.spreads_vae:
        carried.add("parallel.vae")
    note = "vllm-omni has its own models and samplers, so the seed may give another picture."
    return Script(f"{server}\n\n# Once it is up, from another shell:\n{request}", carried, [note])


def _lora(weights: Weights) -> Config:
    """Return the request's field for the row's LoRA, if vllm-omni can load it.

    A request names at most one LoRA, which must be a folder that PEFT saved. It goes into every transformer.
    """
    match weights.loras if len(weights.transformers) == 1 else None:
        case [(file, scale)] if is_peft(file) and not file.revision:
            return {"lora": {"name": "lora", "path": str(PurePosixPath(file.name).parent), "scale": scale}}
    return {}


def _request(fields: Config, video: bool) -> str:
    """Return the curl command that sends these fields to the server."""
    curl = f"curl --fail-with-body http://{_HOST}:{_PORT}/v1"
    if video:  # --form would read a file for a value that starts with @ or <
        form = []
        for name, value in fields.items():
            text = json.dumps(value) if isinstance(value, dict) else value
            form.append(shell.option("--form-string", f"{name}={text}"))
        return shell.command(f"{curl}/videos/sync --output video.mp4", form)
    data = json.dumps(fields | {"generator_device": "cpu"}, ensure_ascii=False, indent=2)
    arguments = shell.options({"--header": "Content-Type: application/json", "--data-raw": data})
    return shell.command(f"{curl}/images/generations --output images.json", arguments)
