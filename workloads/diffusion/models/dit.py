"""This module adapts DiT, which has self-attention only and is conditioned on an ImageNet class."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from diffusers import DiTTransformer2DModel
from torch import Tensor

from parallel.tensor import Plan, Row
from workloads.diffusion import layers
from workloads.diffusion.adapter import Adapter, NewAttention, Tensors
from workloads.diffusion.keys import DiffusionConfig


class DiT(Adapter):
    net: DiTTransformer2DModel

    tensor_plan: ClassVar[Plan] = {
        **layers.split_attention("attn1"),
        **layers.split_mlp("ff"),
        "norm1.linear": Row(whole_input=True),
    }
    fused: ClassVar = layers.fuse_attention("attn1")
    shifted_latent = False

    prompt_arguments: ClassVar = {"class_labels": "label"}

    @classmethod
    def rearrange(cls, net: Any) -> None:
        # The head uses the first block's embedder, and under PipeFusion it is on another stage.
        net.head_embedder = net.transformer_blocks[0].norm1.emb

    @classmethod
    def stand_in(cls, config: DiffusionConfig) -> Tensors:
        no_class = config.model.transformer["num_embeds_ada_norm"]
        return {"label": torch.tensor([no_class, config.workload.class_label])}

    def attach(self, block: Any, new_attention: NewAttention) -> None:
        block.attn1.set_processor(layers.SelfAttention(new_attention(), self.net.config.attention_head_dim))

    def positions(self, image_ids: Tensor, text: range) -> Tensor:
        whole = layers.sincos_positions(self.net.pos_embed, self.rows, self.columns, self.device)
        return whole[image_ids].to(self.dtype)

    def flops(self, prompt: Tensors) -> int:
        return int(self.net.config.num_layers * layers.block_flops(self.rows * self.columns, self.width))

    def own_forward(self, net: Any, latent: Tensor, timestep: Tensor, prompt: Tensors) -> Tensor:
        return net(latent, timestep, prompt["label"]).sample

    def condition(self, prompt: Tensors) -> Tensors:
        return dict(prompt)

    def modulate(self, context: Tensors, timestep: Tensor) -> Tensors:
        return {"timestep": timestep.clone()}  # each block embeds it, and compiled ones want it aligned

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return layers.embed_patches(self.net.pos_embed.proj, tokens) + positions

    def block(
        self, index: int, hidden: Tensor, text: Tensor | None, positions: Tensor, context: Tensors
    ) -> tuple[Tensor, None]:
        return self.blocks[index](hidden, timestep=context["timestep"], class_labels=context["label"]), None

    def head(self, hidden: Tensor, context: Tensors) -> Tensor:
        net = self.net
        embedded = net.head_embedder(context["timestep"], context["label"], self.dtype)
        shift, scale = net.proj_out_1(F.silu(embedded))[:, None].chunk(2, dim=-1)
        out = net.proj_out_2(net.norm_out(hidden) * (1 + scale) + shift)
        return layers.channels_first(out, self.side**2, self.channels)
