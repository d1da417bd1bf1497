"""This module adapts Z-Image, which refines the image and the caption apart, and then joins them.

The model pads both to a multiple of 32 with learnt tokens, which are attended to. Here the image's padding is
put at the start of the text, so that the image stays a grid.
"""

from typing import Any, ClassVar, NamedTuple

import torch
from diffusers import ZImageTransformer2DModel
from diffusers.models.embeddings import get_1d_rotary_pos_embed
from torch import Tensor

from parallel.tensor import Column, Plan, Row
from workloads.diffusion import layers, text
from workloads.diffusion.adapter import Arguments, NewAttention, Tensors
from workloads.diffusion.joint import Joint
from workloads.diffusion.keys import DiffusionConfig
from workloads.diffusion.layers import Rotation
from workloads.spec import BadInput

MULTIPLE = 32
_PATCH = "2-1"  # its embedder and head for tokens of 2 × 2 cells in one frame


class _Places(NamedTuple):
    rotation: Rotation
    is_padding: Tensor  # [text token, 1]: whether the token is padding of the image


class ZImage(Joint):
    net: ZImageTransformer2DModel

    block_lists = ("noise_refiner", "layers")
    tensor_plan: ClassVar[Plan] = {
        **layers.split_attention("attention"),
        "feed_forward.w1": Column(),
        "feed_forward.w3": Column(),
        "feed_forward.w2": Row(),
    }
    fused: ClassVar = layers.fuse_attention("attention")

    # Its `forward` takes and gives lists, of one-frame videos and of captions.
    step_arguments = ("x", "t")
    prompt_arguments: ClassVar = {"cap_feats": "words"}
    lora_scale_argument = "joint_attention_kwargs"
    replaces_processors = ("ZSingleStreamAttnProcessor",)

    @classmethod
    def heads_of(cls, net: Any) -> tuple[int, int]:
        return net.config.n_heads, net.config.dim // net.config.n_heads

    @classmethod
    def encode(cls, pipeline: Any, config: DiffusionConfig) -> Tensors:
        prompt, length = config.workload.prompt, config.workload.text_tokens
        other = text.negative_prompt(config)
        words, no_words = pipeline.encode_prompt(prompt, negative_prompt=other, max_sequence_length=length)
        return text.padded([*no_words, *words], MULTIPLE)

    @classmethod
    def stand_in(cls, config: DiffusionConfig) -> Tensors:
        return text.padded(text.stand_in_texts(config, config.model.transformer["cap_feat_dim"]), MULTIPLE)

    @property
    def _padding(self) -> int:
        return -(self.rows * self.columns) % MULTIPLE

    def joint_text_tokens(self, prompt: Tensors) -> int:
        return self._padding + prompt["words"].shape[1]

    def text_mask(self, prompt: Tensors) -> Tensor:
        caption = _attended(prompt["mask"])
        return torch.cat([caption.new_ones(len(caption), self._padding), caption], dim=1)

    def attach(self, block: Any, new_attention: NewAttention) -> None:
        attend = new_attention(first_text=self._padding if block in self.net.noise_refiner else None)
        block.attention.set_processor(_Attention(attend, self.head_size))

    def positions(self, image_ids: Tensor, text: range) -> tuple[Tensor, Tensor]:
        """Return each token's ids as if the caption were empty. `by_sample` moves the image past it."""
        words = (torch.arange(text.start, text.stop, device=self.device) + 1 - self._padding).clamp(min=0)
        image = torch.ones_like(image_ids), image_ids // self.columns, image_ids % self.columns
        return torch.stack([words, 0 * words, 0 * words], dim=1), torch.stack(image, dim=1)

    def by_sample(self, positions: tuple[Tensor, Tensor], mask: Tensor) -> _Places:
        words, image = positions
        lengths = (mask.sum(1) - self._padding).tolist()
        shared = len(set(lengths)) == 1
        ids = [torch.cat([words, image + image.new_tensor([length, 0, 0])]) for length in lengths]
        return _Places(self._rotation(ids[0] if shared else torch.stack(ids)), words[:, :1] == 0)

    def _rotation(self, ids: Tensor) -> Rotation:
        net = self.net.config
        axes = [
            get_1d_rotary_pos_embed(size, along.flatten(), net.rope_theta, True, freqs_dtype=torch.float64)
            for size, along in zip(net.axes_dims, ids.unbind(-1), strict=True)
        ]
        cos, sin = (torch.cat(part, dim=1).unflatten(0, ids.shape[:-1]) for part in zip(*axes, strict=True))
        return cos, sin

    def noise(self, generator: torch.Generator, batch_size: int) -> Tensor:
        shape = batch_size, self.channels, self.rows * self.side, self.columns * self.side
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    def schedule(self) -> dict[str, Any]:
        return super().schedule() | self.even_sigmas()

    def flops(self, prompt: Tensors) -> int:
        net, tokens = self.net.config, self.rows * self.columns + self.joint_text_tokens(prompt)
        block = layers.block_flops(tokens, self.width, int(self.width / 3 * 8), gated=True)
        unseen = 4 * tokens * prompt["words"].shape[1] * self.width  # a refiner sees no caption
        return int(net.n_layers * block + net.n_refiner_layers * (block - unseen))

    @classmethod
    def fits(cls, net: Any) -> bool:
        return net.config.siglip_feat_dim is None

    @classmethod
    def read_step(cls, given: Arguments) -> tuple[Tensor, Tensor]:
        latents = given["x"]
        if not all(
            isinstance(x, Tensor) and x.shape == latents[0].shape and x.shape[1] == 1 for x in latents
        ):
            raise BadInput("a parallel ZImageTransformer2DModel takes single pictures, all of one size")
        return torch.stack(list(latents))[:, :, 0], given["t"]

    def scheduler_timestep(self, timestep: Tensor) -> Tensor:
        return 1000 - 1000 * timestep.float()

    def read_prompt(self, given: Arguments) -> Tensors:
        return text.padded(given["cap_feats"], MULTIPLE)

    @classmethod
    def returned(cls, prediction: Tensor) -> list[Tensor]:
        return list(prediction[:, :, None])

    def own_forward(self, net: Any, latent: Tensor, timestep: Tensor, prompt: Tensors) -> Tensor:
        (out,) = net([latent[0, :, None]], 1 - timestep / 1000, [prompt["words"][prompt["mask"]]]).sample
        return out.transpose(0, 1)

    def condition(self, prompt: Tensors) -> Tensors:
        net, mask = self.net, prompt["mask"]
        words = torch.where(mask[..., None], net.cap_embedder(prompt["words"]), net.cap_pad_token)
        first = torch.arange(1, mask.shape[1] + 1, device=self.device)
        cos, sin = self._rotation(torch.stack([first, 0 * first, 0 * first], dim=1))
        for block in net.context_refiner:
            words = block(words, _attended(mask), torch.complex(cos, sin)[None, :, ::2])
        return {"text": torch.cat([net.x_pad_token.expand(len(words), self._padding, -1), words], dim=1)}

    def modulate(self, context: Tensors, timestep: Tensor) -> Tensors:
        progress = (1000 - timestep) / 1000
        return {"time": self.net.t_embedder(progress * self.net.t_scale)}

    def embed(self, tokens: Tensor, positions: _Places) -> Tensor:
        cells_first = tokens.unflatten(-1, (-1, self.side**2)).transpose(-1, -2).flatten(2)
        return self.net.all_x_embedder[_PATCH](cells_first)

    def block(
        self, index: int, hidden: Tensor, text: Tensor | None, positions: _Places, context: Tensors
    ) -> tuple[Tensor, Tensor | None]:
        assert text is not None
        both = self.blocks[index](torch.cat([text, hidden], dim=1), None, positions.rotation, context["time"])
        words, hidden = both.split([text.shape[1], hidden.shape[1]], dim=1)
        refines = self.modules[index] in self.net.noise_refiner
        return hidden, torch.where(positions.is_padding, words, text) if refines else words

    def head(self, hidden: Tensor, context: Tensors) -> Tensor:
        out = self.net.all_final_layer[_PATCH](hidden, context["time"])
        return layers.channels_first(out, self.side**2, self.channels)

    def guide(self, unconditional: Tensor, conditional: Tensor, scale: float) -> Tensor:
        return conditional.float() + scale * (conditional.float() - unconditional.float())

    def step(
        self, scheduler: Any, prediction: Tensor, timestep: Tensor, latent: Tensor, **extra: Any
    ) -> Tensor:
        # The model's time runs the other way.
        return super().step(scheduler, -prediction.float(), timestep, latent, **extra)


def _attended(mask: Tensor) -> Tensor:
    """Return a mask of each caption's words and of its padding up to the next multiple."""
    words = mask.sum(1, keepdim=True)
    return torch.arange(mask.shape[1], device=mask.device) < words + -words % MULTIPLE


class _Attention(layers.JointAttention):
    def __call__(  # type: ignore[override]
        self, attn: Any, hidden_states: Tensor, freqs_cis: Rotation, **_: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        return super().__call__(attn, hidden_states, image_rotary_emb=freqs_cis)
