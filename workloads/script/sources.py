"""This module finds the user's code that a program would run now, and the other files that it is given."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from workloads.runtime import fingerprint
from workloads.script.spec import ScriptSpec

_WORD = re.compile(r"[\w./+~-]+")
_COMMENT = re.compile(r"(?<!\S)#.*")
_SYSTEM = (Path("/bin"), Path("/usr"), Path(sys.prefix, "bin"), Path(sys.base_prefix, "bin"))
_CONFIGS = (".yaml", ".yml", ".toml")
_QUOTED_CONFIG = re.compile(r"""["']([\w./-]+\.(?:yaml|yml|toml))["']""")
_HYDRA_FOLDER = re.compile(r"""\bconfig_path *= *["']([\w./-]+)["']""")


class Sources:
    """Sources holds the files that a program's command line names, and those that its shell scripts name."""

    def __init__(self, keys: ScriptSpec, env: dict[str, str]) -> None:
        self.code: dict[str, str] = {}  # fingerprints, by name
        self.data: dict[str, Path] = {}  # files and folders that are not code, by the word that names them
        self._directory = Path(keys.directory)
        self._pythonpath = env.get("PYTHONPATH", "")
        self._seen: set[Path] = set()
        self._texts = [*map(str, [*keys.command, *keys.args])]

        # An argument may be a file's name, `--key=name`, or a line for a shell.
        arguments = self._texts[1:] if keys.command else self._texts
        words: list[str] = []
        for argument in arguments:
            candidates = [argument, argument.partition("=")[2], *_WORD.findall(argument)]
            words += filter(None, dict.fromkeys(candidates))
        if keys.path:
            self._add_script(Path(keys.path))
        elif keys.module:
            self._add_module(keys.module)
        else:
            program = self._texts[0]
            on_path = None if "/" in program else shutil.which(program, path=env.get("PATH"))
            words.insert(0, on_path or program)
        self._follow(words, self._directory)
        self.data |= {word: self._path(word) for word in words if self._is_data_folder(self._path(word))}

    @property
    def text(self) -> str:
        """Return the text of the program's arguments, sources and configs, without their comments."""
        return "\n".join(self._texts)

    def _path(self, word: str) -> Path:
        return self._directory / os.path.expanduser(word)  # noqa: PTH111, as pathlib raises for `~nobody`

    def _is_data_folder(self, path: Path) -> bool:
        is_folder = os.access(path, os.R_OK) and path.is_dir()
        return is_folder and not self._directory.resolve().is_relative_to(path.resolve())

    def _follow(self, words: Sequence[str], beside: Path) -> None:
        """Add the modules and files that these words name. `beside` is their script's folder."""
        for before, word in zip(["", *words], words, strict=False):
            if before in ("-m", "--module"):
                self._add_module(word)
            # Of `$(dirname "$0")/train.py`, the word is `/train.py`.
            for file in (self._path(word), beside / word.lstrip("/")):
                if _is_users(file) and file.resolve() not in self._seen:
                    self._add_file(word, file)

    def _add_file(self, word: str, file: Path) -> None:
        self._seen.add(file.resolve())
        with file.open("rb") as opened:
            start = opened.readline(200)
        if file.suffix == ".py" or re.match(rb"#!.*python", start):
            self._add_script(file)
        elif start.startswith(b"\x7fELF"):
            self._add({file.name: fingerprint.digest(file.read_bytes())})
        elif file.suffix in (".sh", ".bash") or start.startswith(b"#!"):
            self._add({file.name: fingerprint.digest(file.read_bytes())})
            self._follow(_WORD.findall(self._read(file)), file.parent)
        else:
            self.data[word] = file
            if file.suffix in _CONFIGS:
                self._read(file)

    def _add_script(self, file: Path) -> None:
        self._seen.add(file.resolve())
        code = fingerprint.of_script(str(file), str(self._directory), self._pythonpath)
        self._add(code, file.resolve().parent)

    def _add_module(self, module: str) -> None:
        self._add(fingerprint.of_module(module, str(self._directory), self._pythonpath), self._directory)

    def _add(self, code: dict[str, str], first_root: Path | None = None) -> None:
        """Add fingerprints. For Python files, `first_root` is the folder where their imports start."""
        for name, digest in code.items():  # two files may have one name
            same = self.code.get(name, digest) == digest
            self.code[name] = digest if same else fingerprint.digest(f"{self.code[name]}{digest}".encode())
        if first_root:
            given = (self._directory / entry for entry in self._pythonpath.split(os.pathsep) if entry)
            for root in (first_root, *given, *map(Path, sys.path)):
                for name in code:
                    self._add_configs(self._read(root / name), (root / name).parent)

    def _add_configs(self, source: str, beside: Path) -> None:
        """Add the config files that Python code names, and those in a Hydra app's folder and its groups."""
        files = []
        for name in _QUOTED_CONFIG.findall(source):
            files += [(name, self._directory / name), (name, beside / name)]
        for folder in _HYDRA_FOLDER.findall(source):
            found = [*(beside / folder).glob("*.yaml"), *(beside / folder).glob("*/*.yaml")]
            files += [(os.path.relpath(file, beside), file) for file in found]
        for name, file in files:
            if _is_users(file) and file.resolve() not in self._seen:
                self._add_file(name, file)

    def _read(self, file: Path) -> str:
        text = ""
        with suppress(OSError):
            text = _COMMENT.sub("", file.read_text(errors="replace"))
        self._texts.append(text)
        return text


def _is_users(file: Path) -> bool:
    """Return whether a file is readable and is not a system program, which may differ between nodes."""
    installed = file.parent.name in ("bin", "sbin") and any(file.is_relative_to(root) for root in _SYSTEM)
    return not installed and os.access(file, os.R_OK) and file.is_file()
