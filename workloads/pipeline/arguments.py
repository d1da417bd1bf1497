"""This module checks the arguments of a pipeline's call, which `workload.call` gives. It imports no torch."""

import difflib
import inspect
import re
from collections.abc import Callable
from functools import partial
from inspect import Parameter
from typing import Any

from workloads import hub
from workloads.spec import BadInput, Config

_OUTPUT_TYPES = ("np", "pt", "latent")
_TAKEN = {"generator": "seed= makes the generator", "return_dict": "the result is read either way"}
_TEXT = re.compile(r"(negative_)?prompt(_\d)?")
_PICTURE = re.compile(r"(\w+_)?images?(_\d)?")


def settle(call: Config) -> Config:
    """Check what can be checked without the pipeline, and pin each picture to an absolute path."""
    call = {name: value for name, value in call.items() if value is not None}
    for name, value in call.items():
        if name in _TAKEN:
            raise BadInput(f"workload.call.{name} cannot be set: {_TAKEN[name]}")
        if _TEXT.fullmatch(name) and not isinstance(value, list):
            call[name] = str(value).lower() if isinstance(value, bool) else str(value)
        call[name] = with_pictures(name, call[name], partial(pinned, f"workload.call.{name}="))
    if call.get("output_type", "np") not in _OUTPUT_TYPES:
        raise BadInput(
            f"workload.call.output_type={call['output_type']} is not one of: {', '.join(_OUTPUT_TYPES)}; "
            "the output is checked before it is rounded to 8 bits, and saved as PNG anyway"
        )
    return call


def with_pictures(name: str, value: Any, load: Callable[[str], Any]) -> Any:
    """Return an argument with each picture's path, alone or in lists, replaced by what `load` makes of it."""
    if isinstance(value, list):
        return [with_pictures(name, item, load) for item in value]
    return load(value) if is_picture(name, value) else value


def pictures(*calls: Config) -> list[str]:
    """Return the path of each picture in these calls."""
    paths: list[str] = []
    for call in calls:
        for name, value in call.items():
            with_pictures(name, value, paths.append)
    return paths


def pinned(culprit: str, picture: str) -> str:
    """Return a picture's absolute path. If it is unusable, the message begins with `culprit`."""
    from PIL import Image

    if not ((path := hub.on_disk(picture)) and path.is_file()):
        raise BadInput(f"{culprit}{picture}: no such file")
    try:
        Image.open(path).close()  # this reads only the header
    except (OSError, Image.DecompressionBombError) as error:
        raise BadInput(f"{culprit}{picture} cannot be read as a picture ({error})") from None
    return str(path)


def takes_pictures(name: str) -> bool:
    return bool(_PICTURE.fullmatch(name))


def is_picture(name: str, value: Any) -> bool:
    return isinstance(value, str) and takes_pictures(name)


def accepted(pipeline: type) -> list[str]:
    """Return the names of the arguments that a class of pipeline takes.

    Many pipelines ignore unknown names in `**kwargs`, so only those that a base class takes are counted.
    """
    names: list[str] = []
    by_name = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
    for kind in pipeline.__mro__:
        if "__call__" not in vars(kind):
            continue
        parameters = list(inspect.signature(vars(kind)["__call__"]).parameters.values())[1:]
        names += [parameter.name for parameter in parameters if parameter.kind in by_name]
        if not any(parameter.kind == Parameter.VAR_KEYWORD for parameter in parameters):
            break
    return list(dict.fromkeys(names))


def require_known(call: Config, pipeline: type) -> None:
    """Raise `BadInput` if the call has an argument that this class of pipeline does not take."""
    names = accepted(pipeline)
    for name in sorted(call.keys() - names):
        near = difflib.get_close_matches(name, names, 1) or [known for known in names if name in known][:1]
        hint = f"did you mean {near[0]}?" if near else f"it takes: {', '.join(names)}"
        raise BadInput(f"workload.call.{name} is no argument of {pipeline.__name__}; {hint}")


def require_pictures(call: Config, pipeline: type) -> None:
    """Raise `BadInput` if the call lacks a picture for which this class of pipeline has no default."""
    for name, parameter in inspect.signature(pipeline.__call__).parameters.items():
        if takes_pictures(name) and parameter.default is Parameter.empty and name not in call:
            raise BadInput(
                f"{pipeline.__name__} needs a picture; give +workload.call.{name}=FILE, "
                f"or workload.prompts=FILE with the columns prompt and {name}"
            )
