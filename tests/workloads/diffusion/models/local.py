"""The diffusion workload in this process, as one rank of a layout."""

from functools import cache
from types import SimpleNamespace

import torch

from launcher.config.compose import Composer
from launcher.config.grids import read_request
from launcher.planning.plan import make_plan
from parallel.layout import Layout
from parallel.mesh import Mesh
from tests.workloads.diffusion.models import cases
from workloads import registry
from workloads.base import LoneRank, Shelf
from workloads.diffusion.spec import DiffusionSpec
from workloads.diffusion.workload import Diffusion

_composer = cache(Composer)  # it keeps what it has composed, which is most of the time that a plan takes


def config_of(*overrides):
    request = read_request(_composer(), ["device=cpu", *overrides], multirun=True)
    return registry.config_of(make_plan(_composer(), request).points[0])


def rank_of(config, device="cpu", directory=None, **places):
    """`places` gives an axis its (rank, size). Such a rank can load weights, but has no peers."""
    mesh = Mesh(Layout(), "cpu")
    if directory:
        directory.mkdir(parents=True, exist_ok=True)
    for axis, (rank, size) in places.items():
        setattr(mesh, axis, SimpleNamespace(rank=rank, size=size))
    return LoneRank(
        0, 1, torch.device(device), getattr(torch, config["dtype"]), mesh, None, Shelf(), directory
    )


def prepared(saved, name, *overrides):
    """The config of a saved pipeline's case, once the launcher has checked its files."""
    case = cases.saved(saved.root, name) | {"dtype": "float32", "workload.steps": cases.STEPS}
    config = config_of(
        *(f"{key}={value!r}" for key, value in case.items() if key != "model"),
        f"model={case['model']}",
        *overrides,
    )
    DiffusionSpec.fetch(config)
    return config


def output_of(config, rank=None):
    workload = Diffusion(config, rank or rank_of(config))
    workload.run()
    return workload.result["output"]
