"""This module implements a diffusion transformer over spectrogram patches, conditioned on time and text."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel.kernel import Attend
from workloads.audio_train.spec import AudioTrainSpec, token_grid

TEXT_TOKENS, TEXT_WIDTH, POOLED_WIDTH = 32, 768, 512
_TIME_FEATURES = 256


class AudioDiT(nn.Module):
    """This model predicts the velocity of the patches in `local`. `attend` attends over all ranks' patches.

    adaLN is not initialized to zero as usual, since most first gradients would then be zero and prove
    nothing.
    """

    def __init__(self, keys: AudioTrainSpec, attend: Attend, local: range, device: torch.device) -> None:
        super().__init__()
        width = keys.width
        self.patch_size = keys.patch_size
        self.local = local
        rows, columns = token_grid(keys)
        self.tokens = rows * columns
        ids = torch.arange(local.start, local.stop, device=device)
        by_axis = [_waves(ids // columns, width // 2), _waves(ids % columns, width - width // 2)]
        self.positions = torch.cat(by_axis, dim=-1)

        self.embed = nn.Linear(self.patch_size**2, width)
        self.time = nn.Sequential(nn.Linear(_TIME_FEATURES, width), nn.SiLU(), nn.Linear(width, width))
        self.pooled = nn.Linear(POOLED_WIDTH, width)
        self.blocks = nn.ModuleList(Block(width, keys.heads, attend) for _ in range(keys.depth))
        self.modulation = nn.Linear(width, 2 * width)
        self.head = nn.Linear(width, self.patch_size**2)

    def patches(self, spectrogram: Tensor) -> Tensor:
        """Cut [batch, 1, y, x] into patches, and return this rank's as [batch, token, cell]."""
        side = self.patch_size
        grid = spectrogram[:, 0].unfold(1, side, side).unfold(2, side, side)
        return grid.reshape(len(grid), self.tokens, -1)[:, self.local.start : self.local.stop]

    def forward(self, spectrogram: Tensor, t: Tensor, text: Tensor, pooled: Tensor) -> Tensor:
        x = self.embed(self.patches(spectrogram)) + self.positions
        condition = F.silu(self.time(_waves(1000 * t, _TIME_FEATURES)) + self.pooled(pooled))[:, None]
        for block in self.blocks:
            x = block(x, condition, text)
        velocity = self.head(_modulate(x, *self.modulation(condition).chunk(2, dim=-1)))
        return velocity.to(torch.float32, copy=True)  # FSDP warns of an output that is a view

    def flops(self) -> int:
        """Return the FLOPs of a sample's forward pass, without the few layers that run once a sample."""
        width, tokens = self.embed.out_features, self.tokens
        per_token = 14 * width**2 + 2 * width * (tokens + TEXT_TOKENS)
        block = tokens * per_token + TEXT_TOKENS * TEXT_WIDTH * 2 * width
        return 2 * (len(self.blocks) * block + 2 * tokens * self.patch_size**2 * width)


class Block(nn.Module):
    """This transformer block has two halves, which are compiled separately since `attend` communicates."""

    def __init__(self, width: int, heads: int, attend: Attend) -> None:
        super().__init__()
        self.heads, self.attend = heads, attend
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.qkv.weight.data *= 3  # with near-uniform attention, rounding would hide a broken exchange
        self.cross_q, self.cross_out = nn.Linear(width, width), nn.Linear(width, width)
        self.cross_kv = nn.Linear(TEXT_WIDTH, 2 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, condition: Tensor, text: Tensor) -> Tensor:
        shift, scale, *later = self.modulation(condition).chunk(6, dim=-1)
        qkv = self.before(x, shift, scale).unflatten(-1, (3, self.heads, -1))
        return self.after(x, self.attend(*qkv.unbind(2)).flatten(2), text, *later)

    def before(self, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        return self.qkv(_modulate(x, shift, scale))

    def after(self, x: Tensor, attended: Tensor, text: Tensor, *modulation: Tensor) -> Tensor:
        gate, mlp_shift, mlp_scale, mlp_gate = modulation
        x = x + gate * self.out(attended)
        q = self.cross_q(_normalize(x)).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        k, v = self.cross_kv(text).unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.cross_out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + mlp_gate * self.mlp(_modulate(x, mlp_shift, mlp_scale))


def _normalize(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6)


def _modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return _normalize(x) * (1 + scale) + shift


def _waves(x: Tensor, features: int) -> Tensor:
    """Return sines and cosines of `x`, at wavelengths from 2π to 10,000 times that."""
    index = torch.arange(features, device=x.device)
    frequencies = torch.exp(-math.log(10_000) * (index - index % 2) / features)
    return torch.sin(x[:, None] * frequencies + index % 2 * (math.pi / 2))
