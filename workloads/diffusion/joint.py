"""This module holds the adapters' bases for models with joint text attention and a flow-matching schedule."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from parallel.tensor import Column, Plan, Row
from workloads.diffusion import layers
from workloads.diffusion.adapter import Adapter, Arguments, Tensors
from workloads.diffusion.keys import DiffusionConfig
from workloads.diffusion.layers import Rotation
from workloads.diffusion.mlp import gelu_mlp
from workloads.diffusion.text import stand_in_text


class Joint(Adapter):
    tensor_plan: ClassVar[Plan] = {
        **layers.split_attention("attn"),
        **layers.split_mlp("ff"),
        **layers.split_mlp("ff_context"),
        # Modulation is a third of a block's weights.
        "norm1.linear": Row(whole_input=True),
        "norm1_context.linear": Row(whole_input=True),
    }
    fused: ClassVar = layers.fuse_attention("attn")

    @classmethod
    def stand_in(cls, config: DiffusionConfig) -> Tensors:
        net = config.model.transformer
        return stand_in_text(config, net["joint_attention_dim"], net["pooled_projection_dim"])

    def joint_text_tokens(self, prompt: Tensors) -> int:
        return prompt["words"].shape[1]

    def schedule(self) -> dict[str, Any]:
        scheduler = self.config.model.scheduler
        if not scheduler.get("use_dynamic_shifting"):
            return super().schedule()
        # The shift grows in a line with the number of tokens.
        few, many = scheduler.get("base_image_seq_len", 256), scheduler.get("max_image_seq_len", 4096)
        low, high = scheduler.get("base_shift", 0.5), scheduler.get("max_shift", 1.15)
        return super().schedule() | {
            "mu": low + (high - low) * (self.rows * self.columns - few) / (many - few)
        }

    def even_sigmas(self) -> dict[str, Any]:
        """Return the noise levels that most pipelines ask for, before the scheduler shifts them."""
        steps = self.config.workload.steps
        return {"sigmas": np.linspace(1, 1 / steps, steps)}

    def condition(self, prompt: Tensors) -> Tensors:
        return prompt | {"text": self.net.context_embedder(prompt["words"])}


class Packed(Joint):
    """Packed is the base for pipelines that pass the latent as tokens, and the timestep as a fraction."""

    takes_tokens = True

    def scheduler_timestep(self, timestep: Tensor) -> Tensor:
        return timestep.to(self.dtype) * 1000

    def fraction(self, timestep: Tensor) -> Tensor:
        """Convert the scheduler's timestep as the pipeline does, which rounds it to the model's dtype."""
        return timestep.to(self.dtype) / 1000

    def read_token_sides(self, given: Arguments) -> tuple[int, ...]:
        """Read the grid from `img_ids` or `img_shapes`. With a reference image, the tokens form no grid."""
        if given.get("img_ids") is not None:
            sides = (given["img_ids"].flatten(0, -2).amax(0).long() + 1).tolist()
        else:
            sides = np.ravel(given.get("img_shapes", [()])[0])[:3].tolist()
        return tuple(sides) if math.prod(sides) == self.rows * self.columns else self.token_sides

    def positions_of_ids(self, image_ids: Tensor, text: range, given: Arguments) -> Rotation:
        """Return the positions of a pipeline that says where each token lies, in `txt_ids` and `img_ids`."""
        words, image = (ids[0] if ids.ndim == 3 else ids for ids in (given["txt_ids"], given["img_ids"]))
        return self.net.pos_embed(torch.cat([words[text.start : text.stop], image[image_ids]]))


class OneStream(nn.Module):
    """OneStream runs a one-stream block's layers, without diffusers' copy of the MLP's wide output."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.norm, self.attn, self.proj_mlp, self.proj_out = (
            block.norm,
            block.attn,
            block.proj_mlp,
            block.proj_out,
        )

    @staticmethod
    def tensor_plan(width: int, mlp_width: int) -> Plan:
        """Return the plan.

        The last layer takes attention's output beside the MLP's, in the ratio of these widths.
        """
        return {
            "norm.linear": Row(whole_input=True),
            "proj_mlp": Column(),
            "proj_out": Row((width, mlp_width)),
        }

    def forward(
        self, hidden: Tensor, text: Tensor, time: Tensor, rotation: Rotation
    ) -> tuple[Tensor, Tensor]:
        both = torch.cat([text, hidden], dim=1)
        normed, gate = self.norm(both, emb=time)
        attended = self.attn(normed, image_rotary_emb=rotation)
        both = both + gate[:, None] * gelu_mlp(self.proj_mlp, self.proj_out, normed, beside=attended)
        if both.dtype == torch.float16:
            both = both.clip(-65504, 65504)
        return both[:, : text.shape[1]], both[:, text.shape[1] :]
