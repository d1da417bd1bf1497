"""FLUX.1 dev and schnell: two-stream blocks, then one-stream blocks. Guidance is an input, not a branch."""

from typing import Any, ClassVar

import numpy as np
import torch
from diffusers import FluxTransformer2DModel
from torch import Tensor, nn

from parallel.tensor import Column, Plan, Row, side_by_side
from workloads.diffusion.adapter import NewAttention, Tensors
from workloads.diffusion.joint import Joint
from workloads.diffusion.keys import DiffusionConfig
from workloads.diffusion.layers import JointAttention, Rotation, block_flops
from workloads.kernels.fused import linear_gelu


class Flux(Joint):
    net: FluxTransformer2DModel

    block_lists = ("transformer_blocks", "single_transformer_blocks")
    tensor_plan: ClassVar[Plan] = {
        **Joint.tensor_plan,
        "norm.linear": Row(whole_input=True),
        "proj_mlp": Column(),
        "proj_out": Row(parts=(1, 4)),  # it takes the attention's output and the MLP's, side by side
    }

    @classmethod
    def rearrange(cls, net: Any) -> None:
        net.single_transformer_blocks = nn.ModuleList(map(_OneStream, net.single_transformer_blocks))

    @classmethod
    def encode(cls, pipeline: Any, config: DiffusionConfig) -> Tensors:
        prompt, length = config.workload.prompt, config.workload.text_tokens
        words, pooled, _ = pipeline.encode_prompt(prompt, max_sequence_length=length)
        return {"words": words, "pooled": pooled}

    def attach(self, block: Any, new_attention: NewAttention) -> None:
        block.attn.set_processor(JointAttention(new_attention(), self.net.config.attention_head_dim))

    def positions(self, image_ids: Tensor, text: range) -> Rotation:
        # Every text token lies at the origin.
        ids = torch.cat([image_ids.new_zeros(len(text)), image_ids])
        return self.net.pos_embed(torch.stack([0 * ids, ids // self.columns, ids % self.columns], dim=1))

    def constants(self) -> Tensors:
        return {"guidance": torch.tensor([float(self.config.workload.guidance)])}

    def schedule(self) -> dict[str, Any]:
        if self.config.model.scheduler.get("use_flow_sigmas"):
            return super().schedule()
        steps = self.config.workload.steps
        return super().schedule() | {"sigmas": np.linspace(1, 1 / steps, steps)}

    def flops(self, prompt: Tensors) -> int:
        blocks = self.net.config.num_layers + self.net.config.num_single_layers
        return int(
            blocks * block_flops(self.rows * self.columns + self.joint_text_tokens(prompt), self.width)
        )

    def modulate(self, context: Tensors, timestep: Tensor) -> Tensors:
        # diffusers' pipeline divides and its model multiplies, each rounding to the model's dtype.
        return self._modulate(context, timestep.to(self.dtype) / 1000)

    def _modulate(self, context: Tensors, fraction: Tensor) -> Tensors:
        inputs = [fraction * 1000]
        if self.net.config.guidance_embeds:
            inputs.append(context["guidance"] * 1000)
        return {"time": self.net.time_text_embed(*inputs, context["pooled"])}

    def embed(self, tokens: Tensor, positions: Rotation) -> Tensor:
        return self.net.x_embedder(tokens)

    def block(
        self, index: int, hidden: Tensor, text: Tensor | None, positions: Rotation, context: Tensors
    ) -> tuple[Tensor, Tensor | None]:
        text, hidden = self.blocks[index](hidden, text, context["time"], positions)
        return hidden, text

    def head(self, hidden: Tensor, context: Tensors) -> Tensor:
        return self.net.proj_out(self.net.norm_out(hidden, context["time"]))


class _OneStream(nn.Module):
    """A one-stream block's layers. diffusers' forward copies the MLP's wide output next to attention's."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.norm, self.attn, self.proj_mlp, self.proj_out = (
            block.norm,
            block.attn,
            block.proj_mlp,
            block.proj_out,
        )

    def forward(
        self, hidden: Tensor, text: Tensor, time: Tensor, rotation: Rotation
    ) -> tuple[Tensor, Tensor]:
        both = torch.cat([text, hidden], dim=1)
        normed, gate = self.norm(both, emb=time)
        branches = self.attn(normed, image_rotary_emb=rotation), linear_gelu(self.proj_mlp, normed)
        both = both + gate[:, None] * side_by_side(self.proj_out, *branches)
        if both.dtype == torch.float16:
            both = both.clip(-65504, 65504)
        return both[:, : text.shape[1]], both[:, text.shape[1] :]
