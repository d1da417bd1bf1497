"""The files that make up one part of a diffusers pipeline: a model's weights, or a tokenizer. No torch."""

import json
import re
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

_STEM = r"(?:diffusion_pytorch_model|model|pytorch_model)"
_WHOLE = re.compile(rf"{_STEM}(?:\.(?P<variant>\w+))?\.(?P<format>safetensors|bin)")
_INDEX = re.compile(rf"{_STEM}\.(?P<format>safetensors|bin)\.index(?:\.(?P<variant>\w+))?\.json")
_VOCABULARIES = (("tokenizer.json",), ("spiece.model",), ("vocab.json", "merges.txt"))


class Incomplete(Exception):
    """Says which file is missing or damaged."""


@dataclass(frozen=True)
class Weights:
    """One copy of a model's weights. A folder may hold several, in other formats or precisions."""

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
    """The weights among a folder's files, the best first: safetensors, then those that are no variant."""
    matches = (_WHOLE.fullmatch(name) or _INDEX.fullmatch(name) for name in names)
    found = [Weights(m[0], m["variant"], m["format"] == "safetensors") for m in matches if m]
    return sorted(found, key=lambda copy: (not copy.safetensors, copy.variant or "", copy.name))


def whole_weights(folder: Path) -> Weights:
    """The best copy that is all there."""
    faults = []
    for copy in copies(path.name for path in folder.glob("*")):
        try:
            for file in copy.files(folder):
                _require_readable(file)
        except Incomplete as fault:
            faults.append(fault)
        else:
            return copy
    raise faults[0] if faults else Incomplete(f"no weights in {folder.name}/")


def require_whole(folder: Path) -> None:
    if not folder.name.startswith("tokenizer"):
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


def _require_readable(file: Path) -> None:
    """Reads the header only."""
    _require_file(file)
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "np"):
                return
        with file.open("rb") as stream:
            if stream.read(1) == b"\x80" or zipfile.is_zipfile(stream):  # torch's old format, or its new
                return
    except (OSError, SafetensorError):
        pass
    raise _damaged(file)


def _damaged(file: Path) -> Incomplete:
    return Incomplete(f"{file.parent.name}/{file.name} is cut short, unreadable or a Git LFS pointer")
