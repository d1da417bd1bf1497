"""The diffusion workload in this process, as one rank of a layout."""

from types import SimpleNamespace

import torch

from parallel.layout import Layout
from parallel.mesh import Mesh
from tests.support import plan
from workloads.base import Rank, Shelf


def config_of(*overrides):
    return plan("device=cpu", *overrides).points[0].config


def rank_of(config, device="cpu", directory=None, **places):
    """`places` gives an axis its (rank, size). Such a rank can load weights, but has no peers."""
    mesh = Mesh(Layout(), "cpu")
    for axis, (rank, size) in places.items():
        setattr(mesh, axis, SimpleNamespace(rank=rank, size=size))
    return Rank(0, 1, torch.device(device), getattr(torch, config["dtype"]), mesh, None, Shelf(), directory)
