"""This module finds and checks the files of one part of a diffusers pipeline: weights, or a tokenizer."""

import json
import math
import re
import zipfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from workloads import hub

_STEM = r"(?:diffusion_pytorch_model|model|pytorch_model)"
_VARIANT = r"(?:\.(?P<variant>(?![^.]*-of-\d+\.)[\w-]+))?"  # such as fp16, but not a shard of one
_FORMAT = r"\.(?P<format>safetensors|bin)"
_NAMES = (
    re.compile(rf"{_STEM}{_VARIANT}{_FORMAT}"),
    re.compile(rf"{_STEM}{_FORMAT}\.index{_VARIANT}\.json"),
    re.compile(rf"{_STEM}{_FORMAT}{_VARIANT}\.index\.json"),  # as diffusers once named a variant's index
)
SAFETENSORS = (".safetensors", ".sft")
_VOCABULARIES = (("tokenizer.json",), ("spiece.model",), ("vocab.json", "merges.txt"))


class Incomplete(Exception):
    """Incomplete is raised when a file is missing or damaged. Its message names the file."""


class Mismatch(Incomplete):
    """Mismatch is raised when the weights are not those of the model that the config describes."""


@dataclass(frozen=True)
class Weights:
    """Weights names one copy of a model's weights. A folder may hold several formats or precisions."""

    name: str  # of the one file, or of the index of the shards
    variant: str | None
    safetensors: bool

    def files(self, folder: Path) -> list[Path]:
        if not self.name.endswith(".json"):
            return [folder / self.name]
        try:
            shards = set(json.loads((folder / self.name).read_bytes())["weight_map"].values())
            return sorted(folder / Path(shard).name for shard in shards)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Incomplete(f"{folder.name}/{self.name} is damaged") from None


def copies(names: Iterable[str]) -> list[Weights]:
    """Return the copies of the weights among these files. The one that `from_pretrained` takes is first."""
    found = []
    for name in names:
        for form in _NAMES:
            if match := form.fullmatch(name):
                found.append(Weights(name, match["variant"], match["format"] == "safetensors"))
                break

    def order(copy: Weights) -> tuple[bool, bool, str, bool, str]:
        # Given both, diffusers takes the shards and transformers the one file.
        second = copy.name.endswith(".json") != copy.name.startswith("diffusion")
        return copy.variant is not None, not copy.safetensors, copy.variant or "", second, copy.name

    return sorted(found, key=order)


def whole_weights(folder: Path) -> Weights:
    """Return the preferred copy whose files are all readable. Raise `Incomplete` if there is none."""
    faults = []
    for copy in copies(path.name for path in folder.glob("*")):
        try:
            for file in copy.files(folder):
                require_readable(file)
        except Incomplete as fault:
            faults.append(fault)
        else:
            return copy
    raise faults[0] if faults else _no_weights(folder)


def fetch(part: hub.Source) -> None:
    """Check that a part is on disk and whole. If it is not, download one copy."""
    try:
        require_whole(part.local)
    except Incomplete:
        if part.revision is None:
            raise
        _download(part)
        require_whole(part.local)


def _download(part: hub.Source) -> None:
    def get(names: Iterable[str]) -> None:
        for name in names:
            (part / name).fetch()

    if _is_tokenizer(part.local):
        # Its config comes last, so that a broken-off download does not pass for a whole one.
        get(sorted(part.files(), key=lambda name: name == "tokenizer_config.json"))
    elif found := copies(part.files()):
        get(["config.json", found[0].name])
        get(file.name for file in found[0].files(part.local))
    else:
        raise _no_weights(part.local)


def _is_tokenizer(folder: Path) -> bool:
    return re.fullmatch(r"tokenizer(_\d+)?", folder.name) is not None


def require_whole(folder: Path) -> None:
    if not _is_tokenizer(folder):
        _require_file(folder / "config.json")
        whole_weights(folder)
        return
    _require_file(folder / "tokenizer_config.json")
    # transformers would make an empty tokenizer and say nothing.
    if not any(all((folder / name).is_file() for name in names) for names in _VOCABULARIES):
        raise Incomplete(f"no vocabulary in {folder.name}/")
    for file in sorted(folder.glob("[!.]*.json")):
        try:
            json.loads(file.read_bytes())
        except (OSError, ValueError):
            raise _damaged(file) from None


def _require_file(file: Path) -> None:
    if not file.is_file():
        raise Incomplete(f"no {file.parent.name}/{file.name}")


def require_readable(file: Path) -> None:
    """Raise `Incomplete` unless this is a readable file of weights. Only its header is read."""
    _require_file(file)
    try:
        if file.suffix in SAFETENSORS:
            with safe_open(file, "np", backend="pread"):
                return
        with file.open("rb") as stream:
            if stream.read(1) == b"\x80" or zipfile.is_zipfile(stream):  # torch's old format, or its new
                return
    except (OSError, SafetensorError):
        pass
    raise _damaged(file)


def count_weights(file: Path) -> Counter[str]:
    """Count a file's weights by their dtype, such as BF16. A pickle is taken to have 16 bits for each."""
    if file.suffix not in SAFETENSORS:
        return Counter(unknown=file.stat().st_size // 2)
    counts: Counter[str] = Counter()
    with safe_open(file, "np", backend="pread") as stored:
        for entry in map(stored.get_slice, stored.keys()):
            counts[entry.get_dtype()] += math.prod(entry.get_shape())
    return counts


def _damaged(file: Path) -> Incomplete:
    return Incomplete(f"{file.parent.name}/{file.name} is cut short, unreadable or a Git LFS pointer")


def _no_weights(folder: Path) -> Incomplete:
    return Incomplete(f"no weights in {folder.name}/, as .safetensors or .bin under diffusers' names")
