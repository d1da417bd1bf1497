"""This module writes Python statements: calls, literals, and the lines that load a row's pipeline."""

import math
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from launcher.export.generation import Generation
from launcher.export.weights import is_peft
from workloads.diffusion import experts
from workloads.diffusion.loading.transformer_from import is_single_file
from workloads.diffusion.tiles import spreadable
from workloads.hub import Source

_WIDTH = 100
_FACTORY = """\
offered = {"device": device, "dtype": dtype}
named = inspect.signature(factory).parameters
pipe = factory(**{name: value for name, value in offered.items() if name in named})"""


def call(function: str, *arguments: str, **named: str | None) -> str:
    """Return the source of a call, given the source of its arguments. Those that are None are left out."""
    given = [*arguments, *(f"{name}={source}" for name, source in named.items() if source is not None)]
    line = f"{function}({', '.join(given)})"
    if len(line) <= _WIDTH:
        return line
    return "\n".join([f"{function}(", *(f"    {argument}," for argument in given), ")"])


def literal(value: object) -> str:
    """Return the source of a config value. A user's text stays text."""
    if isinstance(value, float) and not math.isfinite(value):  # a scheduler's lambda_min_clipped is -inf
        return f'float("{value}")'
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, dict):
        items = ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items())
        return f"{{{items}}}"
    if isinstance(value, str) and not set(value) & set("'\""):
        return f'"{repr(value)[1:-1]}"'
    return repr(value)


def if_set(value: object) -> str | None:
    """Return the source of a value, or None if it is empty, so that `call` leaves it out."""
    return literal(value) if value else None


@dataclass
class Loading:
    """A Loading is the part of a program that builds the pipeline as `pipe`, in the program's `dtype`."""

    lines: list[str] = field(default_factory=list)
    move: str = "pipe.to(device)"  # it comes after the lines, or after the engine's split
    imports: set[str] = field(default_factory=set)
    carried: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)


def load(generation: Generation) -> Loading:
    """Return the statements that build the row's pipeline."""
    code = Loading(carried={"dtype"})
    steps = [_factory] if generation.weights.factory else [_transformer, _pipeline, _scheduler, _loras]
    for step in (*steps, _tiles):
        step(generation, code)
    return code


def _factory(generation: Generation, code: Loading) -> None:
    module, name = generation.weights.factory.split(":")
    code.imports |= {"import inspect", f"from {module} import {name} as factory"}
    code.lines += [f"torch.manual_seed({generation.config.seed})  # as the row's factory found it", _FACTORY]
    code.move = f'if "device" not in named:\n    {code.move}'
    code.notes.append(f"Save it where Python finds {module}, such as the folder that the sweep ran in.")


def _transformer(generation: Generation, code: Loading) -> None:
    weights = generation.weights
    source = weights.transformer
    if not source:
        return
    kind = f"transformer = diffusers.{generation.config.model.transformer['_class_name']}"
    name, revision = literal(source.name), if_set(source.revision)
    code.carried.add("model.transformer_from")
    if not is_single_file(str(source)):
        place = {"subfolder": if_set(source.path), "revision": revision}
        code.lines.append(call(f"{kind}.from_pretrained", name, **place, dtype="dtype"))
        return
    if revision:
        code.imports.add("from huggingface_hub import hf_hub_download")
        code.lines.append(call("file = hf_hub_download", name, literal(source.path), revision=revision))
        name = "file"
    config = {"config": literal(weights.checkpoint), "config_revision": if_set(weights.revision)}
    code.lines.append(
        call(f"{kind}.from_single_file", name, **config, subfolder='"transformer"', dtype="dtype")
    )


def _pipeline(generation: Generation, code: Loading) -> None:
    weights = generation.weights
    float32_vae = weights.facts.float32_vae and not generation.whole_call  # as the row decoded
    statement = call(
        f"pipe = diffusers.{weights.pipeline}.from_pretrained",
        literal(weights.checkpoint),
        revision=if_set(weights.revision),
        variant=if_set(weights.variant),
        transformer="transformer" if weights.transformer else None,
        dtype='{"vae": torch.float32, "default": dtype}' if float32_vae else "dtype",
    )
    code.lines.append(statement)
    code.carried |= {"model.revision", "variant"}


def _scheduler(generation: Generation, code: Loading) -> None:
    if changes := generation.weights.scheduler_changes:
        kind = f"pipe.scheduler = diffusers.{generation.weights.scheduler['_class_name']}"
        arguments = {key: literal(value) for key, value in changes.items() if key != "_class_name"}
        code.lines.append(call(f"{kind}.from_config", "pipe.scheduler.config", **arguments))
        code.carried |= {f"model.scheduler.{key}" for key in changes}


def _loras(generation: Generation, code: Loading) -> None:
    """Add the lines that fuse the LoRAs, as the sweep did. Add none unless all of them can be fused."""
    weights, parts = generation.weights, list(generation.weights.facts.lora_parts)
    loras = [*weights.loras, *weights.loras_2]
    if not (loras and (parts or all(is_peft(file) for file, _ in loras))):
        return
    for file, scale in weights.loras:
        _fuse(code, file, scale, parts or [experts.FIRST])
    for file, scale in weights.loras_2:
        _fuse(code, file, scale, [experts.SECOND])
    code.carried |= {"model.lora", "model.lora_2"}
    code.notes.append("Loading a LoRA needs the package peft.")


def _fuse(code: Loading, file: Source, scale: float, parts: list[str]) -> None:
    """Add the lines that fuse one LoRA into the pipeline's `parts`, of which the first is its transformer."""
    folder, name = _folder_and_name(file)
    revision = if_set(file.revision)
    if is_peft(file):
        place = {"subfolder": if_set(name.rpartition("/")[0]), "revision": revision}
        code.imports.add("import peft")
        code.lines += [
            call("tuned = peft.PeftModel.from_pretrained", f"pipe.{parts[0]}", literal(folder), **place),
            f"with peft.helpers.rescale_adapter_scale(tuned, {scale}):",
            "    tuned.merge_and_unload()",
        ]
        return
    place = {"weight_name": literal(name), "revision": revision}
    second = if_set(experts.SECOND in parts)
    code.lines += [
        call("pipe.load_lora_weights", literal(folder), **place, load_into_transformer_2=second),
        call("pipe.fuse_lora", literal(parts), lora_scale=literal(scale)),
        "pipe.unload_lora_weights()",
    ]


def _folder_and_name(file: Source) -> tuple[str, str]:
    """Return a file's folder or hub id, and its path within that."""
    path = PurePosixPath(file.name)
    return (file.name, file.path) if file.revision else (str(path.parent), path.name)


def _tiles(generation: Generation, code: Loading) -> None:
    """Add the lines that set the row's VAE tiles. The VAE's class decides how diffusers sizes them."""
    tile, tiling = generation.vae_tile, spreadable().get(generation.weights.vae or "")
    if not (tile and tiling):
        if generation.layout.vae:
            code.lines.append("pipe.vae.enable_tiling()")
        return
    if tiling == "by_size":
        code.lines += [
            "pipe.vae.enable_tiling()",
            f"pipe.vae.tile_sample_min_size = {tile}",
            f"pipe.vae.tile_latent_min_size = {tile} // pipe.vae_scale_factor",
        ]
    else:
        named = {}
        for measure, pixels in (("min", tile), ("stride", tile * 3 // 4)):
            named[f"tile_sample_{measure}_height"] = named[f"tile_sample_{measure}_width"] = str(pixels)
        code.lines.append(call("pipe.vae.enable_tiling", **named))
    code.carried.add("workload.vae_tile")
