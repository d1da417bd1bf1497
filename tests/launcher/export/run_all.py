"""Runs each exported program under the working directory, in its own folder, on the same ranks.

Beside its pictures it leaves the last latent that its scheduler made.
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

latents = []


def record(step):
    @functools.wraps(step)
    def recorded(*args, **kwargs):
        latents.append((result := step(*args, **kwargs))[0])
        return result

    return recorded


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
):
    for program in sorted(Path.cwd().glob("*/generate.py")):
        with contextlib.chdir(program.parent):
            runpy.run_path(str(program), run_name="__main__")
            torch.save(latents[-1], f"latent{dist.get_rank()}.pt")
dist.destroy_process_group()
