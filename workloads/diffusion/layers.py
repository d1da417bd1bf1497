"""This module holds the layers and helpers that several adapters share."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.embeddings import apply_rotary_emb, get_2d_sincos_pos_embed
from torch import Tensor, nn

from parallel.tensor import Column, Plan, Row
from parallel.uncompiled import Uncompiled
from workloads.diffusion import folding
from workloads.kernels.fused import (
    can_norm_and_rotate,
    fusing,
    is_short,
    linear_before_elementwise,
    norm_and_rotate,
    short_attention,
)

Rotation = tuple[Tensor, Tensor]  # cosines and sines: [token, head size], or one such for each sample


def split_attention(path: str) -> Plan:
    """Return the tensor plan of a diffusers attention module, with or without a stream for text."""
    columns = ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj")
    rows = ("to_out.0", "to_add_out")
    return {f"{path}.{name}": Column() if name in columns else Row() for name in columns + rows}


def split_mlp(path: str) -> Plan:
    return {f"{path}.net.0.proj": Column(), f"{path}.net.2": Row()}


def fuse_attention(path: str) -> dict[str, tuple[str, ...]]:
    return {
        f"{path}.to_qkv": ("to_q", "to_k", "to_v"),
        f"{path}.add_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    }


class SelfAttention:
    """This is a processor for diffusers' `Attention`.

    It counts heads by their size, as a tensor split has fewer.
    """

    def __init__(self, attend: Uncompiled, head_size: int) -> None:
        self.attend, self.head_size = attend, head_size

    def __call__(self, attn: Any, hidden_states: Tensor, **_: Any) -> Tensor:
        q, k, v = attn.to_qkv(hidden_states).unflatten(-1, (3, -1, self.head_size)).unbind(2)
        return attn.to_out[0](self.attend(q, k, v).flatten(2))


class JointAttention:
    """This processor attends over text and image together. A one-stream block passes them joined."""

    def __init__(self, attend: Uncompiled, head_size: int) -> None:
        self.attend, self.head_size = attend, head_size

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: None = None,
        image_rotary_emb: Rotation | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        streams, norms = [attn.to_qkv(hidden_states)], [attn.norm_q, attn.norm_k]
        if encoder_hidden_states is not None:
            streams.insert(0, attn.add_qkv(encoder_hidden_states))
            norms = [attn.norm_added_q, attn.norm_added_k, *norms]
        q, k, v = self._heads(streams, norms, image_rotary_emb)
        out = self.attend(q, k, v).flatten(2)
        if encoder_hidden_states is None:
            return out if getattr(attn, "pre_only", False) else attn.to_out[0](out)
        words, image = out.split([encoder_hidden_states.shape[1], hidden_states.shape[1]], dim=1)
        return attn.to_out[0](image), words if attn.to_add_out is None else attn.to_add_out(words)

    def _heads(self, streams: list[Tensor], norms: list[Any], rotation: Rotation | None) -> list[Tensor]:
        """Return q, k and v of all streams. `norms` has each stream's norm for q and for k, or Nones."""
        size = self.head_size
        streams = [qkv.unflatten(-1, (3, -1, size)) for qkv in streams]

        def joined(part: int, by_stream: list[Any]) -> Tensor:
            heads = [x[:, :, part] for x in streams]
            heads = [x if norm is None else norm(x) for x, norm in zip(heads, by_stream, strict=True)]
            return torch.cat(heads, dim=1) if len(heads) > 1 else heads[0]

        v = joined(2, [None] * len(streams))
        if rotation and rotation[0].ndim == 2 and norms[0] is not None and can_norm_and_rotate(v):
            gains = [norm.weight for norm in norms]
            return [*norm_and_rotate(streams, gains, *rotation, norms[0].eps).unbind(2), v]
        q, k = joined(0, norms[::2]), joined(1, norms[1::2])
        return [q, k, v] if rotation is None else [rotate(q, rotation), rotate(k, rotation), v]


class CrossAttention:
    """This processor takes the text's keys and values as `encoder_hidden_states`, since no step changes them.

    They are [batch, word, keys and values], or else they and the mask are what `folding.fold` returned.
    """

    def __init__(self, head_size: int) -> None:
        self.head_size = head_size

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None,
        rotary_emb: None = None,
    ) -> Tensor:
        if encoder_hidden_states.ndim == 4 and attention_mask is not None:
            return folding.attend(attn, hidden_states, encoder_hidden_states, attention_mask, self.head_size)
        if attn.norm_q is None:
            q = attn.to_q(hidden_states)
        else:
            q = attn.norm_q(linear_before_elementwise(attn.to_q, hidden_states))
        q = q.unflatten(-1, (-1, self.head_size))
        kv = encoder_hidden_states.unflatten(-1, (2, -1, self.head_size))
        if attention_mask is not None and fusing(q) and is_short(q, kv):
            return attn.to_out[0](short_attention(q, kv, attention_mask).flatten(2))
        k, v = kv.permute(2, 0, 3, 1, 4)
        out = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, attention_mask)
        return linear_before_elementwise(attn.to_out[0], out.transpose(1, 2).flatten(2))


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation
    if cos.ndim == 3:  # the samples become one long sequence
        return rotate(x.flatten(0, 1)[None], (cos.flatten(0, 1), sin.flatten(0, 1))).view(x.shape)
    return apply_rotary_emb(x, rotation, sequence_dim=1)


def sincos_positions(patch_embed: Any, rows: int, columns: int, device: torch.device) -> Tensor:
    """Return what diffusers' `PatchEmbed` adds to each token of a whole grid."""
    return get_2d_sincos_pos_embed(
        len(patch_embed.proj.weight),
        (rows, columns),
        base_size=patch_embed.base_size,
        interpolation_scale=patch_embed.interpolation_scale,
        device=device,
        output_type="pt",
    )


def embed_patches(convolution: Any, tokens: Tensor) -> Tensor:
    """Apply a patch convolution to any subset of the tokens, as the linear layer that it amounts to."""
    if not isinstance(convolution, nn.Conv2d | nn.Conv3d):  # a LoRA's wrapper: each token is a small picture
        patches = tokens.reshape(-1, *convolution.weight.shape[1:])
        return convolution(patches).reshape(*tokens.shape[:2], -1)
    return F.linear(tokens, convolution.weight.flatten(1), convolution.bias)


def channels_first(out: Tensor, patch_cells: int, channels: int) -> Tensor:
    """Reorder a head's output from (cell, channel) to (channel, cell), and drop any variance channels."""
    return out.unflatten(-1, (patch_cells, -1))[..., :channels].transpose(-1, -2).flatten(2)


def block_flops(tokens: int, width: int, mlp_width: int | None = None, gated: bool = False) -> int:
    """Count the operations of self-attention, its projections, and an MLP, by default 4 times as wide."""
    mlp_width = 4 * width if mlp_width is None else mlp_width
    return 2 * tokens * width * (4 * width + 2 * tokens + (3 if gated else 2) * mlp_width)
