"""This module adapts FLUX.1 dev and schnell, which have two-stream blocks and then one-stream blocks.

Guidance is an input of the model, so there is no unconditional branch.
"""

from typing import Any, ClassVar

import torch
from diffusers import FluxTransformer2DModel
from torch import Tensor, nn

from parallel.tensor import Plan
from workloads.diffusion.adapter import Arguments, NewAttention, Tensors
from workloads.diffusion.joint import OneStream, Packed
from workloads.diffusion.keys import DiffusionConfig
from workloads.diffusion.layers import JointAttention, Rotation, block_flops


class Flux(Packed):
    net: FluxTransformer2DModel

    block_lists = ("transformer_blocks", "single_transformer_blocks")
    tensor_plan: ClassVar[Plan] = {**Packed.tensor_plan, **OneStream.tensor_plan(1, 4)}
    modulations = ("norm1.linear", "norm1_context.linear", "norm.linear")
    modulates_at_once = True

    prompt_arguments: ClassVar = {
        "encoder_hidden_states": "words",
        "pooled_projections": "pooled",
        "guidance": "guidance",
    }
    other_arguments = ("img_ids", "txt_ids")
    lora_scale_argument = "joint_attention_kwargs"
    replaces_processors = ("FluxAttnProcessor",)

    @classmethod
    def rearrange(cls, net: Any) -> None:
        net.single_transformer_blocks = nn.ModuleList(map(OneStream, net.single_transformer_blocks))

    @classmethod
    def encode(cls, pipeline: Any, config: DiffusionConfig) -> Tensors:
        prompt, length = config.workload.prompt, config.workload.text_tokens
        words, pooled, _ = pipeline.encode_prompt(prompt, max_sequence_length=length)
        return {"words": words, "pooled": pooled}

    def attach(self, block: Any, new_attention: NewAttention) -> None:
        block.attn.set_processor(JointAttention(new_attention(), self.net.config.attention_head_dim))

    def positions(self, image_ids: Tensor, text: range) -> Rotation:
        # Every text token lies at the origin.
        return self.net.pos_embed(self._ids(torch.cat([image_ids.new_zeros(len(text)), image_ids])))

    def _ids(self, tokens: Tensor) -> Tensor:
        return torch.stack([0 * tokens, tokens // self.columns, tokens % self.columns], dim=1)

    def constants(self) -> Tensors:
        return {"guidance": torch.tensor([float(self.config.workload.guidance)])}

    def schedule(self) -> dict[str, Any]:
        if self.config.model.scheduler.get("use_flow_sigmas"):
            return super().schedule()
        return super().schedule() | self.even_sigmas()

    def flops(self, prompt: Tensors) -> int:
        blocks = self.net.config.num_layers + self.net.config.num_single_layers
        return int(
            blocks * block_flops(self.rows * self.columns + self.joint_text_tokens(prompt), self.width)
        )

    def read_positions(self, image_ids: Tensor, text: range, given: Arguments) -> Rotation:
        return self.positions_of_ids(image_ids, text, given)

    def own_forward(self, net: Any, latent: Tensor, timestep: Tensor, prompt: Tensors) -> Tensor:
        tokens, words = self.to_tokens(latent), prompt["words"]
        ids = self._ids(torch.arange(tokens.shape[1], device=self.device)), words.new_zeros(words.shape[1], 3)
        guidance = prompt["guidance"] if net.config.guidance_embeds else None
        return self.to_latent(net(tokens, words, prompt["pooled"], timestep / 1000, *ids, guidance).sample)

    def modulate(self, context: Tensors, timestep: Tensor) -> Tensors:
        # diffusers' pipeline divides and its model multiplies, each rounding to the model's dtype.
        inputs = [self.fraction(timestep) * 1000]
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
