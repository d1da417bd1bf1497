"""What `${point}` and `${point_dir}` stand for until a rank fills them in.

A point has no name until equal points have merged, and its folder may move after it was planned.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from results.keys import flatten
from workloads.spec import BadInput

PREFIX = "${SHARDSWEEP_POINT"
POINT, POINT_DIR = PREFIX + "}", PREFIX + "_DIR}"


def filled(text: str, point_dir: Path) -> str:
    return text.replace(POINT, point_dir.name).replace(POINT_DIR, str(point_dir))


def require_only_in(keys: Sequence[str], config: Mapping[str, Any]) -> None:
    """Raise `BadInput` for a placeholder that is under none of `keys`, since nothing would fill it in."""
    for key, value in flatten(config).items():
        if PREFIX in str(value) and not f"{key}.".startswith(tuple(f"{one}." for one in keys)):
            raise BadInput(
                f"{key}: ${{point}} and ${{point_dir}} resolve only in the args, command, metrics and env "
                "of workload=script"
            )
