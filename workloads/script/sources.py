"""Fingerprints of the user's code that a program would run if it started now."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from workloads.runtime import fingerprint
from workloads.script.spec import ScriptSpec

_WORD = re.compile(r"[\w./+-]+")
_COMMENT = re.compile(r"(?<!\S)#.*")
_SYSTEM = (Path("/bin"), Path("/usr"), Path(sys.prefix, "bin"), Path(sys.base_prefix, "bin"))


def of_program(keys: ScriptSpec, env: dict[str, str]) -> dict[str, str]:
    pythonpath = env.get("PYTHONPATH", "")
    if keys.path:
        return fingerprint.of_script(keys.path, keys.directory, pythonpath)
    first, *rest = map(str, [*(keys.command or ["-m", keys.module]), *keys.args])
    on_path = shutil.which(first, path=env.get("PATH")) if keys.command and "/" not in first else None
    # An argument may be a file's name, or a line for a shell.
    words = [on_path or first, *(word for arg in rest for word in dict.fromkeys([arg, *_WORD.findall(arg)]))]
    found: dict[str, str] = {}
    for code in _named_by(words, Path(keys.directory), Path(keys.directory), pythonpath, set()):
        for name, digest in code.items():  # two files may have one name
            same = found.get(name, digest) == digest
            found[name] = digest if same else fingerprint.digest(f"{found[name]}{digest}".encode())
    return found


def _named_by(
    words: Sequence[str], beside: Path, directory: Path, pythonpath: str, seen: set[Path]
) -> Iterator[dict[str, str]]:
    """The modules, scripts and binaries among `words`, and those that their shell scripts name in turn."""
    for before, word in zip(["", *words], words, strict=False):
        if before in ("-m", "--module"):
            yield fingerprint.of_module(word, str(directory), pythonpath)
        # Of `$(dirname "$0")/train.py`, the word is `/train.py`.
        for file in (directory / word, beside / word.lstrip("/")):
            if not _is_users(file) or file.resolve() in seen:
                continue
            seen.add(file.resolve())
            with file.open("rb") as opened:
                start = opened.readline(200)
            if file.suffix == ".py" or re.match(rb"#!.*python", start):
                yield fingerprint.of_script(str(file), str(directory), pythonpath)
            elif start.startswith(b"\x7fELF"):
                yield {file.name: fingerprint.digest(file.read_bytes())}
            elif file.suffix in (".sh", ".bash") or start.startswith(b"#!"):
                yield {file.name: fingerprint.digest(text := file.read_bytes())}
                inner = _WORD.findall(_COMMENT.sub("", text.decode(errors="replace")))
                yield from _named_by(inner, file.parent, directory, pythonpath, seen)


def _is_users(file: Path) -> bool:
    """Whether it is a readable file, and not one of the system's programs, which may differ between nodes."""
    installed = file.parent.name in ("bin", "sbin") and any(file.is_relative_to(root) for root in _SYSTEM)
    return not installed and os.access(file, os.R_OK) and file.is_file()
