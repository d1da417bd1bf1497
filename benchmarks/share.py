"""This benchmark times one rank's share of each 8-way split against the whole generation, on one device.

torch's fake process group stands in for the peers, so transfers take no time and bring noise.
This bounds each strategy's scaling by its kernels alone.

    python -m benchmarks.share model=pixart
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from benchmarks import harness
from parallel import torch_internals
from parallel.comm import Group, Transfer
from parallel.layout import Axis
from parallel.mesh import Mesh
from workloads.kernels import e4m3

T = TypeVar("T")


@cache
def _noise(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if dtype == torch.uint8 and len(shape) > 3:  # FP8 attention's packed heads
        heads = torch.randn(1, shape[:-2].numel(), shape[-2], shape[-1] - e4m3.TRAILER, device=harness.DEVICE)
        return e4m3.pack(heads).view(shape)
    return torch.randn(shape, dtype=dtype, device=harness.DEVICE)


class _Receiving(Group):
    """This group receives noise. An unwritten buffer may hold NaNs, which would spoil checks and timings."""

    def _start(self, kind: str, to: dict[int, int], result: T, issue: Callable[[], Any]) -> Transfer[T]:
        if kind not in ("all_reduce", "send"):
            result = torch_internals.tree_map_only(Tensor, lambda x: _noise(x.shape, x.dtype), result)
        return super()._start(kind, to, result, issue)


class _FakeMesh(Mesh):
    def _connect(self, axis: Axis) -> Group:
        return _Receiving(self.traffic, super()._connect(axis).process_group)


def main() -> None:
    given = ["model=pixart", *harness.parser(__doc__).parse_args().overrides]
    (whole,) = harness.configs(*given, "parallel=ulysses", "degree=1")
    splits = harness.configs("parallel=ulysses,ring,tensor,patch,pipefusion", "degree=8", *given)
    # Rank 1's stage is neither the first nor the last, and is among the longest.
    torch_internals.join_fake_world(rank=1, size=splits[0]["n_gpus"])
    ranks = {str(config.layout): harness.build(config, mesh=_FakeMesh) for config in [whole, *splits]}
    seconds = harness.race({layout: rank.run for layout, rank in ranks.items()}, whole)
    notes = {layout: f"{rank.tuning()['attention_backend']} attention" for layout, rank in ranks.items()}
    harness.show(f"{whole.model.name}, {whole.workload.height} px", seconds, notes)


if __name__ == "__main__":
    main()
