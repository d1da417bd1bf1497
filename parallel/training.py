"""This module trains over a mesh with DDP or FSDP2, and counts their collectives.

Gradients are summed over every rank, never averaged. A rank's loss is therefore its share of the global one,
and shares of the batch or of the tokens may be uneven.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from parallel.mesh import Mesh

# torch 2.13 renamed them.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def distribute(
    model: nn.Module, blocks: Iterable[nn.Module], mesh: Mesh, device: torch.device, dtype: torch.dtype
) -> nn.Module:
    """Wrap a model for training over the mesh.

    `model` must start with the same weights on every rank. It computes in `dtype`, under autocast.
    """
    if mesh.fsdp.process_group is None:
        model.to(device)
        return model if mesh.layout.world_size == 1 else _replicate(model, mesh)

    shards = DeviceMesh.from_group(mesh.fsdp.process_group, device.type)
    # Weights travel as autocast would round them anyway; gradients are summed in float32.
    precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for module in (*blocks, model):
        sharded: Any = fully_shard(module, mesh=shards, mp_policy=precision)
        sharded.set_force_sum_reduction_for_comms(True)
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_custom_all_gather(_AllGather(mesh))
        sharded.set_custom_reduce_scatter(_ReduceScatter(mesh))
    return model


def whole(x: Tensor) -> Tensor:
    """Return a parameter or a gradient, gathered if it is sharded. The gather's bytes are not counted."""
    return x.full_tensor() if isinstance(x, DTensor) else x


def local_bytes(x: Tensor) -> int:
    return (x.to_local() if isinstance(x, DTensor) else x).nbytes


def _replicate(model: nn.Module, mesh: Mesh) -> nn.Module:
    """Wrap a model in DDP. Ulysses ranks hold whole weights too, so all ranks are one group of replicas."""
    group, size = mesh.everyone(), mesh.layout.world_size

    def all_reduce(_: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        mesh.traffic.sent_bytes += 2 * (size - 1) * bucket.buffer().nbytes // size
        work = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    replica = DistributedDataParallel(
        model, process_group=group, init_sync=False, gradient_as_bucket_view=True
    )
    replica.register_comm_hook(None, all_reduce)
    return replica


class _Counted:
    """This is the base of the collectives that replace FSDP2's, in order to count their bytes."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def count(self, shard: Tensor) -> None:
        self.mesh.traffic.sent_bytes += (self.mesh.fsdp.size - 1) * shard.nbytes


class _AllGather(_Counted):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> Any:
        self.count(input_tensor)
        return _all_gather(output_tensor, input_tensor, group, async_op)


class _ReduceScatter(_Counted):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any) -> None:
        self.count(output_tensor)
        _reduce_scatter(output_tensor, input_tensor, op, group)
        for replicas in (self.mesh.ulysses, self.mesh.data):
            replicas.all_reduce(output_tensor)
