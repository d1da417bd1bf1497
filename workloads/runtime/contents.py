"""This module identifies a data file or folder by its content, at a cost that does not grow with file size.

It imports no torch.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_WHOLE_BYTES = 2**26  # a file up to this size is read whole
_SAMPLE_BYTES = 2**12
_SAMPLES = 256


def digest(path: Path) -> str:
    """Return a short digest of a file, or of the names and contents of a folder's visible files.

    A large file is sampled at even intervals, and a safetensors file also in the middle of each tensor.
    """
    state = hashlib.sha256()
    for file in _files(path):
        state.update(os.fsencode(file.relative_to(path)))
        with suppress(OSError), file.open("rb") as opened:  # whatever loads the file reports the error
            for block in _blocks(opened, file.suffix in (".safetensors", ".sft")):
                state.update(block)
    return state.hexdigest()[:12]


def _files(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for child in sorted(path.glob("[!.]*")):
            yield from _files(child)
    elif path.is_file():
        yield path


def _blocks(file: BinaryIO, has_tensors: bool) -> Iterator[bytes]:
    size = os.fstat(file.fileno()).st_size
    yield str(size).encode()
    if size <= _WHOLE_BYTES:
        yield file.read()
        return
    offsets = [(size - _SAMPLE_BYTES) * index // _SAMPLES for index in range(_SAMPLES + 1)]
    if has_tensors:
        offsets += _tensor_middles(file)
    for offset in sorted(offsets):
        yield os.pread(file.fileno(), _SAMPLE_BYTES, offset)


def _tensor_middles(file: BinaryIO) -> list[int]:
    """Return an offset within each tensor, since fine-tuning may have changed only a few of them."""
    header_bytes = min(int.from_bytes(file.read(8), "little"), _WHOLE_BYTES)
    with suppress(ValueError, KeyError, TypeError, AttributeError):  # the loader reports a damaged header
        header = json.loads(file.read(header_bytes))
        spans = [entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"]
        return [8 + header_bytes + (start + end) // 2 for start, end in spans]
    return []
