"""This module adapts Qwen-Image, whose text has any length, and whose guidance keeps each token's norm."""

from typing import Any, ClassVar

import torch
from diffusers import QwenImageTransformer2DModel
from torch import Tensor

from parallel.tensor import Plan, Row
from workloads.diffusion import layers, text
from workloads.diffusion.adapter import Arguments, NewAttention, Tensors
from workloads.diffusion.joint import Packed
from workloads.diffusion.keys import DiffusionConfig
from workloads.diffusion.layers import Rotation
from workloads.diffusion.video import unscale_channels


class QwenImage(Packed):
    net: QwenImageTransformer2DModel

    tensor_plan: ClassVar[Plan] = {
        **layers.split_attention("attn"),
        **layers.split_mlp("img_mlp"),
        **layers.split_mlp("txt_mlp"),
        "img_mod.1": Row(whole_input=True),
        "txt_mod.1": Row(whole_input=True),
    }
    modulations = ("img_mod.1", "txt_mod.1")
    modulates_at_once = True

    prompt_arguments: ClassVar = {"encoder_hidden_states": "words", "encoder_hidden_states_mask": "mask"}
    other_arguments = ("img_shapes",)
    lora_scale_argument = "attention_kwargs"
    replaces_processors = ("QwenDoubleStreamAttnProcessor2_0",)

    @classmethod
    def encode(cls, pipeline: Any, config: DiffusionConfig) -> Tensors:
        prompts, length = (text.negative_prompt(config), config.workload.prompt), config.workload.text_tokens
        words = [pipeline.encode_prompt(prompt, max_sequence_length=length)[0][0] for prompt in prompts]
        return text.padded(words)

    @classmethod
    def stand_in(cls, config: DiffusionConfig) -> Tensors:
        return text.padded(text.stand_in_texts(config, config.model.transformer["joint_attention_dim"]))

    def text_mask(self, prompt: Tensors) -> Tensor | None:
        return prompt.get("mask")

    def attach(self, block: Any, new_attention: NewAttention) -> None:
        block.attn.set_processor(_Attention(new_attention(), self.head_size))

    def positions(self, image_ids: Tensor, text: range) -> Rotation:
        return self._rotation([(1, self.rows, self.columns)], image_ids, text)

    def _rotation(self, shapes: Any, image_ids: Tensor, text: range) -> Rotation:
        image, words = self.net.pos_embed(shapes, max_txt_seq_len=text.stop, device=self.device)
        turns = torch.cat([words[text.start :], image[image_ids]]).repeat_interleave(2, dim=1)
        return turns.real.contiguous(), turns.imag.contiguous()

    def noise(self, generator: torch.Generator, batch_size: int) -> Tensor:
        shape = batch_size, self.channels // self.side**2, self.rows * self.side, self.columns * self.side
        return torch.randn(shape, generator=generator, dtype=self.dtype)

    def schedule(self) -> dict[str, Any]:
        return super().schedule() | self.even_sigmas()

    def flops(self, prompt: Tensors) -> int:
        tokens = self.rows * self.columns + self.joint_text_tokens(prompt)
        return int(self.net.config.num_layers * layers.block_flops(tokens, self.width))

    def decode(self, vae: Any, latent: Tensor, tile: int) -> Tensor:
        return super().decode(vae, latent[:, :, None], tile)[:, :, 0]

    def unscale(self, vae: Any, latent: Tensor) -> Tensor:
        return unscale_channels(vae, latent)

    def read_prompt(self, given: Arguments) -> Tensors:
        return text.to_usual_length(super().read_prompt(given))

    def read_positions(self, image_ids: Tensor, text: range, given: Arguments) -> Rotation:
        return self._rotation(given["img_shapes"], image_ids, text)

    def own_forward(self, net: Any, latent: Tensor, timestep: Tensor, prompt: Tensors) -> Tensor:
        words, shapes = prompt["words"][:, prompt["mask"][0]], [[(1, self.rows, self.columns)]]
        tokens = net(self.to_tokens(latent), words, timestep=timestep / 1000, img_shapes=shapes).sample
        return self.to_latent(tokens)

    def condition(self, prompt: Tensors) -> Tensors:
        return {"text": self.net.txt_in(self.net.txt_norm(prompt["words"]))}

    def modulate(self, context: Tensors, timestep: Tensor) -> Tensors:
        fraction = self.fraction(timestep)
        return {"time": self.net.time_text_embed(fraction, context["text"])}  # it reads the text's dtype only

    def embed(self, tokens: Tensor, positions: Rotation) -> Tensor:
        return self.net.img_in(tokens)

    def block(
        self, index: int, hidden: Tensor, text: Tensor | None, positions: Rotation, context: Tensors
    ) -> tuple[Tensor, Tensor | None]:
        text, hidden = self.blocks[index](hidden, text, None, context["time"], positions)
        return hidden, text

    def head(self, hidden: Tensor, context: Tensors) -> Tensor:
        return self.net.proj_out(self.net.norm_out(hidden, context["time"]))

    def guide(self, unconditional: Tensor, conditional: Tensor, scale: float) -> Tensor:
        guided = super().guide(unconditional, conditional, scale)
        return guided * (conditional.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True))


class _Attention(layers.JointAttention):
    """This processor ignores the mask that the block passes, because the layout's attention has it."""

    def __call__(  # type: ignore[override]
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: None,
        encoder_hidden_states_mask: None,
        image_rotary_emb: Rotation,
    ) -> Tensor | tuple[Tensor, Tensor]:
        return super().__call__(attn, hidden_states, encoder_hidden_states, None, image_rotary_emb)
