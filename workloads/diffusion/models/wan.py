"""This module adapts Wan2.1 and Wan2.2 text-to-video, which attend over all frames and then to the text."""

from typing import Any, ClassVar

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor, nn

from parallel.tensor import Norm, Plan
from parallel.uncompiled import Uncompiled
from workloads.diffusion import layers
from workloads.diffusion.adapter import NewAttention, Tensors
from workloads.diffusion.keys import DiffusionConfig
from workloads.diffusion.layers import Rotation
from workloads.diffusion.text import negative_prompt, stand_in_text
from workloads.diffusion.video import Video, unscale_channels
from workloads.kernels.fused import can_norm_and_rotate, linear_before_elementwise, norm_and_rotate


class Wan(Video):
    net: WanTransformer3DModel

    block_lists = ("blocks",)
    tensor_plan: ClassVar[Plan] = {
        **layers.split_attention("attn1"),
        **layers.split_attention("attn2"),
        **{f"attn{n}.norm_{x}": Norm() for n in "12" for x in "qk"},  # these span all heads
        **layers.split_mlp("ffn"),
    }
    fused: ClassVar = layers.fuse_attention("attn1")

    lora_scale_argument = "attention_kwargs"
    timestep_by_token = True
    replaces_processors = ("WanAttnProcessor",)

    @classmethod
    def encode(cls, pipeline: Any, config: DiffusionConfig) -> Tensors:
        prompt, length = config.workload.prompt, config.workload.text_tokens
        words, no_words = pipeline.encode_prompt(prompt, negative_prompt(config), max_sequence_length=length)
        return {"words": torch.cat([no_words, words])}

    @classmethod
    def stand_in(cls, config: DiffusionConfig) -> Tensors:
        return stand_in_text(config, config.model.transformer["text_dim"])

    def attach(self, block: Any, new_attention: NewAttention) -> None:
        block.attn1.set_processor(_SelfAttention(new_attention(), self.net.config.attention_head_dim))
        block.attn2.set_processor(_CrossAttention(self.net.config.attention_head_dim))

    def positions(self, image_ids: Tensor, text: range) -> Rotation:
        cos, sin = self.net.rope(torch.empty(self.latent_shape(1), device="meta"))  # it reads the shape only
        return cos[0, :, 0].to(self.device)[image_ids], sin[0, :, 0].to(self.device)[image_ids]

    def flops(self, prompt: Tensors) -> int:
        net, tokens, words = self.net.config, self.rows * self.columns, prompt["words"].shape[1]
        cross = 4 * tokens * self.width * (self.width + words)
        return int(net.num_layers * (layers.block_flops(tokens, self.width, net.ffn_dim) + cross))

    def unscale(self, vae: Any, latent: Tensor) -> Tensor:
        return unscale_channels(vae, latent)

    @classmethod
    def fits(cls, net: Any) -> bool:
        """Return False for the variants that attend to an image's embedding, which this adapter lacks."""
        unusual = net.config.added_kv_proj_dim or net.config.image_dim
        return not unusual and tuple(net.config.patch_size[:2]) == (1, net.config.patch_size[2])

    def condition(self, prompt: Tensors) -> Tensors:
        return {"words": self.net.condition_embedder.text_embedder(prompt["words"])}

    def modulate(self, context: Tensors, timestep: Tensor) -> Tensors:
        embedder = self.net.condition_embedder
        waves = embedder.timesteps_proj(timestep.flatten()).unflatten(0, timestep.shape)
        waves = waves.to(embedder.time_embedder.linear_1.weight.dtype)
        time = embedder.time_embedder(waves).to(self.dtype)  # from float32, unless the user has cast it
        blocks = embedder.time_proj(embedder.act_fn(time)).unflatten(-1, (6, -1))
        return {"head": time.view(len(time), -1, 1, self.width), "blocks": blocks}

    def embed(self, tokens: Tensor, positions: Rotation) -> Tensor:
        return layers.embed_patches(self.net.patch_embedding, tokens)

    def block(
        self, index: int, hidden: Tensor, text: Tensor | None, positions: Rotation, context: Tensors
    ) -> tuple[Tensor, None]:
        return self.blocks[index](hidden, context["words"], context["blocks"], positions), None

    def head(self, hidden: Tensor, context: Tensors) -> Tensor:
        net = self.net
        shift, scale = (net.scale_shift_table + context["head"]).unbind(2)
        out = net.proj_out((net.norm_out(hidden.float()) * (1 + scale) + shift).to(self.dtype))
        return layers.channels_first(out, self.side**2, self.channels)


class _CrossAttention(layers.CrossAttention):
    """This processor projects the text's keys and values at every step.

    Beside a video's tokens that is a thousandth of the work, whereas keeping them for every block would take
    almost a gigabyte in the 14B model.
    """

    def __call__(self, attn: Any, hidden: Tensor, words: Tensor, mask: None, rotation: None) -> Tensor:  # type: ignore[override]
        keys_and_values = torch.cat([attn.norm_k(attn.to_k(words)), attn.to_v(words)], dim=-1)
        return super().__call__(attn, hidden, keys_and_values, mask)


class _SelfAttention:
    """This processor is Wan's self-attention, which norms queries and keys across heads and rotates them."""

    def __init__(self, attend: Uncompiled, head_size: int) -> None:
        self.attend, self.head_size = attend, head_size

    def __call__(self, attn: Any, hidden: Tensor, text: None, mask: None, rotation: Rotation) -> Tensor:
        qkv = attn.to_qkv(hidden).unflatten(-1, (3, -1, self.head_size))
        q, k, v = qkv.unbind(2)
        whole = type(attn.norm_q) is nn.RMSNorm  # under tensor parallel, the norm sums over the ranks
        if whole and can_norm_and_rotate(qkv):
            gains = [attn.norm_q.weight, attn.norm_k.weight]
            q, k = norm_and_rotate([qkv], gains, *rotation, attn.norm_q.eps).unbind(2)
        else:
            q = layers.rotate(attn.norm_q(q.flatten(2)).view(q.shape), rotation)
            k = layers.rotate(attn.norm_k(k.flatten(2)).view(k.shape), rotation)
        return linear_before_elementwise(attn.to_out[0], self.attend(q, k, v).flatten(2))
