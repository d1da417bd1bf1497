"""Recognises a command that starts ranks of its own, such as torchrun. No torch."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

_COMMANDS = ("torchrun", "deepspeed", "mpirun", "mpiexec", "horovodrun", "accelerate-launch")
_MODULES = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch")
_COUNT = re.compile(r"(--nproc[-_]per[-_]node|--num[-_]processes|--num[-_]gpus|-np|-n)[= ](\d+)(?: |$)")


class Launcher(NamedTuple):
    name: str
    ranks: int | None  # on each node or on all, if an option fixes the number
    option: str = ""

    @property
    def is_per_node(self) -> bool:
        return self.option.startswith("--nproc") or self.option.endswith("gpus")


def in_command(words: Sequence[str]) -> Launcher | None:
    """Return the launcher that a command line runs. Words after the script's name are the script's."""
    ends = (index for index, word in enumerate(words) if word.endswith((".py", ".sh")))
    words = words[: next(ends, len(words))]
    for index, word in enumerate(words):
        name, is_value = PurePath(word).name, index > 0 and words[index - 1].startswith("--")
        is_accelerate = name == "accelerate" and "launch" in words[index + 1 : index + 2]
        if not is_value and (name in (*_COMMANDS, *_MODULES) or is_accelerate):
            options = " ".join(words[index + 1 :]).partition(" -m ")[0].partition(" --module ")[0]
            counts = (
                found for found in _COUNT.finditer(options) if name.startswith("mpi") or found[1] != "-n"
            )
            count = next(counts, None)
            return Launcher(name, int(count[2]), count[1]) if count else Launcher(name, None)
    return None
