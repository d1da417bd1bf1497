"""This module recognises a command that starts ranks itself, such as torchrun. It imports no torch."""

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
    """Return the launcher that a command line runs, or None. Words after the script's name are ignored."""
    ends = (index for index, word in enumerate(words) if word.endswith((".py", ".sh")))
    words = words[: next(ends, len(words))]
    for index, word in enumerate(words):
        name = PurePath(word).name
        is_value = index > 0 and words[index - 1].startswith("--")
        is_accelerate = name == "accelerate" and "launch" in words[index + 1 : index + 2]
        if not is_value and (name in (*_COMMANDS, *_MODULES) or is_accelerate):
            options = " ".join(words[index + 1 :]).partition(" -m ")[0].partition(" --module ")[0]
            for option, count in _COUNT.findall(options):
                if option != "-n" or name.startswith("mpi"):
                    return Launcher(name, int(count), option)
            return Launcher(name, None)
    return None
