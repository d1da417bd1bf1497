"""This module adapts HunyuanVideo, which has Flux's blocks and refines its text again at each step."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from diffusers import HunyuanVideoTransformer3DModel
from torch import Tensor, nn

from parallel.tensor import Plan
from workloads.diffusion import layers, text
from workloads.diffusion.adapter import Arguments, NewAttention, Tensors
from workloads.diffusion.joint import Joint, OneStream
from workloads.diffusion.keys import DiffusionConfig
from workloads.diffusion.layers import Rotation
from workloads.diffusion.video import Video


class HunyuanVideo(Video, Joint):
    net: HunyuanVideoTransformer3DModel

    block_lists: ClassVar = ("transformer_blocks", "single_transformer_blocks")

    prompt_arguments: ClassVar = {
        "encoder_hidden_states": "words",
        "encoder_attention_mask": "mask",
        "pooled_projections": "pooled",
        "guidance": "guidance",
    }
    lora_scale_argument = "attention_kwargs"
    replaces_processors = ("HunyuanVideoAttnProcessor2_0",)

    @classmethod
    def rearrange(cls, net: Any) -> None:
        net.single_transformer_blocks = nn.ModuleList(map(OneStream, net.single_transformer_blocks))

    @classmethod
    def tensor_plan_of(cls, block: Any) -> Plan:
        mlp = getattr(block, "proj_mlp", None)
        return {
            **cls.tensor_plan,
            **(OneStream.tensor_plan(mlp.in_features, mlp.out_features) if mlp else {}),
        }

    @classmethod
    def encode(cls, pipeline: Any, config: DiffusionConfig) -> Tensors:
        prompt, length = config.workload.prompt, config.workload.text_tokens
        words, pooled, mask = pipeline.encode_prompt(prompt, max_sequence_length=length)
        return {"words": words[:, mask[0].bool()], "pooled": pooled}

    @classmethod
    def stand_in(cls, config: DiffusionConfig) -> Tensors:
        net = config.model.transformer
        words = text.stand_in_texts(config, net["text_embed_dim"])[-1]
        pooled = text.stand_in_text(config, 1, net["pooled_projection_dim"])["pooled"]
        return {"words": words[None], "pooled": pooled[1:]}

    def text_mask(self, prompt: Tensors) -> Tensor | None:
        """Return the mask of a pipeline's padded batch. A sweep has one prompt, so it has no padding."""
        mask = prompt.get("mask")
        if mask is None:
            return None
        # diffusers' blocks only count the mask's ones.
        return torch.arange(mask.shape[1], device=mask.device) < mask.sum(1, keepdim=True)

    def attach(self, block: Any, new_attention: NewAttention) -> None:
        block.attn.set_processor(layers.JointAttention(new_attention(), self.head_size))

    def positions(self, image_ids: Tensor, text: range) -> Rotation:
        cos, sin = self.net.rope(torch.empty(self.latent_shape(0), device=self.device))  # it reads the shape
        unturned = 0, 0, len(text), 0  # rows for the text, which is not rotated
        return F.pad(cos[image_ids], unturned, value=1), F.pad(sin[image_ids], unturned)

    def constants(self) -> Tensors:
        return {"guidance": torch.tensor([self.config.workload.guidance], dtype=self.dtype) * 1000}

    def schedule(self) -> dict[str, Any]:
        return super().schedule() | self.even_sigmas()

    def flops(self, prompt: Tensors) -> int:
        net, tokens = self.net.config, self.rows * self.columns + self.joint_text_tokens(prompt)
        block = layers.block_flops(tokens, self.width, int(self.width * net.mlp_ratio))
        return int((net.num_layers + net.num_single_layers) * block)

    @classmethod
    def fits(cls, net: Any) -> bool:
        return net.config.image_condition_type != "token_replace" and net.config.patch_size_t == 1

    def read_prompt(self, given: Arguments) -> Tensors:
        return text.to_usual_length(super().read_prompt(given))

    def own_forward(self, net: Any, latent: Tensor, timestep: Tensor, prompt: Tensors) -> Tensor:
        mask, timestep = latent.new_ones(prompt["words"].shape[:2]), timestep.to(latent.dtype)
        return net(latent, timestep, prompt["words"], mask, prompt["pooled"], prompt["guidance"]).sample

    def condition(self, prompt: Tensors) -> Tensors:
        return dict(prompt)

    def modulate(self, context: Tensors, timestep: Tensor) -> Tensors:
        timestep = timestep.to(self.dtype)  # the pipeline rounds it to the latent's dtype
        time, _ = self.net.time_text_embed(timestep, context["pooled"], context.get("guidance"))
        return {
            "time": time,
            "text": self.net.context_embedder(context["words"], timestep, context.get("mask")),
        }

    def embed(self, tokens: Tensor, positions: Rotation) -> Tensor:
        return layers.embed_patches(self.net.x_embedder.proj, tokens)

    def block(
        self, index: int, hidden: Tensor, text: Tensor | None, positions: Rotation, context: Tensors
    ) -> tuple[Tensor, Tensor | None]:
        if isinstance(self.modules[index], OneStream):
            text, hidden = self.blocks[index](hidden, text, context["time"], positions)
            return hidden, text
        return self.blocks[index](hidden, text, context["time"], None, positions)

    def head(self, hidden: Tensor, context: Tensors) -> Tensor:
        return self.net.proj_out(self.net.norm_out(hidden, context["time"]))
