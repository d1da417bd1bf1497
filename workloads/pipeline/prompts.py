"""This module turns `workload.prompts` into calls of a pipeline, each with its prompt's input pictures.

It imports no torch.
"""

from pathlib import Path
from typing import Annotated, Any

from results.store.traits import Key, Kind, Match
from workloads.config import INCIDENTAL
from workloads.diffusion import prompt_file
from workloads.diffusion.keys import PromptKeys
from workloads.diffusion.prompt_file import PromptFile
from workloads.pipeline import arguments
from workloads.spec import BadInput, Config

_CHOOSE_FIELDS = "to choose the fields, set workload.picture_fields=[image:FIELD], or [] for none"


class PictureKeys(PromptKeys):
    """These keys give each prompt of the file its input pictures."""

    picture_fields: Annotated[list[str] | None, INCIDENTAL] = None
    """The fields of that file that hold input pictures, as `[image:file_name]`. Null goes by their names."""
    picture_list: Annotated[list[dict[str, Any]] | None, Key(Kind.WORK, Match.ALWAYS, column=False)] = None
    """Internal: for each prompt, the paths of its pictures, by the argument that takes them."""


def adopt(workload: PictureKeys, call: Config) -> Config:
    """Fill in the lists of prompts and pictures, and return the timed call, which has the first of each."""
    if workload.picture_list is not None:
        raise BadInput("workload.picture_list is filled in from a file; give workload.prompts=FILE")
    file = prompt_file.settle(workload)
    if file is None:
        workload.picture_fields = None
        return call
    if call.get("output_type") == "latent":
        raise BadInput("workload.prompts compares pictures, so it cannot go with output_type=latent")
    try:
        paths = {name: _paths(file, field) for name, field in _fields(workload, file).items()}
    except (BadInput, ValueError) as error:
        raise BadInput(f"workload.prompts={workload.prompts}: {error}; {_CHOOSE_FIELDS}") from None
    if paths:
        workload.picture_list = [
            dict(zip(paths, row, strict=True)) for row in zip(*paths.values(), strict=True)
        ]
    first = from_file(workload)[0]
    for name in first.keys() & call.keys():
        raise BadInput(f"workload.prompts={workload.prompts} has each {name}; leave out workload.call.{name}")
    return call | first


def from_file(workload: PictureKeys) -> list[Config]:
    """Return for each prompt of the file the arguments that it gives the call."""
    prompts = workload.prompt_list or []
    pictures = workload.picture_list or [{}] * len(prompts)
    return [{"prompt": prompt} | paths for prompt, paths in zip(prompts, pictures, strict=True)]


def require_taken(workload: PictureKeys, pipeline: type) -> None:
    """Raise `BadInput` if the file gives an argument that this class of pipeline does not take."""
    first = next(iter(from_file(workload)), {})
    for name in sorted(first.keys() - arguments.accepted(pipeline)):
        advice = "leave out the file" if name == "prompt" else _CHOOSE_FIELDS
        raise BadInput(f"workload.prompts={workload.prompts}: {pipeline.__name__} takes no {name}; {advice}")


def _fields(workload: PictureKeys, file: PromptFile) -> dict[str, str]:
    """Return the file's fields that hold pictures, by the argument that takes each."""
    if workload.picture_fields is None:
        names = {field.rpartition(".")[2].lower() for field in file.fields}
        return {name: name for name in sorted(names) if arguments.takes_pictures(name)}
    fields = {}
    for entry in workload.picture_fields:
        name, _, field = entry.partition(":")
        if not arguments.takes_pictures(name):
            raise ValueError(f"{name} is no argument for a picture, as image and mask_image are")
        fields[name] = field or name
    return fields


def _paths(file: PromptFile, field: str) -> list[str | list[str]]:
    """Return each prompt's picture, or its list of pictures. A relative path starts at the file's folder."""
    found: list[str | list[str]] = []
    for prompt, names in zip(file.prompts, file.beside_each_prompt(field), strict=True):
        if not names:
            raise ValueError(f"the prompt {prompt[:40]!r} has no {field}")
        paths = [
            arguments.pinned(f"its {field} ", str(file.folder / Path(name).expanduser())) for name in names
        ]
        found.append(paths if len(paths) > 1 else paths[0])
    return found
