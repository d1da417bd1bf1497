"""This module adapts PixArt-alpha and PixArt-Sigma, whose blocks cross-attend to T5's text."""

from typing import Any, ClassVar

import torch
from diffusers import PixArtTransformer2DModel
from torch import Tensor

from parallel.tensor import Plan
from workloads.diffusion import folding, layers
from workloads.diffusion.adapter import Adapter, Arguments, NewAttention, Tensors
from workloads.diffusion.keys import DiffusionConfig
from workloads.diffusion.layers import CrossAttention, SelfAttention, channels_first, embed_patches
from workloads.diffusion.text import negative_prompt, stand_in_words
from workloads.spec import BadInput


class PixArt(Adapter):
    net: PixArtTransformer2DModel

    tensor_plan: ClassVar[Plan] = {
        **layers.split_attention("attn1"),
        **layers.split_attention("attn2"),
        **layers.split_mlp("ff"),
    }
    fused: ClassVar = layers.fuse_attention("attn1") | {"attn2.to_kv": ("to_k", "to_v")}
    modulates_at_once = True
    shifted_latent = False

    other_arguments = ("encoder_attention_mask", "added_cond_kwargs")

    @classmethod
    def encode(cls, pipeline: Any, config: DiffusionConfig) -> Tensors:
        prompt, length = config.workload.prompt, config.workload.text_tokens
        encoded = pipeline.encode_prompt(
            prompt, negative_prompt=negative_prompt(config), clean_caption=True, max_sequence_length=length
        )
        words, mask, no_words, no_mask = encoded
        return _without_padding(torch.cat([no_words, words]), torch.cat([no_mask, mask]))

    @classmethod
    def stand_in(cls, config: DiffusionConfig) -> Tensors:
        width = config.model.transformer["caption_channels"]
        prompt, length = config.workload.prompt, config.workload.text_tokens
        return _without_padding(*stand_in_words(prompt, length, width, negative_prompt(config)))

    def attach(self, block: Any, new_attention: NewAttention) -> None:
        block.attn1.set_processor(SelfAttention(new_attention(), self.net.config.attention_head_dim))
        block.attn2.set_processor(CrossAttention(self.net.config.attention_head_dim))

    def positions(self, image_ids: Tensor, text: range) -> Tensor:
        whole = layers.sincos_positions(self.net.pos_embed, self.rows, self.columns, self.device)
        return whole[image_ids].to(self.dtype)

    def constants(self) -> Tensors:
        height, width = self.config.workload.height, self.config.workload.width
        size = {"resolution": [[height, width]], "aspect_ratio": [[height / width]]}
        return {name: torch.tensor(value).to(self.dtype) for name, value in size.items()}

    def flops(self, prompt: Tensors) -> int:
        tokens, words = self.rows * self.columns, prompt["words"].shape[1]
        across = self.width // self.head_size * words if self._folds(words) else self.width + words
        block = layers.block_flops(tokens, self.width) + 4 * tokens * self.width * across
        return int(self.net.config.num_layers * block)

    def _folds(self, words: int) -> bool:
        """Return whether cross-attention's projections are folded into the keys and values of this text."""
        ours = type(self).__module__.startswith("workloads.")  # a user's subclass expects keys and values
        return ours and all(folding.pays(block.attn2, words, self.head_size) for block in self.modules)

    def read_prompt(self, given: Arguments) -> Tensors:
        words, mask = given["encoder_hidden_states"], given.get("encoder_attention_mask")
        if mask is None:
            mask = words.new_ones(words.shape[:2])
        if mask.ndim != 2:
            raise BadInput(f"encoder_attention_mask must be [batch, token], not {list(mask.shape)}")
        # Drop the padding, but only down to a power of two, because each length is compiled anew.
        kept = mask.cpu() != 0
        used = int(kept.any(dim=0).nonzero().max()) + 1 if kept.any(dim=1).all() else mask.shape[1]
        length = max(16, 1 << (used - 1).bit_length())
        sizes = {name: x for name, x in (given.get("added_cond_kwargs") or {}).items() if x is not None}
        return {"words": words[:, :length], "mask": mask[:, :length], **sizes}

    def own_forward(self, net: Any, latent: Tensor, timestep: Tensor, prompt: Tensors) -> Tensor:
        size = {name: prompt[name] for name in ("resolution", "aspect_ratio")}
        return net(latent, prompt["words"], timestep, size, encoder_attention_mask=prompt["mask"]).sample

    def condition(self, prompt: Tensors) -> Tensors:
        words = prompt["words"]
        if self.net.caption_projection is not None:
            words = self.net.caption_projection(words)
        mask = ((1 - prompt["mask"].to(self.dtype)) * -10000)[:, None, None]
        context = prompt | {"bias": mask}
        folds = self._folds(words.shape[1])
        for index, block in self.each_block():
            kv = block.attn2.to_kv(words)
            if folds:
                kv, context[f"bias{index}"] = folding.fold(block.attn2, kv, mask, self.head_size)
            context[f"kv{index}"] = kv
        return context

    def modulate(self, context: Tensors, timestep: Tensor) -> Tensors:
        size = {name: context.get(name) for name in ("resolution", "aspect_ratio")}
        blocks, head = self.net.adaln_single(timestep, size, len(timestep), self.dtype)
        return {"blocks": blocks, "head": head}

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return embed_patches(self.net.pos_embed.proj, tokens) + positions

    def block(
        self, index: int, hidden: Tensor, text: Tensor | None, positions: Tensor, context: Tensors
    ) -> tuple[Tensor, None]:
        return self.blocks[index](
            hidden,
            encoder_hidden_states=context[f"kv{index}"],
            encoder_attention_mask=context.get(f"bias{index}", context["bias"]),
            timestep=context["blocks"],
        ), None

    def head(self, hidden: Tensor, context: Tensors) -> Tensor:
        net = self.net
        shift, scale = (net.scale_shift_table + context["head"][:, None]).chunk(2, dim=1)
        out = net.proj_out(net.norm_out(hidden) * (1 + scale) + shift)
        return channels_first(out, net.config.patch_size**2, self.channels)

    def step(
        self, scheduler: Any, prediction: Tensor, timestep: Tensor, latent: Tensor, **extra: Any
    ) -> Tensor:
        # With one step, alpha's pipeline takes the clean estimate where the scheduler has one.
        alpha = self.config.model.pipelines[0] == "PixArtAlphaPipeline"
        stepped = scheduler.step(prediction, timestep, latent, **extra, return_dict=False)
        return stepped[-1] if alpha and self.config.workload.steps == 1 else stepped[0]


def _without_padding(words: Tensor, mask: Tensor) -> Tensors:
    """Drop the masked tokens after the longer prompt, down to the multiple of 8 that kernels need."""
    used = int(mask.any(dim=0).nonzero().max()) + 1
    length = -(-used // 8) * 8
    return {"words": words[:, :length], "mask": mask[:, :length]}
