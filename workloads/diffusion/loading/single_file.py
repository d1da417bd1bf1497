"""A transformer in a single file, under diffusers' names or under those of its original release."""

from functools import partial
from typing import Any

from results.store.records import one_line
from workloads.diffusion.loading import lazy
from workloads.diffusion.loading.lazy import Lazy
from workloads.diffusion.loading.parts import Mismatch

_PREFIX = "model.diffusion_model."
# What a file of a whole pipeline holds besides its transformer.
_OTHER_PARTS = ("vae.", "first_stage_model.", "text_encoders.", "cond_stage_model.", "conditioner.")


def transformer_of(stored: dict[str, Lazy]) -> dict[str, Lazy]:
    return {key.removeprefix(_PREFIX): x for key, x in stored.items() if not key.startswith(_OTHER_PARTS)}


def renamed(stored: dict[str, Lazy], net: Any) -> dict[str, Lazy]:
    """Return the tensors as `net` names them, by `from_single_file`'s converter."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    kind, names = type(net).__name__, net.state_dict().keys()
    if kind not in SINGLE_FILE_LOADABLE_CLASSES or names <= stored.keys():
        return stored
    converter, known = SINGLE_FILE_LOADABLE_CLASSES[kind]["checkpoint_mapping_fn"], len(stored.keys() & names)
    try:
        converted = lazy.convert(partial(converter, config=dict(net.config)), stored)
    except Exception as error:  # a converter meets another architecture in any way
        if 2 * known > min(len(names), len(stored)):  # it has diffusers' names, and lacks some tensors
            return stored
        why = f"no tensor {error.args[0]}" if isinstance(error, KeyError) else one_line(str(error), 80)
        raise Mismatch(f"diffusers cannot read it as a {kind} ({why})") from None
    return converted if len(converted.keys() & names) > known else stored
