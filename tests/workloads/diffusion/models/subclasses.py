"""Users' adapters, as they could be written for the first release."""

import torch

from workloads.diffusion.models.flux import Flux
from workloads.diffusion.models.pixart import PixArt


class LaterTime(Flux):
    def block(self, index, hidden, text, positions, context):
        return super().block(index, hidden, text, positions, context | {"time": context["time"] + 0.5})

    @staticmethod
    def by_weights(net):
        net.time_text_embed.text_embedder.linear_2.bias += 0.5
        net.norm_out.register_forward_pre_hook(lambda _, given: (given[0], given[1] - 0.5))


class LouderText(PixArt):
    def condition(self, prompt):
        context = super().condition(prompt)
        for index in range(len(self.blocks)):
            k, v = context[f"kv{index}"].chunk(2, dim=-1)
            context[f"kv{index}"] = torch.cat([k, 2 * v], dim=-1)
        return context

    @staticmethod
    def by_weights(net):
        for block in net.transformer_blocks:
            for weight in block.attn2.to_kv.parameters():
                weight.chunk(2)[1].mul_(2)
