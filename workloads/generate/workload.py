"""This module runs the text generation workload. A run reads the prompt and writes `max_tokens` tokens."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from parallel import tensor
from parallel.data import all_samples, own_samples
from results.store.records import Cell
from results.tables.stats import slowest
from workloads.base import Rank, Workload
from workloads.config import PointConfig
from workloads.generate import checkpoint, model
from workloads.generate.decoder import Decoder, Sampler
from workloads.generate.spec import GenerateSpec

_CHECKED_STEPS = [0, 1, 7, 15]


class Generate(Workload[GenerateSpec]):
    TYPED = True

    def __init__(self, config: PointConfig[GenerateSpec], rank: Rank) -> None:
        super().__init__(config, rank)
        self.keys = keys = config.workload
        self.folder = checkpoint.folder(keys.checkpoint, keys.revision)
        group, on_gpu = rank.mesh.tensor, rank.device.type == "cuda"
        key = self.folder, rank.dtype, group.rank, group.size
        self.net = rank.shelf.get(
            "weights", key, lambda: model.load(self.folder, group, rank.device, rank.dtype)
        )
        tensor.connect(self.net, group)
        self.weight_bytes = sum(parameter.nbytes for parameter in self.net.parameters())

        # Drawn step by step, so that a longer text starts as the shorter one does.
        generator = torch.Generator().manual_seed(config.seed)
        uniforms = torch.rand(keys.max_tokens, keys.batch_size, generator=generator).T
        self.prompt = checkpoint.prompt_ids(self.folder, keys.prompt)
        sampler = Sampler(keys.temperature, keys.top_k, keys.top_p)
        self.decoder = Decoder(self.net, self.prompt, self._local_samples(uniforms), sampler)
        self.compiled = self.wants("compile", on_gpu)
        if self.compiled:
            self.decoder.compile()
        if on_gpu and self.wants("cuda_graph", self.compiled):
            self.decoder.graph(rank.mesh.traffic)
        self.first_token_s: list[Callable[[], float]] = []
        self.memory: dict[str, Cell] = {"allocated_bytes": None, "reserved_bytes": None}
        self.ids = torch.empty(0)

    def _local_samples(self, batch: Tensor) -> Tensor:
        return own_samples(self.rank.mesh.data, batch).to(self.rank.device).contiguous()

    def _gathered(self, local: Tensor) -> Tensor:
        return all_samples(self.rank.mesh.data, local, self.keys.batch_size).cpu()

    @torch.no_grad()
    def run(self) -> None:
        self.first_token_s.append(_timed(lambda: self.decoder.step(0), self.rank.device))
        for index in range(1, self.keys.max_tokens):
            self.decoder.step(index)
        self.graph_peak_bytes = max((graph.peak_bytes for graph in self.decoder.graphs), default=0)

    @torch.no_grad()
    def outputs(self) -> dict[str, Tensor]:
        device = self.rank.device
        if device.type == "cuda":  # read the memory before the check allocates any
            held = self.rank.gather((torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)))
            allocated, reserved = zip(*held, strict=True)
            self.memory = {"allocated_bytes": max(allocated), "reserved_bytes": max(reserved)}
        self.ids = self._gathered(self.decoder.new_tokens)
        return {"output": self.ids, **self._check(self.decoder)}

    @torch.no_grad()
    def plain_outputs(self) -> dict[str, Tensor]:
        if not (self.compiled or self.decoder.graphs):
            return {}
        plain = Decoder(self.net, self.prompt, self.decoder.uniforms, self.decoder.sampler)
        return {"logits": self._check(plain)["logits"]}

    def _check(self, decoder: Decoder) -> dict[str, Tensor]:
        """Return the logits of a few steps that are fed fixed tokens, so that layouts can be compared."""
        steps = min(self.keys.max_tokens, _CHECKED_STEPS[-1] + 1)
        generator = torch.Generator().manual_seed(self.config.seed)
        fed = torch.randint(self.net.wte.out_features, (self.keys.batch_size, steps), generator=generator)
        local_fed = self._local_samples(fed)
        kept = []
        for index in range(steps):
            logits = decoder.step(index)
            decoder.new_tokens[:, index] = local_fed[:, index]
            if index in _CHECKED_STEPS:
                kept.append(logits.clone())
        return {"logits": self._gathered(torch.stack(kept, dim=1)), "fed": fed}

    def columns(self, latencies: list[float]) -> dict[str, Cell]:
        timed_runs = self.first_token_s[-len(latencies) :]
        first_token = slowest(self.rank.gather([read() for read in timed_runs]))
        rates = [self.ids.numel() / latency for latency in latencies]
        flops = len(self.ids) * model.flops(
            checkpoint.read_config(self.folder), len(self.prompt), self.ids.shape[1]
        )
        return {
            "prompt_tokens": len(self.prompt),
            "new_tokens": self.ids.numel(),
            "tokens_per_s": statistics.mean(rates),
            "best_tokens_per_s": max(rates),
            "first_token_s": statistics.median(first_token),
            **self.memory,
            "kv_cache_bytes": sum(x.nbytes for cache in self.decoder.caches for x in cache),
            "tflops": flops / statistics.median(latencies) / 1e12,
            "attention_backend": "math",
            "compiled": self.compiled,
            "graphed": bool(self.decoder.graphs),
        }

    def tables(self) -> dict[str, list[dict[str, Cell]]]:
        if self.rank.index:
            return {}
        decode = checkpoint.tokenizer(self.folder).decode
        texts = [decode(self.prompt + ids, skip_special_tokens=False) for ids in self.ids.tolist()]
        return {"texts": [{"sample": sample, "text": text} for sample, text in enumerate(texts)]}


def _timed(work: Callable[[], object], device: torch.device) -> Callable[[], float]:
    """Run `work`, and return a function that reads its duration later, so the run never waits for the GPU."""
    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        return lambda: start.elapsed_time(end) / 1e3
    started = time.perf_counter()
    work()
    seconds = time.perf_counter() - started
    return lambda: seconds
