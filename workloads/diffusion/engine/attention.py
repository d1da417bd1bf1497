"""This module puts the lossy methods of self-attention, FP8 and sparsity, into a layout's attention."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from torch import Tensor, nn

from parallel.attention import Attention
from parallel.kernel import Kernel
from parallel.masking import Kept, TextMask
from parallel.tokens import Tokens
from workloads.diffusion.adapter import Adapter
from workloads.kernels import lossy_attention
from workloads.lossy import WithinStep
from workloads.quantizing import fp8
from workloads.quantizing.fp8_attention import Fp8, for_exchange
from workloads.sparsity import blocks

_unrounded_nets: WeakSet[nn.Module] = WeakSet()


@contextmanager
def unrounded(*nets: nn.Module) -> Iterator[None]:
    """For a while, run these transformers without the decisions that a last bit can tip.

    No activation is rounded to FP8, and in every step sparsity takes a fixed pattern. Two layouts then differ
    as little as they do without either method.
    """
    _unrounded_nets.update(nets)
    try:
        with fp8.weights_only(*nets):
            yield
    finally:
        _unrounded_nets.difference_update(nets)


def is_unrounded(net: nn.Module) -> bool:
    return net in _unrounded_nets


class ModelAttention(Attention):
    """A ModelAttention is one transformer's self-attention for `steps` of a generation."""

    def __init__(
        self,
        model: Adapter,
        methods: WithinStep,
        tokens: Tokens,
        kernel: Kernel,
        steps: range,
        text_mask: TextMask | None,
        sides: tuple[int, ...] | None = None,
    ) -> None:
        """`sides` is the grid of tokens, if that is not the model's `token_sides`."""
        super().__init__(tokens, kernel, len(steps), len(steps), text_mask)
        self._model, self._methods, self._sides = model, methods, sides
        self._runs: dict[tuple[Tokens, int], list[blocks.Run]] = {}
        # These first steps are dense although sparsity is on.
        self.dense_steps = max((methods.sparsity.warmup_steps or 0) - steps.start, 0)

    @property
    def is_sparse(self) -> bool:
        """Whether the current pass is sparse. A CUDA graph of one kind of pass cannot serve the other."""
        warm = self.work.step >= self.dense_steps
        return self._methods.sparsity.on and (warm or is_unrounded(self._model.net))

    @property
    def backend(self) -> str:
        """The name of the kernel that runs, or of the lossy method's kernel if several do."""
        model, methods = self._model, self._methods
        has_sparse_steps = methods.sparsity.on and (self._runs or self.dense_steps < self.steps)
        if not (methods.rounds_attention or has_sparse_steps):
            return self.kernel.name
        return lossy_attention.kernel_name(
            model.device, model.dtype, model.head_size, methods.rounds_attention, methods.sparsity.block_size
        )

    def share_kept(self, step: int) -> float:
        """Return the share of the pairs of blocks that were computed in a step that has run."""
        if step < self.dense_steps or not self._runs:
            return 1.0
        return statistics.mean(map(blocks.share_of, self._runs.values()))

    @property
    def _rounds(self) -> bool:
        return self._methods.rounds_attention and not is_unrounded(self._model.net)

    def attend(
        self, layer: int, tokens: Tokens, kept: list[Kept] | None, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        if self._rounds:
            q, k, v = for_exchange(tokens, kept is not None, q, k, v)
        return super().attend(layer, tokens, kept, q, k, v)

    def kernel_for(self, tokens: Tokens, kept: list[Kept] | None, dense: Kernel) -> Kernel:
        model = self._model
        if not self.is_sparse:
            dense = Fp8("fp8", exact=dense, dtype=model.dtype) if self._rounds else dense
            return super().kernel_for(tokens, kept, dense)
        key = tokens, id(kept)  # the layers keep `kept` alive
        if key not in self._runs:
            sparsity, sides = self._methods.sparsity, self._sides or model.token_sides
            self._runs[key] = blocks.runs_of(tokens, kept[0] if kept else None, sides, sparsity)
        by_scores = not is_unrounded(model.net)
        return blocks.Sparse(
            "sparse", runs=self._runs[key], dtype=model.dtype, fp8=self._rounds, by_scores=by_scores
        )
