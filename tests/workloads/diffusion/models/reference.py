"""What diffusers' own pipelines give, as they are or with stale keys and values."""

import copy
from contextlib import ExitStack
from itertools import cycle
from unittest.mock import patch

import torch
import torch.nn.functional as F
from diffusers import FluxPipeline
from torch.overrides import TorchFunctionMode

from tests.workloads.diffusion.models.cases import LONG_PROMPT, SAVED, STEPS
from tests.workloads.diffusion.models.pipelines import PROMPT

_ARGUMENTS = {
    "flux": {"max_sequence_length": 7},
    "schnell": {"max_sequence_length": 256},
    "sd3": {"max_sequence_length": 7},  # after CLIP's 10
    "sd35": {"max_sequence_length": 3},
    "wan": {"max_sequence_length": 7, "num_frames": 5},
    "sigma": {"use_resolution_binning": False, "clean_caption": False},
    "wan22": {"max_sequence_length": 7, "num_frames": 5, "guidance_scale_2": 2.0},
    "wan22_5b": {"max_sequence_length": 7, "num_frames": 5},
    "qwen": {"true_cfg_scale": 3.0, "guidance_scale": None, "negative_prompt": ["", ""]},
    **{name: {"max_sequence_length": 7} for name in ("flux2", "klein", "klein_base")},
    "z_image": {"prompt": [LONG_PROMPT] * 2},
    "hunyuan": {"max_sequence_length": 40, "num_frames": 5},
}


def generate(name, pipeline, prompts=(PROMPT, PROMPT), **more):
    """The final latent, as the VAE would be given it before scaling, and the pixels from 0 to 1."""
    options = {"num_inference_steps": STEPS, "guidance_scale": 3.0, "output_type": "np", **more}
    if name == "dit":
        options |= {"class_labels": [3, 3]}
    else:
        options |= {"prompt": list(prompts), **copy.deepcopy(_ARGUMENTS[name])}  # Z-Image edits its list
        options |= {key: SAVED[name][f"workload.{key}"] for key in ("height", "width")}

    latents, step = [], pipeline.scheduler.step

    def recorded(*args, **kwargs):
        result = step(*args, **kwargs)
        latents.append(result[0])
        return result

    with patch.object(pipeline.scheduler, "step", recorded):
        pixels = pipeline(generator=torch.Generator().manual_seed(0), **options)[0]
    latent = latents[-1][:2]  # DiT steps both branches
    if latent.ndim == 3:
        sides = options["height"], options["width"], pipeline.vae_scale_factor
        latent = FluxPipeline._unpack_latents(latent, *sides)
    return latent, pixels


def generate_stale(name, pipeline, mode, parts, exact_steps):
    """`mode` is pipefusion, or one of patch parallel's."""
    rows = 10 if "workload.frames" in SAVED[name] else 5
    part_of_row = torch.cat(
        [torch.full_like(r, n) for n, r in enumerate(torch.arange(rows).tensor_split(parts))]
    )
    owner, text_first = part_of_row.repeat_interleave(3), name in ("flux", "flux2", "qwen")
    passes = 2 if name in ("wan", "wan22", "qwen") else 1  # their pipelines make one for each branch
    with ExitStack() as patches:
        for net in filter(None, [pipeline.transformer, getattr(pipeline, "transformer_2", None)]):
            turns = cycle([_Stale(net.forward, owner, mode, exact_steps, text_first) for _ in range(passes)])
            patches.enter_context(
                patch.object(net, "forward", lambda turns=turns, **x: next(turns).predict(x))
            )
        return generate(name, pipeline)[0]


class _Stale(TorchFunctionMode):
    """Runs the whole transformer once for each part, and keeps only that part's tokens of the result.

    In attention, every other token's keys and values are swapped for those that the part would have had.
    """

    def __init__(self, forward, owner, mode, exact_steps, text_first):
        super().__init__()
        self.forward, self.owner, self.mode = forward, owner, mode
        self.exact_left, self.text_first = exact_steps, text_first
        self.kept = {}

    def predict(self, inputs):
        self.exact_left -= 1
        self.text_tokens = inputs["encoder_hidden_states"].shape[1]
        if self.exact_left >= 0:
            return (self._pass(None, inputs),)
        self.last_step = dict(self.kept)
        outputs = [self._pass(part, inputs) for part in range(int(self.owner.max()) + 1)]
        owner = self.owner[:, None]
        if outputs[0].ndim > 3:  # a token is 2 × 2 cells
            owner = (
                owner.reshape(*outputs[0].shape[2:-2], 5, 3).repeat_interleave(2, -1).repeat_interleave(2, -2)
            )
        return (sum(out * (owner == part) for part, out in enumerate(outputs)),)

    def _pass(self, part, inputs):
        self.part, self.layer = part, 0
        with self:
            return self.forward(**inputs)[0]

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is not F.scaled_dot_product_attention:
            return function(*args, **kwargs)
        q, k, v = args[:3] or (kwargs[key] for key in ("query", "key", "value"))
        if q.shape[2] == k.shape[2] != self.text_tokens:  # the image's own
            self.layer += 1
            k, v = self._seen(torch.stack([k, v]))
        return function(q, k, v, kwargs.get("attn_mask"))

    def _seen(self, fresh):
        if self.part is None:
            self.kept[self.layer] = fresh
            return fresh
        # PipeFusion's text advances with the first patch. Under patch parallel each band has its own.
        text = torch.full([fresh.shape[3] - len(self.owner)], 0 if self.mode == "pipefusion" else self.part)
        own = (torch.cat([text, self.owner] if self.text_first else [self.owner, text]) == self.part)[:, None]
        if self.mode != "no_sync":
            self.kept[self.layer] = torch.where(own, fresh, self.kept[self.layer])
        return torch.where(
            own, fresh, (self.kept if self.mode == "pipefusion" else self.last_step)[self.layer]
        )
