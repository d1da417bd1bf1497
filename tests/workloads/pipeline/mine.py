"""A user's factories."""

import diffusers
import torch

from tests.workloads.diffusion.models import pipelines


def video():
    return pipelines.wan()


def image_to_image(device, dtype):
    parts = pipelines.flux(dev=True).components
    return diffusers.FluxImg2ImgPipeline(**parts).to(device, dtype)


def in_bfloat16():
    return pipelines.sigma().to(torch.bfloat16)


def raises():
    raise RuntimeError("no weights here")


def no_pipeline():
    return pipelines.image_vae()
