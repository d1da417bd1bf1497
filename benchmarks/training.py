"""Time a step of `audio_train` against the same model in a plain eager loop.

python -m benchmarks.training workload.batch_size=128
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import harness
from benchmarks.harness import DEVICE
from workloads.audio_train.data import Batches
from workloads.audio_train.model import AudioDiT
from workloads.audio_train.spec import token_grid
from workloads.config import PointConfig


def plain_step(config: PointConfig[Any]) -> Callable[[], None]:
    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)

    keys, dtype = config.workload, getattr(torch, config.dtype)
    rows, columns = token_grid(keys)
    model = AudioDiT(keys, attend, range(rows * columns), DEVICE).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), keys.learning_rate)
    batches = Batches(keys, config.seed, range(keys.batch_size), DEVICE)

    def step() -> None:
        data, noise, t, text, pooled = next(batches)
        with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
            velocity = model(torch.lerp(noise, data, t.view(-1, 1, 1, 1)), t, text, pooled)
        F.mse_loss(velocity.float(), model.patches(data - noise)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    for config in harness.configs("workload=audio_train", *harness.parser(__doc__).parse_args().overrides):
        torch.set_float32_matmul_precision("high" if config.workload.tf32 else "highest")
        runs = {"shardsweep": harness.build(config).run, "a plain eager loop": plain_step(config)}
        harness.show(f"audio_train, batch {config.workload.batch_size}", harness.race(runs, config))


if __name__ == "__main__":
    main()
