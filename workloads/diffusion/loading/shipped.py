"""This module finds the trained weights that ship with `pixart_mini`."""

import json
from functools import cache
from pathlib import Path

from safetensors import safe_open

from workloads.config import ModelSpec
from workloads.spec import Config

NAME = "scenes"
FOLDER = Path(__file__).parents[1] / "scenes"
PARTS = ("transformer", "vae")
FILE = "diffusion_pytorch_model.safetensors"


def fit(model: ModelSpec) -> bool:
    """Return whether `model` has the architecture that the shipped weights were trained for."""
    return all(model[part] == _trained_config(part) for part in PARTS)


@cache
def _trained_config(part: str) -> Config:
    with safe_open(FOLDER / part / FILE, "numpy") as file:
        return dict(json.loads(file.metadata()["config"]))
