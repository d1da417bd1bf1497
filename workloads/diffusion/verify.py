"""This module compares the diffusion workload on one rank with diffusers itself, in this process."""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor

from parallel.layout import Layout
from parallel.mesh import Mesh
from results.store.records import one_line
from workloads import memory
from workloads.base import LoneRank, Shelf
from workloads.diffusion import call, experts
from workloads.diffusion.adapter import Adapter, Tensors
from workloads.diffusion.keys import DiffusionConfig
from workloads.diffusion.loading import checkpoint, parts, text_encoders, weights
from workloads.diffusion.workload import Diffusion
from workloads.spec import BadInput, locate


class Finding(NamedTuple):
    """A Finding is the relative error between one of our outputs and diffusers' result."""

    tensor: str  # which of the workload's outputs was compared
    against: str
    error: float


@torch.no_grad()
def verify(config: DiffusionConfig) -> Finding:
    """Run our code and then diffusers', and return the error. The device never holds both models at once."""
    on_gpu = config.device != "cpu" and torch.cuda.is_available()
    device, dtype = torch.device("cuda" if on_gpu else "cpu"), getattr(torch, config.dtype)
    no_group: Any = None
    rank = LoneRank(0, 1, device, dtype, Mesh(Layout(), device.type), no_group, Shelf(), Path())
    workload: Diffusion = locate(config.workload.target)(config, rank)
    denoiser, model = workload.denoiser, workload.model
    if config.model.checkpoint is None:
        denoiser.schedule(steps=1, exact_steps=1)
    workload.run()
    ours = workload.result
    prompt, sampler = denoiser.prompt, denoiser.sampler
    sampler.start()
    latent = model.to_latent(sampler.model_input(0, 0)).to(dtype)
    model.net.to("meta")  # the adapter still has to cut diffusers' result into tokens
    del workload, denoiser, rank
    memory.release()

    if config.model.checkpoint is None:
        theirs = _predictions(model, latent, sampler.timesteps[:1], prompt)
        forward = f"{type(model.net).__name__}'s forward pass"
        return Finding("first_step", forward, _error(ours["first_step"].flatten(0, 1), theirs))
    final = _final_latent(model)[: len(latent)]  # DiT's pipeline steps both branches
    packed = final.ndim == 3
    error = _error(model.to_tokens(ours["output"]) if packed else ours["output"], final)
    return Finding("output", config.model.pipelines[0], error)


def _predictions(model: Adapter, latent: Tensor, timestep: Tensor, prompt: Tensors) -> Tensor:
    """Return diffusers' predictions. Each branch and sample runs alone, so it sees none of our padding."""
    net = weights.load_whole(model.config.model, model.device, model.dtype).to(model.device)
    rows = []
    for row in range(len(next(iter(prompt.values())))):
        single = {name: x[row : row + 1] for name, x in prompt.items()}
        try:
            prediction = model.own_forward(net, latent[row % len(latent), None], timestep, single)
        except (TypeError, KeyError, AttributeError, ValueError, RuntimeError) as error:
            raise BadInput(
                f"{type(model).__name__}.own_forward cannot call {type(net).__name__} "
                f"({one_line(repr(error), 120)}); define it, or give model.checkpoint or another size"
            ) from None
        rows.append(model.to_tokens(prediction[:, : latent.shape[1]]))  # any further channels are a variance
    return torch.cat(rows)


def _final_latent(model: Adapter) -> Tensor:
    """Run diffusers' pipeline, and return the last latent that its scheduler gave.

    The pipeline's result will not do, because a pipeline may unpack or unscale it.
    """
    config, folder = model.config, checkpoint.folder(model.config.model)
    tokenizer = folder / "tokenizer/tokenizer_config.json"
    arguments = call.arguments(config, json.loads(tokenizer.read_bytes()) if tokenizer.is_file() else {})
    pipe = _pipeline(model, folder)
    latents: list[Tensor] = []
    step = pipe.scheduler.step

    @functools.wraps(step)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        latents[:] = [result[0]]
        return result

    pipe.scheduler.step = recorded
    pipe.set_progress_bar_config(disable=True)
    pipe(**arguments, generator=torch.Generator().manual_seed(config.seed), output_type="latent")
    return latents[0]


def _pipeline(adapter: Adapter, folder: Path) -> Any:
    model, device, dtype = adapter.config.model, adapter.device, adapter.dtype
    given: dict[str, Any] = {part: None for part, kind in checkpoint.components(model).items() if not kind}
    given["scheduler"] = weights.build(model.scheduler)
    if model.transformer_from or model.lora:  # only our loader reads these without PEFT or the hub
        given["transformer"] = weights.load_whole(model, device, dtype)
        encoders = text_encoders.load(model, device, dtype).components
        given |= {part: encoder for part, encoder in encoders.items() if part.startswith("text_encoder")}
    if model.lora_2:
        given[experts.SECOND] = weights.load_whole(model, device, dtype, experts.SECOND)
    variant = parts.whole_weights(folder / "vae").variant
    kind = getattr(diffusers, model.pipelines[0])
    return kind.from_pretrained(folder, dtype=dtype, variant=variant, **given).to(device)


def _error(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return float("inf")
    return float((ours.double() - theirs.double()).norm() / theirs.double().norm())
