"""Our adapters, with their sizes and prompt taken from the arguments of diffusers' `forward`."""

from typing import Any, ClassVar

import diffusers
import torch
from torch import Tensor

from workloads.deploy.calls import Arguments
from workloads.diffusion.adapter import Adapter, Tensors
from workloads.diffusion.layers import Rotation
from workloads.diffusion.models.dit import DiT
from workloads.diffusion.models.flux import Flux
from workloads.diffusion.models.pixart import PixArt
from workloads.diffusion.models.sd3 import SD3
from workloads.diffusion.models.wan import Wan
from workloads.spec import BadInput


class Served(Adapter):
    """An adapter for latents of one shape. It has no sweep's config, so only its timed methods work."""

    # From `forward`'s arguments to the names that `condition` reads.
    prompt_names: ClassVar[dict[str, str]]
    also_read: ClassVar[tuple[str, ...]] = ()
    lora_scale_in: ClassVar[str] = ""  # the argument whose "scale" is the LoRAs'
    batches_branches: ClassVar[bool] = True  # whether its pipelines put both CFG branches in one batch

    def __init__(self, net: Any, shape: torch.Size, device: torch.device, dtype: torch.dtype) -> None:
        self._hold(net, device, dtype)
        size = net.config.patch_size
        self.shape, self.side = shape, size if isinstance(size, int) else size[-1]
        self.rows, self.columns = self._grid()
        self._positions: Any = None

    @classmethod
    def fits(cls, net: Any, pipe: Any) -> bool:
        """Whether the adapter covers this variant of the model."""
        return True

    @property
    def channels(self) -> int:
        return int(self.net.config.out_channels or self.net.config.in_channels)

    def _grid(self) -> tuple[int, int]:
        height, width = self.shape[-2:]
        if height % self.side or width % self.side:
            raise BadInput(f"a latent of {height} × {width} is not made of whole patches of {self.side}")
        return self.shape[2:-1].numel() // self.side, width // self.side

    def prompt(self, given: Arguments) -> Tensors:
        """The whole batch's inputs to `condition`."""
        return {ours: given[name] for name, ours in self.prompt_names.items() if given.get(name) is not None}

    def locate(self, image_ids: Tensor, text: range, given: Arguments) -> Any:
        """As `positions`, which some pipelines decide."""
        if self._positions is None:
            self._positions = self.positions(image_ids, text)
        return self._positions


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


class _Flux(Served, Flux):
    """Its pipelines pack the latent into tokens themselves, and say where each lies."""

    prompt_names: ClassVar = _SD3.prompt_names | {"guidance": "guidance"}
    also_read = ("img_ids", "txt_ids")
    lora_scale_in = "joint_attention_kwargs"
    batches_branches = False

    def _grid(self) -> tuple[int, int]:
        return self.shape[1], 1

    def locate(self, image_ids: Tensor, text: range, given: Arguments) -> Rotation:
        words, image = (ids[0] if ids.ndim == 3 else ids for ids in (given["txt_ids"], given["img_ids"]))
        return self.net.pos_embed(torch.cat([words[text.start : text.stop], image[image_ids]]))

    def modulate(self, context: Tensors, timestep: Tensor) -> Tensors:
        return self._modulate(context, timestep.to(self.dtype))

    def to_tokens(self, latent: Tensor) -> Tensor:
        return latent

    def to_latent(self, tokens: Tensor) -> Tensor:
        return tokens


class _Wan(Served, Wan):
    prompt_names: ClassVar = {"encoder_hidden_states": "words"}
    lora_scale_in = "attention_kwargs"
    batches_branches = False

    @classmethod
    def fits(cls, net: Any, pipe: Any) -> bool:
        """Not those that attend to an image's embedding, or have a timestep for each token."""
        unusual = net.config.added_kv_proj_dim or net.config.image_dim or pipe.config.get("expand_timesteps")
        return not unusual and tuple(net.config.patch_size[:2]) == (1, net.config.patch_size[2])

    def _latent_shape(self, batch_size: int) -> tuple[int, ...]:
        return batch_size, self.channels, *self.shape[2:]


_ADAPTERS: dict[type, type[Served]] = {
    diffusers.PixArtTransformer2DModel: _PixArt,
    diffusers.DiTTransformer2DModel: _DiT,
    diffusers.SD3Transformer2DModel: _SD3,
    diffusers.FluxTransformer2DModel: _Flux,
    diffusers.WanTransformer3DModel: _Wan,
}


def adapter_for(net: Any, pipe: Any) -> type[Served] | None:
    """A subclass has none: an adapter would pass over its `forward`."""
    adapter = _ADAPTERS.get(type(net))
    return adapter if adapter and adapter.fits(net, pipe) else None
