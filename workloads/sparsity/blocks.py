"""This module is `sparsity=blocks`: each block of queries attends to the blocks of keys that score highest.

A pair's score is the product of its mean query and its mean key. Blocks are cut from the whole sequence in
an order that no layout changes: the image in `compact_order`, and then the text.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from parallel.kernel import Kernel
from parallel.masking import Kept
from parallel.tokens import Tokens
from workloads.config import SparsitySchema
from workloads.kernels import lossy_attention
from workloads.kernels.blockwise import Selection
from workloads.sparsity.order import compact_order


@dataclass(frozen=True)
class Blocks:
    """Blocks counts the blocks of one sample's attention, and chooses among them."""

    size: int
    keep: float
    image: int  # tokens
    queries: int
    keys: int

    def _without_text(self, tokens: int) -> int:
        """Return how many of the first blocks of so many tokens hold no text."""
        return self.image // self.size if tokens > self.image else math.ceil(self.image / self.size)

    @property
    def _chosen(self) -> int:
        candidates = self._without_text(self.keys)
        return min(max(round(self.keep * candidates), 1), candidates)

    @property
    def share(self) -> float:
        """The share of the pairs of blocks that attention computes. Padding of the text does not count."""
        candidates = self._without_text(self.keys)
        return 1 - candidates * (candidates - self._chosen) / math.ceil(self.keys / self.size) ** 2

    def choose(self, query_sums: Tensor, key_sums: Tensor, by_scores: bool = True) -> Tensor:
        """Return the mask of the pairs that meet. A block with text in it meets every block.

        Without `by_scores`, a block meets its neighbours in the order, which no rounding can change.
        """
        rows, columns = self._without_text(self.queries), self._without_text(self.keys)
        places = torch.arange(max(rows, columns), device=key_sums.device)
        if by_scores:
            lengths = (self.keys - places[:columns, None] * self.size).clamp(max=self.size)
            scores = query_sums[:, :, :rows] @ (key_sums[:, :, :columns] / lengths).mT
        else:
            distances = (places[:rows, None] - places[:columns] + 0.25).abs()  # the quarter breaks ties
            scores = -distances.expand(*key_sums.shape[:2], -1, -1)
        chosen = key_sums.new_ones(*query_sums.shape[:3], key_sums.shape[2], dtype=torch.bool)
        among_image = chosen[:, :, :rows, :columns].fill_(False)
        among_image.scatter_(3, scores.topk(self._chosen, sorted=False).indices, True)
        return chosen


@dataclass(frozen=True)
class Run:
    """A Run is some neighbouring samples of the batch, whose text has the same mask."""

    samples: slice
    queries: Tensor
    keys: Tensor
    blocks: Blocks


def runs_of(tokens: Tokens, kept: Kept | None, sides: tuple[int, ...], keys: SparsitySchema) -> list[Run]:
    """Order the sequence that a rank holds after the Ulysses exchange: each peer's text, then its image."""
    shards = zip(tokens.text_shards, tokens.image_shards[0], strict=True)
    is_text = torch.cat([torch.arange(len(text) + len(image)) < len(text) for text, image in shards])
    places = torch.arange(len(is_text))
    image = places[~is_text][compact_order(sides, keys.block_size)]
    queries = torch.cat([image, places[is_text]])
    runs = []
    for samples, ranges in kept or [(slice(None), [slice(None)])]:
        attended = queries[torch.isin(queries, torch.cat([places[part] for part in ranges]))]
        blocks = Blocks(keys.block_size, keys.keep, len(image), len(queries), len(attended))
        runs.append(Run(samples, queries.to(tokens.device), attended.to(tokens.device), blocks))
    return runs


def share_of(runs: Sequence[Run]) -> float:
    return statistics.mean(run.blocks.share for run in runs)


@dataclass(frozen=True, kw_only=True)
class Sparse(Kernel):
    """Sparse attends over a whole sequence, so it has no part in a ring."""

    runs: Sequence[Run]
    dtype: torch.dtype
    fp8: bool
    by_scores: bool

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        outputs = []
        for run in self.runs:
            choose = partial(run.blocks.choose, by_scores=self.by_scores)
            selection = Selection(run.queries, run.keys, run.blocks.size, choose)
            qkv = q[run.samples], k[run.samples], v[run.samples]
            outputs.append(lossy_attention.attend(*qkv, self.dtype, self.fp8, selection)[0])
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
