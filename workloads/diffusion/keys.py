"""The diffusion workload's keys. docs/config.md and docs/models.md explain them."""

from typing import Annotated

from results.store.traits import Key, Kind, Match
from workloads.config import INCIDENTAL, NULL, PointConfig
from workloads.spec import WorkloadSpec

_ATTENTION = ("auto", "cudnn", "flash", "efficient", "head72")


class DiffusionKeys(WorkloadSpec):
    name: str = "diffusion"
    target: str = "workloads.diffusion.workload.Diffusion"
    height: int = NULL
    width: int = NULL
    steps: int = NULL
    guidance: float = NULL
    prompt: str = "a red circle above a blue square"
    negative_prompt: str | None = ""
    text_tokens: int = NULL
    class_label: int = NULL
    frames: int = NULL
    batch_size: int = 1
    attention: Annotated[str, Key(Kind.METHOD, Match.ALWAYS, affects_forecast=False), _ATTENTION] = (
        "auto"  # the backend of self-attention
    )
    decode: Annotated[bool, INCIDENTAL] = NULL  # null: only with the shipped weights


DiffusionConfig = PointConfig[DiffusionKeys]
