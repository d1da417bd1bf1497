"""What Flux and SD3 share: text that joins the image's attention, and a flow-matching schedule."""

from typing import Any, ClassVar

from parallel.tensor import Plan, Row
from workloads.diffusion import layers
from workloads.diffusion.adapter import Adapter, Tensors
from workloads.diffusion.keys import DiffusionConfig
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

    def condition(self, prompt: Tensors) -> Tensors:
        return prompt | {"text": self.net.context_embedder(prompt["words"])}
