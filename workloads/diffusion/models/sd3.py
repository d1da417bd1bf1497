"""This module adapts Stable Diffusion 3 and 3.5, whose last two-stream block returns no text."""

from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from diffusers import SD3Transformer2DModel
from torch import Tensor

from parallel.tensor import Plan
from workloads.diffusion import layers
from workloads.diffusion.adapter import NewAttention, Tensors
from workloads.diffusion.joint import Joint
from workloads.diffusion.keys import DiffusionConfig
from workloads.diffusion.text import negative_prompt


class SD3(Joint):
    net: SD3Transformer2DModel

    # Some blocks of SD3.5 medium have a second attention, over the image alone.
    tensor_plan: ClassVar[Plan] = {**Joint.tensor_plan, **layers.split_attention("attn2")}
    fused: ClassVar = Joint.fused | layers.fuse_attention("attn2")
    modulations = ("norm1.linear", "norm1_context.linear")
    modulates_at_once = True

    prompt_arguments: ClassVar = {"encoder_hidden_states": "words", "pooled_projections": "pooled"}
    other_arguments = ("skip_layers",)
    lora_scale_argument = "joint_attention_kwargs"
    replaces_processors = ("JointAttnProcessor2_0", "FusedJointAttnProcessor2_0")

    @classmethod
    def encode(cls, pipeline: Any, config: DiffusionConfig) -> Tensors:
        """Encode the prompts. CLIP's tokens come first, and T5's make up the rest."""
        prompt, length = config.workload.prompt, config.workload.text_tokens
        # With no T5 the pipeline puts zeros, and asks the transformer, which is not loaded, how wide.
        vars(pipeline)["transformer"] = SimpleNamespace(config=SimpleNamespace(**config.model.transformer))
        t5_length = max(length - pipeline.tokenizer_max_length, 1)
        words, no_words, pooled, no_pooled = pipeline.encode_prompt(
            prompt, None, None, negative_prompt=negative_prompt(config), max_sequence_length=t5_length
        )
        return {"words": torch.cat([no_words, words])[:, :length], "pooled": torch.cat([no_pooled, pooled])}

    def attach(self, block: Any, new_attention: NewAttention) -> None:
        head_size = self.net.config.attention_head_dim
        block.attn.set_processor(layers.JointAttention(new_attention(), head_size))
        if block.attn2 is not None:
            block.attn2.set_processor(layers.JointAttention(new_attention(with_text=False), head_size))

    def positions(self, image_ids: Tensor, text: range) -> Tensor:
        whole = self.net.pos_embed.cropped_pos_embed(self.rows * self.side, self.columns * self.side)
        return whole[0].to(self.device, self.dtype)[image_ids]

    def flops(self, prompt: Tensors) -> int:
        net, tokens, words = self.net.config, self.rows * self.columns, self.joint_text_tokens(prompt)
        joint = net.num_layers * layers.block_flops(tokens + words, self.width)
        dual = len(net.dual_attention_layers) * layers.block_flops(tokens, self.width, mlp_width=0)
        return int(joint + dual - 18 * words * self.width**2)  # the last block leaves the text unfinished

    def own_forward(self, net: Any, latent: Tensor, timestep: Tensor, prompt: Tensors) -> Tensor:
        return net(latent, prompt["words"], prompt["pooled"], timestep).sample

    def modulate(self, context: Tensors, timestep: Tensor) -> Tensors:
        return {"time": self.net.time_text_embed(timestep, context["pooled"])}

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return layers.embed_patches(self.net.pos_embed.proj, tokens) + positions

    def block(
        self, index: int, hidden: Tensor, text: Tensor | None, positions: Tensor, context: Tensors
    ) -> tuple[Tensor, Tensor | None]:
        text, hidden = self.blocks[index](hidden, text, context["time"])
        return hidden, text

    def head(self, hidden: Tensor, context: Tensors) -> Tensor:
        out = self.net.proj_out(self.net.norm_out(hidden, context["time"]))
        return layers.channels_first(out, self.side**2, self.channels)
