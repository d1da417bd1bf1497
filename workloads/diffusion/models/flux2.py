"""This module adapts FLUX.2 dev and klein.

All blocks share one modulation, and a one-stream block has one input projection for attention and MLP.
"""

from typing import Any, ClassVar

import torch
from diffusers import Flux2Transformer2DModel
from diffusers.pipelines.flux2.pipeline_flux2 import compute_empirical_mu
from torch import Tensor, nn

from parallel.tensor import Column, Plan, Row, side_by_side
from workloads.diffusion import layers
from workloads.diffusion.adapter import Arguments, NewAttention, Tensors
from workloads.diffusion.joint import Packed
from workloads.diffusion.keys import DiffusionConfig
from workloads.diffusion.layers import JointAttention, Rotation
from workloads.diffusion.text import negative_prompt, stand_in_text


class Flux2(Packed):
    net: Flux2Transformer2DModel

    block_lists = ("transformer_blocks", "single_transformer_blocks")
    tensor_plan: ClassVar[Plan] = {
        **layers.split_attention("attn"),
        **{f"{mlp}.linear_in": Column(parts=(1, 1)) for mlp in ("ff", "ff_context")},  # a gate and its input
        **{f"{mlp}.linear_out": Row() for mlp in ("ff", "ff_context")},
    }

    prompt_arguments: ClassVar = {"encoder_hidden_states": "words", "guidance": "guidance"}
    other_arguments = ("img_ids", "txt_ids")
    lora_scale_argument = "joint_attention_kwargs"
    replaces_processors = ("Flux2AttnProcessor", "Flux2ParallelSelfAttnProcessor")

    @classmethod
    def tensor_plan_of(cls, block: Any) -> Plan:
        if not _has_one_stream(block):
            return cls.tensor_plan
        heads, mlp = block.attn.inner_dim, block.attn.mlp_hidden_dim
        return {
            "attn.to_qkv_mlp_proj": Column((heads, heads, heads, mlp, mlp)),
            "attn.to_out": Row((heads, mlp)),
        }

    @classmethod
    def encode(cls, pipeline: Any, config: DiffusionConfig) -> Tensors:
        prompts, length = (negative_prompt(config), config.workload.prompt), config.workload.text_tokens
        words = [pipeline.encode_prompt(prompt, max_sequence_length=length)[0] for prompt in prompts]
        return {"words": torch.cat(words)}

    @classmethod
    def stand_in(cls, config: DiffusionConfig) -> Tensors:
        return stand_in_text(config, config.model.transformer["joint_attention_dim"])

    def attach(self, block: Any, new_attention: NewAttention) -> None:
        kind = _AttentionAndMlp if _has_one_stream(block) else JointAttention
        block.attn.set_processor(kind(new_attention(), self.head_size))

    def positions(self, image_ids: Tensor, text: range) -> Rotation:
        return self.net.pos_embed(torch.cat(self._ids(image_ids, text)))

    def _ids(self, image_ids: Tensor, text: range) -> tuple[Tensor, Tensor]:
        """Return the position ids of the text and of the image.

        The axes are picture, row, column and word.
        """
        words = torch.arange(text.start, text.stop, device=self.device)
        zero = 0 * image_ids
        image = zero, image_ids // self.columns, image_ids % self.columns, zero
        return torch.stack([*[0 * words] * 3, words], dim=1), torch.stack(image, dim=1)

    def constants(self) -> Tensors:
        return {"guidance": torch.tensor([float(self.config.workload.guidance)])}

    def noise(self, generator: torch.Generator, batch_size: int) -> Tensor:
        packed = torch.randn(
            batch_size, self.channels, self.rows * self.columns, generator=generator, dtype=self.dtype
        )
        return self.to_latent(packed.transpose(1, 2))

    def schedule(self) -> dict[str, Any]:
        steps = self.config.workload.steps
        sigmas = {} if self.config.model.scheduler.get("use_flow_sigmas") else self.even_sigmas()
        mu = compute_empirical_mu(self.rows * self.columns, steps)
        return {"num_inference_steps": steps, "mu": mu} | sigmas

    def flops(self, prompt: Tensors) -> int:
        net, tokens = self.net.config, self.rows * self.columns + self.joint_text_tokens(prompt)
        block = layers.block_flops(tokens, self.width, int(self.width * net.mlp_ratio), gated=True)
        return int((net.num_layers + net.num_single_layers) * block)

    def unscale(self, vae: Any, latent: Tensor) -> Tensor:
        deviation = (vae.bn.running_var.to(latent) + vae.config.batch_norm_eps).sqrt()
        return self.to_latent(self.to_tokens(latent) * deviation + vae.bn.running_mean.to(latent))

    def read_positions(self, image_ids: Tensor, text: range, given: Arguments) -> Rotation:
        return self.positions_of_ids(image_ids, text, given)

    def own_forward(self, net: Any, latent: Tensor, timestep: Tensor, prompt: Tensors) -> Tensor:
        tokens, words = self.to_tokens(latent), prompt["words"]
        ids = self._ids(torch.arange(tokens.shape[1], device=self.device), range(words.shape[1]))
        return self.to_latent(net(tokens, words, timestep / 1000, *ids[::-1], prompt["guidance"]).sample)

    def modulate(self, context: Tensors, timestep: Tensor) -> Tensors:
        net, guidance = self.net, context.get("guidance")
        fraction = self.fraction(timestep)
        time = net.time_guidance_embed(fraction * 1000, None if guidance is None else guidance * 1000)
        return {
            "time": time,
            "for_image": net.double_stream_modulation_img(time),
            "for_text": net.double_stream_modulation_txt(time),
            "for_both": net.single_stream_modulation(time),
        }

    def embed(self, tokens: Tensor, positions: Rotation) -> Tensor:
        return self.net.x_embedder(tokens)

    def block(
        self, index: int, hidden: Tensor, text: Tensor | None, positions: Rotation, context: Tensors
    ) -> tuple[Tensor, Tensor | None]:
        run = self.blocks[index]
        if _has_one_stream(self.modules[index]):
            text, hidden = run(hidden, text, context["for_both"], positions, split_hidden_states=True)
        else:
            text, hidden = run(hidden, text, context["for_image"], context["for_text"], positions)
        return hidden, text

    def head(self, hidden: Tensor, context: Tensors) -> Tensor:
        return self.net.proj_out(self.net.norm_out(hidden, context["time"]))


def _has_one_stream(block: nn.Module) -> bool:
    return not hasattr(block, "ff")


class _AttentionAndMlp(JointAttention):
    """This is the attention processor of a one-stream block, which also runs the block's MLP."""

    def __call__(  # type: ignore[override]
        self, attn: Any, hidden_states: Tensor, attention_mask: None, image_rotary_emb: Rotation
    ) -> Tensor:
        both = attn.to_qkv_mlp_proj(hidden_states)
        # Tensor parallel leaves the same share of each part.
        edge = both.shape[-1] * 3 * attn.inner_dim // (3 * attn.inner_dim + 2 * attn.mlp_hidden_dim)
        q, k, v = self._heads([both[..., :edge]], [attn.norm_q, attn.norm_k], image_rotary_emb)
        return side_by_side(attn.to_out, self.attend(q, k, v).flatten(2), attn.mlp_act_fn(both[..., edge:]))
