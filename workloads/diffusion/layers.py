"""Pieces that several adapters share."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from parallel.opaque import Opaque


class SelfAttention:
    """A processor for diffusers' `Attention`. Heads are found by their size: tensor parallel leaves fewer."""

    def __init__(self, attend: Opaque, head_size: int) -> None:
        self.attend, self.head_size = attend, head_size

    def __call__(self, attn: Any, hidden_states: Tensor, **_: Any) -> Tensor:
        q, k, v = attn.to_qkv(hidden_states).unflatten(-1, (3, -1, self.head_size)).unbind(2)
        return attn.to_out[0](self.attend(q, k, v).flatten(2))


class CrossAttention:
    """Takes the text's keys and values ready-made, as `encoder_hidden_states`: no step changes them."""

    def __init__(self, head_size: int) -> None:
        self.head_size = head_size

    def __call__(
        self, attn: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, attention_mask: Tensor | None
    ) -> Tensor:
        q = attn.to_q(hidden_states).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
        k, v = encoder_hidden_states.unflatten(-1, (2, -1, self.head_size)).permute(2, 0, 3, 1, 4)
        out = F.scaled_dot_product_attention(q, k, v, attention_mask)
        return attn.to_out[0](out.transpose(1, 2).flatten(2))


def embed_patches(convolution: Any, tokens: Tensor) -> Tensor:
    """A convolution whose stride is its size is a linear layer over tokens, and so takes any subset."""
    return F.linear(tokens, convolution.weight.flatten(1), convolution.bias)


def channels_first(out: Tensor, patch_cells: int, channels: int) -> Tensor:
    """From a head's (cell, channel) order to the tokens' (channel, cell), less any variance channels."""
    return out.unflatten(-1, (patch_cells, -1))[..., :channels].transpose(-1, -2).flatten(2)
