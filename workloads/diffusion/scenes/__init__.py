"""The trained weights of `pixart_mini`, and what made them. docs/models.md describes the prompts."""

import json
from functools import cache
from pathlib import Path

from safetensors import safe_open

from workloads.spec import Config

NAME = "scenes"
FOLDER = Path(__file__).parent
PARTS = ("transformer", "vae")
FILE = "diffusion_pytorch_model.safetensors"


def fit(model: Config) -> bool:
    """Whether `model` is the architecture that was trained."""
    return all(model[part] == _trained_config(part) for part in PARTS)


@cache
def _trained_config(part: str) -> Config:
    with safe_open(FOLDER / part / FILE, "numpy") as file:
        return dict(json.loads(file.metadata()["config"]))
