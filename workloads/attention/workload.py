"""This module is the attention workload. A run calls the kernel, with the layout's exchanges around it."""

import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from parallel.kernel import Kernel
from parallel.layout import cut, shares
from parallel.ring import ring, zigzag
from parallel.ulysses import ulysses
from results.store.records import Cell
from workloads import seeded
from workloads.attention import backends
from workloads.attention.spec import BACKENDS, GRADIENTS, AttentionSpec
from workloads.base import Rank, Workload, Wrong
from workloads.config import PointConfig
from workloads.runtime.tuning import Graphed

_SAVED_VALUES = 1 << 21  # of each tensor; past this, evenly spaced tokens are saved
_REFERENCE_SCORES = 1 << 26  # held at once


class Attention(Workload[AttentionSpec]):
    """Attention times a kernel. Its tensors are [batch, head, token, size], as SDPA takes them."""

    TYPED = True

    def __init__(self, config: PointConfig[AttentionSpec], rank: Rank) -> None:
        super().__init__(config, rank)
        self.keys = keys = config.workload
        mesh, self.backward = rank.mesh, keys.mode == "bwd"
        self.samples = cut(range(keys.batch_size), mesh.data.size)[mesh.data.rank]

        held = [[part] for part in cut(range(keys.seq_len), mesh.ring.size)]
        if keys.causal:
            held = [list(parts) for parts in zigzag(keys.seq_len, mesh.ring.size)]
        self.ring_sizes = [sum(map(len, parts)) for parts in held]
        self.ulysses_sizes = shares(self.ring_sizes[mesh.ring.rank], mesh.ulysses.size)
        tokens = torch.cat([torch.arange(part.start, part.stop) for part in held[mesh.ring.rank]])
        self.tokens = tokens.split(self.ulysses_sizes)[mesh.ulysses.rank].to(rank.device)

        self.inputs = [x.requires_grad_(self.backward) for x in self._stored(*map(self._local, "qkv"))]
        self.grad = self._local("grad") if self.backward else None
        self.compiled = self.wants("compile", rank.device.type == "cuda")
        asked = Kernel(keys.backend, keys.causal, keys.scale)
        self.kernel = backends.build(asked, self._as_exchanged(), mesh.ring.size > 1, self.compiled)
        self.calls: Callable[[], list[Tensor]] = self._calls
        if config.cuda_graph and rank.device.type == "cuda":
            self.calls = Graphed(self._calls, mesh.traffic)
        self.results: list[Tensor] = []

    def _whole(self, name: str, sample: int) -> Tensor:
        shape = self.keys.heads, self.keys.seq_len, self.keys.head_size
        return seeded.uniform(f"{self.config.seed}/{name}/{sample}", shape, self.rank.device).to(
            self.rank.dtype
        )

    def _local(self, name: str) -> Tensor:
        return torch.stack([self._whole(name, sample)[:, self.tokens] for sample in self.samples])

    def _stored(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        v = v.mT.contiguous().mT if self.keys.v_transposed else v.contiguous()
        return [q.contiguous(), k.contiguous(), v]

    def _as_exchanged(self) -> list[Tensor]:
        """Return empty tensors shaped like those that the kernel is given. An exchange repacks V."""
        mesh = self.rank.mesh
        if mesh.ulysses.size * mesh.ring.size == 1:
            return self.inputs
        batch, heads, _, size = self.inputs[0].shape
        shape = batch, heads // mesh.ulysses.size, sum(self.ulysses_sizes), size
        return [self.inputs[0].new_empty(shape, requires_grad=self.backward)] * 3

    def _attend(self, *qkv: Tensor) -> Tensor:
        if self.kernel.backend not in BACKENDS:  # a kernel of the user's own may not look at strides
            qkv = tuple(x.transpose(1, 2) for x in self._stored(*(x.transpose(1, 2) for x in qkv)))
        return ring(self.rank.mesh.ring, self.ring_sizes, self.kernel, *qkv)

    def _calls(self) -> list[Tensor]:
        attend = partial(ulysses, self.rank.mesh.ulysses, self.ulysses_sizes, self._attend)
        results: list[Tensor] = []
        with backends.only(self.keys.backend):
            for _ in range(self.keys.calls):
                results.clear()
                results.append(attend(*(x.transpose(1, 2) for x in self.inputs)).transpose(1, 2))
                if self.backward:
                    results += torch.autograd.grad(results[0], self.inputs, self.grad)
        return [result.detach() for result in results]

    def run(self) -> None:
        self.results = []  # free the last results, which would count in this run's peak memory
        self.results = self.calls()
        if isinstance(self.calls, Graphed):
            self.graph_peak_bytes = self.calls.peak_bytes

    def outputs(self) -> dict[str, Tensor]:
        batch, heads, length, size = (self.keys[k] for k in ("batch_size", "heads", "seq_len", "head_size"))
        count = min(length, max(_SAVED_VALUES // (batch * heads * size), 64))
        saved = torch.linspace(0, length - 1, count, dtype=torch.float64).round().long()
        tokens = self.tokens.cpu()
        is_saved = torch.isin(tokens, saved)
        parts = torch.stack(
            [result[:, :, is_saved.to(result.device)].float().cpu() for result in self.results]
        )
        whole = torch.empty(len(parts), batch, heads, count, size)
        for samples, places, part in self.rank.gather((self.samples, tokens[is_saved], parts)):
            whole[:, samples.start : samples.stop, :, torch.searchsorted(saved, places)] = part
        return dict(zip(("output", *GRADIENTS), whole, strict=False))

    def _references(self) -> Iterator[tuple[int, int, list[Tensor]]]:
        """Yield float32 results for each of this rank's samples and heads, from the same inputs."""
        rows = max(_REFERENCE_SCORES // self.keys.seq_len, 1)
        for index, sample in enumerate(self.samples):
            wholes = [self._whole(name, sample) for name in ("q", "k", "v", "grad")]
            for head in range(self.keys.heads):
                q, k, v = (x[head].float().requires_grad_(self.backward) for x in wholes[:3])
                outs = []
                for row in range(0, len(q), rows):
                    first_row = row if self.keys.causal else None
                    out, _ = backends.plain(q[row : row + rows], k, v, self.keys.scale, first_row)
                    if self.backward:
                        out.backward(wholes[3][head, row : row + rows].float())
                    outs.append(out.detach())
                yield index, head, [torch.cat(outs), *(x.grad for x in (q, k, v) if x.grad is not None)]

    def _errors(self) -> tuple[float, float]:
        """Return the relative error of the worst tensor, and the largest absolute error of any value."""
        squares = torch.zeros(2, len(self.results), dtype=torch.float64, device=self.rank.device)
        largest = torch.zeros((), device=self.rank.device)
        for index, head, references in self._references():
            theirs = torch.stack(references)[:, self.tokens]
            apart = torch.stack([result[index, head] for result in self.results]) - theirs
            squares += torch.stack([apart, theirs]).square().sum((2, 3))
            largest = largest.maximum(apart.abs().max())
        apart, size = torch.stack(self.rank.gather(squares.cpu())).sum(0)
        # One key leaves q and k no gradient at all, so theirs is measured against the largest tensor.
        relative = (apart / torch.where(size > 0, size, size.max())).sqrt().max()
        return float(relative), max(self.rank.gather(float(largest)))

    def columns(self, latencies: list[float]) -> dict[str, Cell]:
        keys, (relative, largest) = self.keys, self._errors()
        if math.isnan(relative):  # torch's max, unlike Python's, keeps a NaN
            raise Wrong(f"{self.kernel.backend} returned NaN")
        if relative > keys.tolerance:
            raise Wrong(
                f"{self.kernel.backend} differs from the float32 reference by {relative:.1e}, "
                f"over workload.tolerance={keys.tolerance:g}"
            )
        # FlashAttention's convention: a mask halves the work, and backward is 2.5 times forward.
        flops = 4.0 * math.prod(keys[k] for k in ("batch_size", "heads", "seq_len", "seq_len", "head_size"))
        flops *= (0.5 if keys.causal else 1) * (3.5 if self.backward else 1)
        call_s = statistics.median(latencies) / keys.calls
        return {
            "call_s": call_s,
            "tflops": flops / call_s / 1e12,
            "reference_rel_error": relative,
            "reference_max_error": largest,
            "attention_backend": self.kernel.backend,
            "compiled": self.compiled,
            "graphed": isinstance(self.calls, Graphed),
        }
