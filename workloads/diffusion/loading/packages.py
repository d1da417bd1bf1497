"""This module finds the packages that a checkpoint needs, but that are not installed with shardsweep."""

from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec


def missing(checkpoint: str, classes: Mapping[str, str | None]) -> str | None:
    """Return a message that says what to install, if the class of a part cannot be loaded without it."""
    for part, kind in classes.items():
        # An image processor alone falls back to Pillow.
        is_processor = kind and kind.endswith("Processor") and not kind.endswith("ImageProcessor")
        if is_processor and _lacks_torchvision(kind):
            return (
                f"model.checkpoint={checkpoint} has a {kind} as its {part}, which needs torchvision; "
                "install the torchvision that matches your torch"
            )
    return None


@cache
def _lacks_torchvision(processor: str) -> bool:
    if find_spec("torchvision"):
        return False
    import transformers  # slow, but few checkpoints have a processor

    kind = getattr(transformers, processor, None)
    if kind is None:
        return False
    try:
        return "video_processor" in kind.get_attributes()  # none of these falls back to Pillow
    except ImportError as error:  # transformers has put a placeholder in the place of the class
        return "torchvision" in str(error).lower()
    except AttributeError:  # it is no bundle of processors
        return False
