"""The diffusion workload's keys. docs/config.md and docs/models.md explain them."""

from typing import Annotated

from results.store.traits import Key, Kind, Match
from workloads.config import INCIDENTAL, NULL, PointConfig, Search
from workloads.spec import WorkloadSpec

_ATTENTION = ("auto", "cudnn", "flash", "efficient", "head72", "head128", "flash3")
_BACKEND = Key(Kind.METHOD, Match.ALWAYS, affects_forecast=False, plain=("auto",))


class DiffusionKeys(WorkloadSpec):
    name: str = "diffusion"
    target: str = "workloads.diffusion.workload.Diffusion"
    height: int = NULL
    width: int = NULL
    steps: int = NULL
    guidance: float = NULL
    guidance_2: float | None = None  # once a second transformer has taken over
    prompt: str = "a red circle above a blue square"
    # A file of prompts, and its prompts. They define the work, wherever the file lay.
    prompts: Annotated[str | None, INCIDENTAL] = None
    prompt_field: Annotated[str | None, INCIDENTAL] = None  # the column or JSON key that holds them
    prompt_range: Annotated[list[int] | None, INCIDENTAL] = None
    """`[start,stop]` takes only that slice of the file's prompts, counted from 0. Null takes them all."""
    prompt_list: Annotated[list[str] | None, Key(Kind.WORK, Match.ALWAYS, column=False)] = None
    negative_prompt: str | None = ""
    text_tokens: int = NULL
    class_label: int = NULL
    frames: int = NULL
    batch_size: Annotated[int, Search((1, 2, 4, 8, 16))] = 1
    attention: Annotated[str, _BACKEND, _ATTENTION] = "auto"  # the backend of self-attention
    decode: Annotated[bool, INCIDENTAL] = NULL  # null: with trained weights, `prompts` or `parallel.vae`
    vae_tile: Annotated[int | None, INCIDENTAL] = None  # the side of a decoded tile, in pixels


DiffusionConfig = PointConfig[DiffusionKeys]


def without_cfg(config: DiffusionConfig) -> str | None:
    """Why a step makes one prediction only, if it does."""
    if not config.model.cfg:
        return f"{config.model.name} has no classifier-free guidance"
    guidance, most = config.workload.guidance, config.model.unguided_up_to
    if guidance <= most:
        return f"workload.guidance={guidance:g} turns guidance off (it needs more than {most:g})"
    return None
