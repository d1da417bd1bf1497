"""This module computes cross-attention to a few words as two narrow matrix products.

The query's projection is folded into the keys, and the output's into the values, once in a generation. Each
product is then heads × words wide, where the projections were heads × head size.
"""

from typing import Any

import torch
from torch import Tensor, nn

from parallel.tensor import completed, own_part


def pays(attn: Any, words: int, head_size: int) -> bool:
    """Return whether folding is possible for this attention, and faster for so many words."""
    plain = all(isinstance(own_part(layer), nn.Linear) for layer in (attn.to_q, attn.to_out[0]))
    return plain and attn.norm_q is None and 2 * words <= head_size


def fold(attn: Any, kv: Tensor, mask: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
    """Fold the projections into [batch, word, keys and values], and the query's bias into the mask's.

    Return [(keys, values), batch, head × word, width], and each score's bias as [batch, 1, head, word].
    """
    k, v = kv.unflatten(-1, (2, -1, head_size)).unbind(2)
    heads = -1, head_size
    keys = torch.einsum("bths,hsw->bhtw", k, attn.to_q.weight.unflatten(0, heads))
    values = torch.einsum("bths,whs->bhtw", v, attn.to_out[0].weight.unflatten(1, heads))
    bias = mask.float().expand(-1, 1, k.shape[2], -1)
    if attn.to_q.bias is not None:
        bias = bias + (k.float() * attn.to_q.bias.view(heads)).sum(-1).mT[:, None] * head_size**-0.5
    return torch.stack([keys, values]).flatten(2, 3), bias.contiguous()


def attend(attn: Any, x: Tensor, folded: Tensor, bias: Tensor, head_size: int) -> Tensor:
    keys, values = folded
    # As in a fused attention, the scores are not rounded to 16 bits. Only a GPU's product can do that.
    scores = torch.bmm(x, keys.mT, torch.float32) if x.is_cuda and x.itemsize == 2 else x @ keys.mT
    weights = (scores.unflatten(-1, bias.shape[2:]) * head_size**-0.5 + bias).softmax(-1)
    out = weights.to(x.dtype).flatten(2) @ values
    out_bias = own_part(attn.to_out[0]).bias
    return completed(attn.to_out[0], out if out_bias is None else out + out_bias)
