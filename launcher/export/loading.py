"""The part of a Python program that makes a row's pipeline, as `pipe`, in its `dtype`."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath

from launcher.export.recipe import Recipe
from launcher.export.source import call, if_set, literal
from launcher.export.weights import is_peft
from workloads.diffusion import experts
from workloads.diffusion.loading.transformer_from import is_single_file
from workloads.diffusion.tiles import spreadable
from workloads.hub import Source

_FACTORY = """\
offered = {"device": device, "dtype": dtype}
named = inspect.signature(factory).parameters
pipe = factory(**{name: value for name, value in offered.items() if name in named})"""


@dataclass
class Loading:
    lines: list[str] = field(default_factory=list)
    move: str = "pipe.to(device)"  # follows the lines, or the engine's split
    imports: set[str] = field(default_factory=set)
    carried: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)


def load(recipe: Recipe) -> Loading:
    code = Loading(carried={"dtype"})
    steps = [_factory] if recipe.weights.factory else [_transformer, _pipeline, _scheduler, _loras]
    for step in (*steps, _tiles):
        step(recipe, code)
    return code


def _factory(recipe: Recipe, code: Loading) -> None:
    module, name = recipe.weights.factory.split(":")
    code.imports |= {"import inspect", f"from {module} import {name} as factory"}
    code.lines += [f"torch.manual_seed({recipe.config.seed})  # as the row's factory found it", _FACTORY]
    code.move = f'if "device" not in named:\n    {code.move}'
    code.notes.append(f"Save it where Python finds {module}, such as the folder that the sweep ran in.")


def _transformer(recipe: Recipe, code: Loading) -> None:
    weights = recipe.weights
    if not (source := weights.transformer):
        return
    kind = f"transformer = diffusers.{recipe.config.model.transformer['_class_name']}"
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


def _pipeline(recipe: Recipe, code: Loading) -> None:
    weights = recipe.weights
    wide_vae = weights.facts.float32_vae and not recipe.whole_call  # as that workload decodes
    statement = call(
        f"pipe = diffusers.{weights.pipeline}.from_pretrained",
        literal(weights.checkpoint),
        revision=if_set(weights.revision),
        variant=if_set(weights.variant),
        transformer="transformer" if weights.transformer else None,
        dtype='{"vae": torch.float32, "default": dtype}' if wide_vae else "dtype",
    )
    code.lines.append(statement)
    code.carried |= {"model.revision", "variant"}


def _scheduler(recipe: Recipe, code: Loading) -> None:
    if changes := recipe.weights.scheduler_changes:
        kind = f"pipe.scheduler = diffusers.{recipe.weights.scheduler['_class_name']}"
        arguments = {key: literal(one) for key, one in changes.items() if key != "_class_name"}
        code.lines.append(call(f"{kind}.from_config", "pipe.scheduler.config", **arguments))
        code.carried |= {f"model.scheduler.{key}" for key in changes}


def _loras(recipe: Recipe, code: Loading) -> None:
    """Fuse each LoRA, as the sweep did. None is, unless all can be."""
    weights, parts = recipe.weights, list(recipe.weights.facts.lora_parts)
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
    """Fuse one LoRA into `parts`, of which the first is its transformer."""
    (folder, name), revision = _folder_and_name(file), if_set(file.revision)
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
    """A file's folder or hub id, and its path within that."""
    path = PurePosixPath(file.name)
    return (file.name, file.path) if file.revision else (str(path.parent), path.name)


def _tiles(recipe: Recipe, code: Loading) -> None:
    """The tiles that the row decoded in. diffusers sizes them in one of two ways, by the VAE's class."""
    tile, tiling = recipe.vae_tile, spreadable().get(recipe.weights.vae or "")
    if not (tile and tiling):
        code.lines += ["pipe.vae.enable_tiling()"] if recipe.layout.vae else []
        return
    if tiling == "by_size":
        code.lines += [
            "pipe.vae.enable_tiling()",
            f"pipe.vae.tile_sample_min_size = {tile}",
            f"pipe.vae.tile_latent_min_size = {tile} // pipe.vae_scale_factor",
        ]
    else:
        sizes = {"min": str(tile), "stride": str(tile * 3 // 4)}
        named = {f"tile_sample_{what}_{side}": sizes[what] for what in sizes for side in ("height", "width")}
        code.lines.append(call("pipe.vae.enable_tiling", **named))
    code.carried.add("workload.vae_tile")
