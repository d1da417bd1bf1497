"""This module runs the audio training workload. A run is one optimizer step."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from parallel import torch_internals, training
from parallel.kernel import choose_kernel
from parallel.layout import cut
from parallel.ulysses import ulysses
from results.store.records import Cell
from workloads.audio_train.data import Batch, Batches
from workloads.audio_train.model import AudioDiT
from workloads.audio_train.spec import AudioTrainSpec, token_grid
from workloads.base import Rank, Workload
from workloads.config import PointConfig
from workloads.runtime.tuning import compiled

_SAVED_VALUES = 1 << 14  # about this many values of each gradient are saved, evenly spaced


class AudioTrain(Workload[AudioTrainSpec]):
    TYPED = True

    def __init__(self, config: PointConfig[AudioTrainSpec], rank: Rank) -> None:
        super().__init__(config, rank)
        self.keys = keys = config.workload
        mesh, on_gpu = rank.mesh, rank.device.type == "cuda"
        replicas = cut(range(keys.batch_size), mesh.data.size * mesh.fsdp.size)
        samples = replicas[mesh.data.rank * mesh.fsdp.size + mesh.fsdp.rank]
        self.batches = Batches(keys, config.seed, samples, rank.device)

        rows, columns = token_grid(keys)
        shards = cut(range(rows * columns), mesh.ulysses.size)
        self.kernel = choose_kernel(rank.device, rank.dtype, keys.width // keys.heads)
        attend = partial(ulysses, mesh.ulysses, [len(shard) for shard in shards], self.kernel)
        torch.manual_seed(config.seed)  # every rank builds the same weights, on its CPU
        self.model = AudioDiT(keys, attend, shards[mesh.ulysses.rank], rank.device)

        self.compiled = self.wants("compile", on_gpu)
        if self.compiled:
            for block in self.model.blocks:
                for half in ("before", "after"):
                    setattr(block, half, compiled(getattr(block, half)))
        self.replica = training.distribute(self.model, self.model.blocks, mesh, rank.device, rank.dtype)
        self.parameters = list(self.model.parameters())
        self.weight_bytes = sum(map(training.local_bytes, self.parameters))
        self.optimizer = torch.optim.AdamW(self.parameters, keys.learning_rate, fused=True)
        self.losses: list[Tensor] = []
        self.first_gradients = torch.empty(0)

    def run(self) -> None:
        with self._settings():
            loss = self._loss(next(self.batches))
            loss.backward()
        if not self.losses:  # before any update, rounding has not yet moved the layouts apart
            self.first_gradients = self._gradients()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.detach())

    def plain_outputs(self) -> dict[str, Tensor]:
        if not self.compiled:
            return {}
        before = self.batches.generator.get_state()
        try:
            with self._settings(), torch.compiler.set_stance("force_eager"):
                loss = self._loss(next(self.batches))
                loss.backward()
            return {"output": self._gradients(), "loss": loss.detach()[None]}
        finally:
            self.optimizer.zero_grad()
            self.batches.generator.set_state(before)

    def _gradients(self) -> Tensor:
        gradients = (training.whole(p.grad) for p in self.parameters if p.grad is not None)
        return torch.cat([_thinned(gradient).cpu() for gradient in gradients])

    def _loss(self, batch: Batch) -> Tensor:
        """Return this rank's share of the mean loss over the global batch."""
        device, dtype, keys = self.rank.device, self.rank.dtype, self.keys
        noisy = torch.lerp(batch.noise, batch.data, batch.t.view(-1, 1, 1, 1))
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            velocity = self.replica(noisy, batch.t, batch.text, batch.pooled)
        error = velocity - self.model.patches(batch.data - batch.noise)
        return error.square().sum() / (keys.batch_size * keys.y_res * keys.x_res)

    @contextmanager
    def _settings(self) -> Iterator[None]:
        """Set the matmul precision and how DDP is compiled, and restore both afterwards.

        Both are process-wide, and the next point must not inherit them.
        """
        before = torch.get_float32_matmul_precision()
        if self.keys.tf32 and self.rank.device.type == "cuda":
            torch.set_float32_matmul_precision("high")
        try:
            # Half blocks are small enough for DDP to overlap its transfers without more graph breaks.
            with torch_internals.without_ddp_graph_breaks():
                yield
        finally:
            torch.set_float32_matmul_precision(before)

    def _global_losses(self) -> Tensor:
        return torch.stack(self.rank.gather(torch.stack(self.losses).cpu())).sum(0)

    def outputs(self) -> dict[str, Tensor]:
        losses = self._global_losses()
        return {"output": self.first_gradients, "loss": losses[:1], "losses": losses}

    def columns(self, latencies: list[float]) -> dict[str, Cell]:
        step_s, samples = statistics.median(latencies), self.keys.batch_size
        return {
            "parameters": sum(parameter.numel() for parameter in self.parameters),
            "token_grid": "{}x{}".format(*token_grid(self.keys)),
            "steps_per_s": 1 / step_s,
            "samples_per_s": samples / step_s,
            "total_hours": self.keys.total_steps * step_s / 3600,
            "loss": float(self._global_losses()[-1]),
            "tflops": 3 * samples * self.model.flops() / step_s / 1e12,  # backward is twice forward
            "attention_backend": self.kernel.backend,
            "compiled": self.compiled,
        }


def _thinned(x: Tensor) -> Tensor:
    """Return evenly spaced values of `x`. The stride is odd, so that they come from many columns."""
    return x.flatten()[:: x.numel() // _SAVED_VALUES | 1]
