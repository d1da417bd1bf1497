"""This module defines the placeholders that stand for `${point}` and `${point_dir}` until a rank runs.

The planner cannot fill them in. A point has no name until equal points have merged, and its folder may move
after it was planned.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from results.keys import flatten
from workloads.spec import BadInput

PREFIX = "${SHARDSWEEP_POINT"
POINT, POINT_DIR = PREFIX + "}", PREFIX + "_DIR}"


def filled(text: str, point_dir: Path) -> str:
    """Return the text with the point's name and folder in place of the placeholders."""
    return text.replace(POINT, point_dir.name).replace(POINT_DIR, str(point_dir))


def require_only_in(keys: Sequence[str], config: Mapping[str, Any]) -> None:
    """Raise `BadInput` for a placeholder that is under none of `keys`, since nothing would fill it in."""
    allowed = tuple(f"{key}." for key in keys)
    for key, value in flatten(config).items():
        if PREFIX in str(value) and not f"{key}.".startswith(allowed):
            raise BadInput(
                f"{key}: ${{point}} and ${{point_dir}} resolve only in the args, command, metrics and env "
                "of workload=script"
            )
