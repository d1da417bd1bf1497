"""Runs each exported program under the working directory, in its own folder, on the same ranks.

Beside its pictures it leaves the last latent that its scheduler made, and how many bytes of transformer it
moved to its device.
"""

import contextlib
import functools
import os
import runpy
from pathlib import Path
from unittest.mock import patch

import diffusers
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

latents, moved = [], []


def record(step):
    @functools.wraps(step)
    def recorded(*args, **kwargs):
        latents.append((result := step(*args, **kwargs))[0])
        return result

    return recorded


def to(pipe, *args, move=diffusers.DiffusionPipeline.to, **kwargs):
    nets = [part for name, part in pipe.components.items() if name.startswith("transformer") and part]
    weights = torch.nn.ModuleList(nets).parameters()
    moved.append(sum((x.to_local() if isinstance(x, DTensor) else x).nbytes for x in weights))
    return move(pipe, *args, **kwargs)


assert os.environ["FROM_THE_ROW"] == "a b"
for name in ("FlowMatchEulerDiscrete", "UniPCMultistep", "DDIM"):
    kind = getattr(diffusers, f"{name}Scheduler")
    kind.step = record(kind.step)

dist.init_process_group("gloo")
with (
    patch.object(dist, "init_process_group"),
    patch.object(dist, "destroy_process_group"),
    # diffusers' own parallelism asks for an accelerator, and is given the CPU as one.
    patch("torch._C._get_accelerator", lambda *_: torch.device("cpu")),
    patch("torch.accelerator.device_count", lambda: 1),
    patch("diffusers.hooks.tensor_parallel._SUPPORTED_TP_DEVICES", ["cpu"]),
    patch.object(diffusers.DiffusionPipeline, "to", to),
):
    for program in sorted(Path.cwd().glob("*/generate.py")):
        with contextlib.chdir(program.parent):
            runpy.run_path(str(program), run_name="__main__")
            torch.save(latents[-1], f"latent{dist.get_rank()}.pt")
            Path(f"moved{dist.get_rank()}.txt").write_text(str(moved[-1]))
dist.destroy_process_group()
