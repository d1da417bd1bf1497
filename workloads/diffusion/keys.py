"""This module declares the diffusion workload's keys."""

from typing import Annotated, Any

from results.store.traits import Key, Kind, Match
from workloads.config import INCIDENTAL, NULL, PointConfig, Search
from workloads.spec import WorkloadSpec

_ATTENTION = ("auto", "cudnn", "flash", "efficient", "head72", "head128", "flash3")
_BACKEND = Key(Kind.METHOD, Match.ALWAYS, affects_forecast=False, plain=("auto",))


class PromptKeys(WorkloadSpec):
    """These keys name a file of prompts, for the workloads that make pictures."""

    prompts: Annotated[str | None, INCIDENTAL] = None
    """A file of prompts, over which one row's quality is measured."""
    prompt_field: Annotated[str | None, INCIDENTAL] = None
    """The column or JSON key of that file that holds the prompts, if its name is not a usual one."""
    prompt_range: Annotated[list[int] | None, INCIDENTAL] = None
    """`[start,stop]` takes only that slice of the file's prompts, counted from 0. Null takes them all."""
    prompt_list: Annotated[list[str] | None, Key(Kind.WORK, Match.ALWAYS, column=False)] = None
    """Internal: the prompts of that file. They define the task, wherever the file lay."""

    @classmethod
    def runs_untimed(cls, config: PointConfig[Any]) -> int:
        return len((config.workload.prompt_list or [])[1:])


class DiffusionKeys(PromptKeys):
    name: str = "diffusion"
    target: str = "workloads.diffusion.workload.Diffusion"
    height: int = NULL
    """The height in pixels, never binned to another size. Null is the model's."""
    width: int = NULL
    """The width in pixels. Null is the height if you gave one, and otherwise the model's width."""
    steps: int = NULL
    """The number of denoising steps. Null is the model's."""
    guidance: float = NULL
    """The guidance scale. At 1 or less, a step makes one prediction. Null is the model's."""
    guidance_2: float | None = None
    """The guidance scale once a second transformer has taken over. Null follows `guidance`, or the model's.
    """
    prompt: str = "a red circle above a blue square"
    """The prompt that is timed."""
    negative_prompt: str | None = ""
    """The negative prompt. It is dropped if a step makes one prediction, or the model takes no text."""
    text_tokens: int = NULL
    """The most tokens of text that the prompt is encoded to. Null is the model's."""
    class_label: int = NULL
    """The class to draw, for a model that takes a class and no text. Null is the model's."""
    frames: int = NULL
    """The number of frames of a video. Null is the model's."""
    batch_size: Annotated[int, Search((1, 2, 4, 8, 16))] = 1
    """The number of samples of the prompt, over all ranks."""
    attention: Annotated[str, _BACKEND, _ATTENTION] = "auto"
    """The backend of self-attention. With `compile`, `auto` times them and takes the fastest."""
    decode: Annotated[bool, INCIDENTAL] = NULL
    """Whether to decode pictures. Null decodes with trained weights, `prompts` or `parallel.vae`."""
    vae_tile: Annotated[int | None, INCIDENTAL] = None
    """The side of a tile that the VAE decodes at once, in pixels. Null lets shardsweep choose."""


DiffusionConfig = PointConfig[DiffusionKeys]


def without_cfg(config: DiffusionConfig) -> str | None:
    """Return why a step makes only one prediction, or None if it makes one for each guidance branch."""
    if not config.model.cfg:
        return f"{config.model.name} has no classifier-free guidance"
    guidance, most = config.workload.guidance, config.model.unguided_up_to
    if guidance <= most:
        return f"workload.guidance={guidance:g} turns guidance off (it needs more than {most:g})"
    return None
