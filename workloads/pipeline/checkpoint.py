"""A saved diffusers pipeline of any class. Planning reads its configs; `fetch` gets the rest. No torch."""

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
    source: hub.Source
    pipeline: str  # the name of its class
    classes: dict[str, str]  # of its parts
    transformer: Config  # empty if it has none


def read(name: str, revision: str | None) -> Checkpoint:
    """A folder, or a hub id, which is pinned to a commit. Needs no network once it is pinned and cached."""
    source = hub.locate_model(_KEY, name, revision, _INDEX)
    try:
        index = configs.read(source, _INDEX)
        classes = {part: kind[-1] for part, kind in index.items() if isinstance(kind, list) and any(kind)}
        transformer = configs.read(source, "transformer/config.json") if "transformer" in classes else {}
    except parts.Incomplete as fault:
        raise _not_whole(source, fault) from None
    if not isinstance(pipeline := index.get("_class_name"), str):
        raise BadInput(f"{source.setting} names no class of diffusers; load it in a workload.factory")
    return Checkpoint(source, pipeline, classes, transformer)


@cache
def fetch(name: str, revision: str | None) -> None:
    """See that every part is on disk and whole. Of each model, one copy is downloaded."""
    checkpoint = read(name, revision)
    for part in checkpoint.classes:
        folder = checkpoint.source / part
        try:
            if part.startswith(_CHECKED) or parts.copies(files := folder.files(or_cached=True)):
                parts.fetch(folder)
            else:
                for file in files:
                    (folder / file).fetch()
        except parts.Incomplete as fault:
            raise _not_whole(checkpoint.source, fault) from None


def variant(checkpoint: Checkpoint) -> str | None:
    """The variant to ask diffusers for, such as fp16, if a part is stored in no other form."""
    stored = (
        parts.copies(f.name for f in (checkpoint.source / p).local.glob("*")) for p in checkpoint.classes
    )
    return next((copies[0].variant for copies in stored if copies and copies[0].variant), None)


def _not_whole(source: hub.Source, fault: Exception) -> BadInput:
    return BadInput(f"{source.setting} is not a whole diffusers pipeline: {fault}")
