"""This module reads the configs of a saved diffusers pipeline of any class, and downloads its weights."""

from dataclasses import dataclass
from functools import cache

from workloads import hub
from workloads.diffusion.loading import configs, parts
from workloads.spec import BadInput, Config

_KEY = "model.checkpoint"
_INDEX = "model_index.json"
_CHECKED = ("transformer", "unet", "vae", "text_encoder", "tokenizer")  # parts whose files must be whole


@dataclass(frozen=True)
class Checkpoint:
    """A Checkpoint holds what the planner reads from a saved pipeline's configs."""

    source: hub.Source
    pipeline: str  # the name of its class
    classes: dict[str, str]  # the class of each part
    transformer: Config  # the transformer's config, or empty if there is no transformer
    absent: tuple[str, ...]  # the parts that it was saved without
    index: Config  # it has the pipeline's settings too


def read(name: str, revision: str | None) -> Checkpoint:
    """Read a folder, or a hub id, which is then pinned to a commit. A pinned, cached one needs no network."""
    source = hub.locate_model(_KEY, name, revision, _INDEX)
    try:
        index = configs.read(source, _INDEX)
        classes = {part: kind[-1] for part, kind in index.items() if isinstance(kind, list) and any(kind)}
        transformer = configs.read(source, "transformer/config.json") if "transformer" in classes else {}
    except parts.Incomplete as fault:
        raise _not_whole(source, fault) from None
    pipeline = index.get("_class_name")
    if not isinstance(pipeline, str):
        raise BadInput(f"{source.setting} names no class of diffusers; load it in a workload.factory")
    absent = tuple(part for part, kind in index.items() if kind == [None, None])
    return Checkpoint(source, pipeline, classes, transformer, absent, index)


@cache
def fetch(name: str, revision: str | None) -> None:
    """Download every part that is missing, and check that it is whole.

    Only one copy of a model is fetched.
    """
    checkpoint = read(name, revision)
    for part in checkpoint.classes:
        folder = checkpoint.source / part
        try:
            if part.startswith(_CHECKED) or parts.copies(folder.files(or_cached=True)):
                parts.fetch(folder)
            else:
                for file in folder.files(or_cached=True):
                    (folder / file).fetch()
        except parts.Incomplete as fault:
            raise _not_whole(checkpoint.source, fault) from None


def variant(checkpoint: Checkpoint) -> str | None:
    """Return the variant to ask diffusers for, such as fp16, if a part is stored in no other form."""
    for part in checkpoint.classes:
        copies = parts.copies(file.name for file in (checkpoint.source / part).local.glob("*"))
        if copies and copies[0].variant:
            return copies[0].variant
    return None


def _not_whole(source: hub.Source, fault: Exception) -> BadInput:
    return BadInput(f"{source.setting} is not a whole diffusers pipeline: {fault}")
