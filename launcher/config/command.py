"""This module declares the keys that say how a node starts shardsweep, locally or under Slurm."""

from dataclasses import field
from pathlib import Path
from typing import Any

from workloads.config import LauncherSpec, PointConfig
from workloads.spec import BadInput


class CommandKeys(LauncherSpec):
    """CommandKeys declares the keys that the local launcher and the Slurm launcher share."""

    python: str | None = None
    """The interpreter that runs the ranks. Null is the launcher's, or `python3` under a wrapper."""
    wrapper: list[str] = field(default_factory=list)
    """Words to put before the command on each node, such as those that start a container."""

    @classmethod
    def validate(cls, config: PointConfig[Any]) -> None:
        keys = cls.of(config.launcher)
        if keys.python and len(keys.python.split()) > 1 and not Path(keys.python).exists():
            raise BadInput(
                f"launcher.python={keys.python!r} must be one program; "
                "put the words that go before it in launcher.wrapper, as a list"
            )
        if not all(isinstance(word, str) and "\0" not in word for word in keys.wrapper):
            raise BadInput(
                "launcher.wrapper must be a list of words, such as [apptainer,exec,--nv,image.sif]"
            )

    @classmethod
    def shares_environment(cls, config: PointConfig[Any]) -> bool:
        keys = cls.of(config.launcher)
        return not (keys.python or keys.wrapper)
