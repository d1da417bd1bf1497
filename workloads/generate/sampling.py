"""From logits to the next token, without waiting for the device."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Sampler:
    """Temperature, then top-k, then top-p, in transformers' order."""

    temperature: float
    top_k: int
    top_p: float

    def __call__(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """[batch, 1] token ids. `uniform` is [batch, 1] in [0, 1), so ranks that share it agree."""
        if self.temperature == 0:
            return logits.argmax(-1, keepdim=True)
        best, ids = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        # Less the largest, so that the smallest temperature cannot overflow.
        chances = ((best - best[:, :1]).double() / self.temperature).softmax(-1)
        if self.top_p < 1:
            chances = chances * (chances.cumsum(-1) - chances < self.top_p)
        ends = chances.cumsum(-1)
        return ids.gather(-1, (ends < uniform * ends[:, -1:]).sum(-1, keepdim=True))
