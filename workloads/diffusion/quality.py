"""This module checks the key `quality`, which names more measures of a row's pictures. It imports no torch.

`scoring` runs the measures, and `results.tables.scores` stores their results.
"""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from results.columns import COLUMNS
from workloads import hub
from workloads.config import PointConfig
from workloads.spec import BadInput, UserCode

if TYPE_CHECKING:
    from PIL.Image import Image

Measure = Callable[["Image", "Image"], Any]  # takes a picture and its reference, and returns a number

DINO = "dino"
# The commit is fixed, so that the scores of different weeks can be compared.
DINO_MODEL = hub.Source("quality", "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056")
_FUNCTION = re.compile(r"\w+(\.\w+)*:[^\W\d]\w*")


def check(measures: Sequence[str]) -> None:
    """Raise `BadInput` unless each entry of `quality` is well formed, and has columns that are not taken."""
    taken = {*COLUMNS, *PointConfig.FIELDS}
    for measure in dict.fromkeys(measures):
        if measure == DINO:
            continue
        if not _FUNCTION.fullmatch(measure):
            raise BadInput(
                f"quality=[{measure}] must be dino, or module:function, as in my_package.measures:lpips; "
                "PSNR and SSIM are always measured"
            )
        name = measure.rpartition(":")[2]
        for column in (name, f"worst_{name}"):
            if column in taken:
                raise BadInput(f"quality=[{measure}] needs the column {column}, which is taken; rename it")
            taken.add(column)


def user_code(measures: Sequence[str]) -> list[UserCode]:
    """Return the user's functions among the measures, so that they are tried before any job."""
    paths = [measure.replace(":", ".") for measure in measures if measure != DINO]
    return [UserCode("quality", path, check=f"{__name__}.try_measure") for path in paths]


def fetch(measures: Sequence[str]) -> None:
    """Download the models that the measures need, so that ranks need no network."""
    if DINO not in measures:
        return
    try:
        for file in ("config.json", "model.safetensors"):
            (DINO_MODEL / file).fetch()
    except hub.OutOfReach:
        raise BadInput(
            f"quality=[dino] needs {DINO_MODEL.name}, but the hub is out of reach and the cache lacks it; "
            f"where there is network, run: hf download {DINO_MODEL.name} --revision {DINO_MODEL.revision}"
        ) from None


def try_measure(measure: Measure) -> None:
    """Call a user's function on two made-up pictures. Raise `BadInput` if it cannot be a measure."""
    from PIL import Image

    try:
        with suppress(ValueError):  # a compiled function may have no signature
            inspect.signature(measure).bind("picture", "reference")
    except TypeError:
        raise BadInput("it must take two arguments, a picture and its reference") from None
    gradients = Image.linear_gradient("L"), Image.radial_gradient("L")
    call(measure, *(gradient.convert("RGB") for gradient in gradients))


def call(measure: Measure, picture: "Image", reference: "Image") -> float:
    """Return a measure of one picture. Raise `BadInput` if the measure does not return one number."""
    result = measure(picture.copy(), reference.copy())  # it may change its arguments
    with suppress(TypeError, ValueError, RuntimeError):  # a tensor of several values raises the last two
        if not isinstance(result, str | bytes) and not math.isnan(float(result)):
            return float(result)
    found = "NaN" if isinstance(result, float) else type(result).__name__
    raise BadInput(f"it must return one number, but it returned {found}")
