import torch

from tests.workloads.diffusion.models import pipelines


def make(dtype):
    torch.manual_seed(0)
    return pipelines.flux(True).to(dtype=dtype)
