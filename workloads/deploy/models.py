"""How each of our adapters reads the calls that diffusers' pipelines make of its transformer."""

from collections.abc import Callable
from typing import Any, ClassVar

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor

from workloads.deploy.calls import Arguments
from workloads.deploy.served import Served
from workloads.diffusion import geometry
from workloads.diffusion.adapter import Tensors
from workloads.diffusion.layers import Rotation
from workloads.diffusion.models.dit import DiT
from workloads.diffusion.models.flux import Flux
from workloads.diffusion.models.flux2 import Flux2
from workloads.diffusion.models.hunyuan_video import HunyuanVideo
from workloads.diffusion.models.pixart import PixArt
from workloads.diffusion.models.qwen_image import QwenImage
from workloads.diffusion.models.sd3 import SD3
from workloads.diffusion.models.wan import Wan
from workloads.diffusion.models.z_image import MULTIPLE, ZImage
from workloads.diffusion.text import padded
from workloads.spec import BadInput

_TEXT_STEP = 32  # masked text is cut or padded to a multiple of this, as each length is compiled anew


class _PixArt(Served, PixArt):
    prompt_names: ClassVar = {"encoder_hidden_states": "words"}
    also_read = ("encoder_attention_mask", "added_cond_kwargs")

    def prompt(self, given: Arguments) -> Tensors:
        words, mask = given["encoder_hidden_states"], given.get("encoder_attention_mask")
        if mask is None:
            mask = words.new_ones(words.shape[:2])
        if mask.ndim != 2:
            raise BadInput(f"encoder_attention_mask must be [batch, token], not {list(mask.shape)}")
        # Padding goes, as in a sweep, but down to a power of two: each length is compiled anew.
        kept = mask.cpu() != 0
        used = int(kept.any(dim=0).nonzero().max()) + 1 if kept.any(dim=1).all() else mask.shape[1]
        length = max(16, 1 << (used - 1).bit_length())
        sizes = {name: x for name, x in (given.get("added_cond_kwargs") or {}).items() if x is not None}
        return {"words": words[:, :length], "mask": mask[:, :length], **sizes}


class _DiT(Served, DiT):
    prompt_names: ClassVar = {"class_labels": "label"}


class _SD3(Served, SD3):
    prompt_names: ClassVar = {"encoder_hidden_states": "words", "pooled_projections": "pooled"}
    also_read = ("skip_layers",)
    lora_scale_in = "joint_attention_kwargs"


class _Packed(Served):
    """For pipelines that pack the latent into tokens themselves, and give the timestep as a fraction."""

    batches_branches = False
    _modulate: Callable[[Tensors, Tensor], Tensors]

    def _grid(self) -> tuple[int, int]:
        return self.shape[1], 1

    def modulate(self, context: Tensors, timestep: Tensor) -> Tensors:
        return self._modulate(context, timestep.to(self.dtype))

    def to_tokens(self, latent: Tensor) -> Tensor:
        return latent

    def to_latent(self, tokens: Tensor) -> Tensor:
        return tokens


class _WithIds(_Packed):
    """They say where each token lies."""

    also_read = ("img_ids", "txt_ids")
    lora_scale_in = "joint_attention_kwargs"

    def locate(self, image_ids: Tensor, text: range, given: Arguments) -> Rotation:
        words, image = (ids[0] if ids.ndim == 3 else ids for ids in (given["txt_ids"], given["img_ids"]))
        return self.net.pos_embed(torch.cat([words[text.start : text.stop], image[image_ids]]))


class _Flux(_WithIds, Flux):
    prompt_names: ClassVar = _SD3.prompt_names | {"guidance": "guidance"}


class _Flux2(_WithIds, Flux2):
    prompt_names: ClassVar = {"encoder_hidden_states": "words", "guidance": "guidance"}


class _QwenImage(_Packed, QwenImage):
    prompt_names: ClassVar = {"encoder_hidden_states": "words", "encoder_hidden_states_mask": "mask"}
    also_read = ("img_shapes",)
    lora_scale_in = "attention_kwargs"

    @classmethod
    def fits(cls, net: Any) -> bool:
        return not any(map(net.config.get, geometry.QwenImage.unsupported))

    def prompt(self, given: Arguments) -> Tensors:
        return _in_steps(super().prompt(given))

    def locate(self, image_ids: Tensor, text: range, given: Arguments) -> Rotation:
        return self._rotation(given["img_shapes"], image_ids, text)


class _ZImage(Served, ZImage):
    """Its `forward` takes and gives lists, of one-frame videos and of captions."""

    step_names = ("x", "t")
    prompt_names: ClassVar = {"cap_feats": "words"}
    lora_scale_in = "joint_attention_kwargs"

    @classmethod
    def fits(cls, net: Any) -> bool:
        return net.config.siglip_feat_dim is None

    @classmethod
    def step_inputs(cls, given: Arguments) -> tuple[Tensor, Tensor]:
        latents = given["x"]
        if not all(
            isinstance(x, Tensor) and x.shape == latents[0].shape and x.shape[1] == 1 for x in latents
        ):
            raise BadInput("a parallel ZImageTransformer2DModel takes single pictures, all of one size")
        return torch.stack(list(latents))[:, :, 0], given["t"]

    @classmethod
    def returned(cls, prediction: Tensor) -> list[Tensor]:
        return list(prediction[:, :, None])

    def _patch_side(self) -> int:
        return geometry.ZImage.patch_side

    def prompt(self, given: Arguments) -> Tensors:
        return padded(given["cap_feats"], MULTIPLE)

    def modulate(self, context: Tensors, timestep: Tensor) -> Tensors:
        return self._modulate(timestep)


class _Frames(Served):
    lora_scale_in = "attention_kwargs"
    batches_branches = False

    def latent_shape(self, batch_size: int) -> tuple[int, ...]:
        return batch_size, self.channels, *self.shape[2:]


class _Wan(_Frames, Wan):
    prompt_names: ClassVar = {"encoder_hidden_states": "words"}
    timestep_by_token = True

    @classmethod
    def fits(cls, net: Any) -> bool:
        """Not those that attend to an image's embedding."""
        unusual = net.config.added_kv_proj_dim or net.config.image_dim
        return not unusual and tuple(net.config.patch_size[:2]) == (1, net.config.patch_size[2])


class _HunyuanVideo(_Frames, HunyuanVideo):
    prompt_names: ClassVar = _Flux.prompt_names | {"encoder_attention_mask": "mask"}

    @classmethod
    def fits(cls, net: Any) -> bool:
        return net.config.image_condition_type != "token_replace" and net.config.patch_size_t == 1

    def prompt(self, given: Arguments) -> Tensors:
        return _in_steps(super().prompt(given))

    def text_mask(self, prompt: Tensors) -> Tensor:
        """Its blocks only count the mask's ones."""
        mask = prompt["mask"]
        return torch.arange(mask.shape[1], device=mask.device) < mask.sum(1, keepdim=True)


def _in_steps(prompt: Tensors) -> Tensors:
    words = prompt["words"]
    mask = prompt.get("mask", words.new_ones(words.shape[:2])).bool()
    used = int((mask.any(0) * torch.arange(1, mask.shape[1] + 1, device=mask.device)).max())
    more = max(-(-used // _TEXT_STEP), 1) * _TEXT_STEP - mask.shape[1]  # below zero, `pad` cuts
    return prompt | {"words": F.pad(words, (0, 0, 0, more)), "mask": F.pad(mask, (0, more))}


_ADAPTERS: dict[type, type[Served]] = {
    diffusers.PixArtTransformer2DModel: _PixArt,
    diffusers.DiTTransformer2DModel: _DiT,
    diffusers.SD3Transformer2DModel: _SD3,
    diffusers.FluxTransformer2DModel: _Flux,
    diffusers.WanTransformer3DModel: _Wan,
    diffusers.Flux2Transformer2DModel: _Flux2,
    diffusers.QwenImageTransformer2DModel: _QwenImage,
    diffusers.ZImageTransformer2DModel: _ZImage,
    diffusers.HunyuanVideoTransformer3DModel: _HunyuanVideo,
}


def adapter_for(net: Any) -> type[Served] | None:
    """A subclass has none: an adapter would pass over its `forward`."""
    adapter = _ADAPTERS.get(type(net))
    return adapter if adapter and adapter.fits(net) else None
