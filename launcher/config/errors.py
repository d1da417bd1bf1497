"""This module turns the errors of Hydra and OmegaConf into one-line messages that suggest a fix."""

import difflib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from results.keys import flatten
from results.store.records import one_line
from workloads.spec import BadInput


@contextmanager
def readable_errors() -> Iterator[None]:
    """Raise any OmegaConf error in the block as `BadInput`, with the key that caused it."""
    try:
        yield
    except OmegaConfBaseException as error:
        raise BadInput(f"{error.full_key}: {cause_of(error)}") from None


def cause_of(error: BaseException) -> str:
    """Return the innermost useful message of an error, on one line.

    Hydra wraps an error in others that say less, and OmegaConf adds lines about its internals.
    """
    while not str(error) or str(error).startswith("Error merging override"):
        inner = error.__cause__ or error.__context__
        if inner is None:
            break
        error = inner
    message = one_line(str(error).split("\n    full_key")[0].split("\nConfig search path")[0])
    if "is not a ListConfig" in message:
        return "this key takes a list, so put its value in square brackets"
    if "Interpolation key 'hydra." in message:
        return f"{message}; a sweep has one folder, and a script gets its point's name as ${{point}}"
    if isinstance(error, GrammarParseError) or "Interpolation key" in message:
        return f"{message}; ${{...}} is an interpolation, and \\${{ is the plain text"
    return message.removeprefix("ValueError raised while resolving interpolation: ")


def suggestion(word: str, known: Sequence[str], prefix: str = "") -> str:
    """Return a hint that names the known word closest to a mistyped one, or else lists them all."""
    close = difflib.get_close_matches(word.lower(), known, 1, cutoff=0.75)
    return f"did you mean {prefix}{close[0]}?" if close else f"there are: {', '.join(known)}"


def unknown_key(key: str, config: DictConfig, groups: Collection[str]) -> str:
    """Return the message for an override whose key is not in the config."""
    if key in groups:
        return f"{key} has no keys of its own; choose one with {key}=NAME"
    if key == "launcher.additional_parameters":
        return f"{key} is not a key; give sbatch more options as +launcher.sbatch.NAME=VALUE"
    keys = sorted({*flatten(OmegaConf.to_container(config)), *groups})
    nested = [known for known in keys if known.endswith(f".{key}")]
    if nested:
        return f"{key} is not a key; did you mean {nested[-1]}?"  # `workload.` sorts last
    siblings = [known for known in keys if known.rpartition(".")[0] == key.rpartition(".")[0]]
    candidates = siblings or difflib.get_close_matches(key, keys, 3) or sorted(groups)
    return f"{key} is not a key; {suggestion(key, candidates)}"
