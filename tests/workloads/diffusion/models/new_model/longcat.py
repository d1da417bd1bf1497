"""An adapter for LongCat-Image, which is no built-in model, as a user would write it."""

from typing import ClassVar

import torch

from shardsweep import Column, Packed, Row, layers, text


class Attention(layers.JointAttention):
    """A class of the user's own, which `parallelize` must not take for a later alteration."""


class LongCat(Packed):
    block_lists = ("transformer_blocks", "single_transformer_blocks")
    tensor_plan: ClassVar = {**Packed.tensor_plan, "proj_mlp": Column(), "proj_out": Row((1, 4))}

    other_arguments = ("img_ids", "txt_ids")
    replaces_processors = ("LongCatImageAttnProcessor",)

    @classmethod
    def stand_in(cls, config):
        return text.stand_in_text(config, config.model.transformer["joint_attention_dim"])

    def attach(self, block, new_attention):
        block.attn.set_processor(Attention(new_attention(), self.head_size))

    def positions(self, image_ids, text):
        return self.net.pos_embed(torch.cat(self.ids(image_ids, text)))

    def ids(self, image_ids, text):
        """Words lie on the diagonal, and the image after the longest text."""
        words = torch.arange(text.start, text.stop, device=self.device)
        image = 1 + 0 * image_ids, 512 + image_ids // self.columns, 512 + image_ids % self.columns
        return torch.stack([0 * words, words, words], dim=1), torch.stack(image, dim=1)

    def read_positions(self, image_ids, text, given):
        return self.positions_of_ids(image_ids, text, given)

    def flops(self, prompt):
        tokens = self.rows * self.columns + self.joint_text_tokens(prompt)
        return len(self.blocks) * layers.block_flops(tokens, self.width)

    def own_forward(self, net, latent, timestep, prompt):
        tokens, words = self.to_tokens(latent), prompt["words"]
        text_ids, image_ids = self.ids(torch.arange(tokens.shape[1]), range(words.shape[1]))
        return self.to_latent(net(tokens, words, timestep / 1000, img_ids=image_ids, txt_ids=text_ids).sample)

    def modulate(self, context, timestep):
        return {"time": self.net.time_embed(self.fraction(timestep) * 1000, self.dtype)}

    def embed(self, tokens, positions):
        return self.net.x_embedder(tokens)

    def block(self, index, hidden, text, positions, context):
        text, hidden = self.blocks[index](hidden, text, context["time"], positions)
        return hidden, text

    def head(self, hidden, context):
        return self.net.proj_out(self.net.norm_out(hidden, context["time"]))
