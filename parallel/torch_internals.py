"""This module holds every use of a private part of torch, so that an upgrade has one file to fix."""

import sys
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import _pytree

TensorT = TypeVar("TensorT", bound=Tensor)

_DYNAMO = "torch._dynamo"

# They walk the tensors in nested arguments.
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only

# SDPA's fused backends, forward and backward. Unlike SDPA they return the log-sum-exp, which ring needs.
_SDPA = {
    "cudnn": "cudnn_attention",
    "efficient": "efficient_attention",
    "flash": "flash_attention",
    "flash_cpu": "flash_attention_for_cpu",
}
ATTENTION = {name: getattr(torch.ops.aten, f"_scaled_dot_product_{op}") for name, op in _SDPA.items()}
ATTENTION_BACKWARD = {
    name: getattr(torch.ops.aten, f"_scaled_dot_product_{op}_backward") for name, op in _SDPA.items()
}


def sdpa_choice(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> int:
    """Return the value of the `SDPBackend` that SDPA would run."""
    return torch._fused_sdp_choice(q, k, v, is_causal=causal)


def addmm_gelu(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Compute `gelu(bias + x @ weight)` in one kernel."""
    return torch._addmm_activation(bias, x, weight, use_gelu=True)


def scaled_mm(x: Tensor, weight: Tensor, by_row: Tensor, by_column: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `x @ weight * by_row * by_column + bias` from FP8 to bfloat16. A scale may be one number."""
    return torch._scaled_mm(x, weight, by_row, by_column, bias, out_dtype=torch.bfloat16, use_fast_accum=True)


def version(x: Tensor) -> int | None:
    """Return a number that grows when `x` is changed in place, or None for an inference tensor."""
    return None if x.is_inference() else x._version


def tensor_without_data(kind: type[TensorT], dtype: torch.dtype, device: torch.device) -> TensorT:
    """Return a tensor of a class whose `__torch_dispatch__` answers for its values, and for its shape."""
    tensor = Tensor._make_wrapper_subclass(
        kind, (0,), dtype=dtype, device=device, dispatch_sizes_strides_policy="sizes"
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # or C++ code that asks for its memory would crash
    return tensor


def forward_hooks(module: torch.nn.Module) -> list[int]:
    """Return the ids of the handles of the hooks that run before and after a module's `forward`."""
    return [*module._forward_pre_hooks, *module._forward_hooks]


# CUDA.


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def stall_stream(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def built_architectures() -> list[str]:
    """Return the GPU architectures that torch has code for.

    Unlike `get_arch_list`, this works without a usable GPU.
    """
    return (getattr(torch._C, "_cuda_getArchFlags", str)() or "").split()


# The compiler.


def has_compiled() -> bool:
    """Return whether this process has compiled any function since the compiler was last reset."""
    return _DYNAMO in sys.modules and bool(sys.modules[_DYNAMO].convert_frame.input_codes.seen)


def is_compiler_error(error: BaseException) -> bool:
    return type(error).__module__.startswith((_DYNAMO, "torch._inductor"))


def set_recompile_limit(limit: int) -> None:
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = limit


def recompile_limit(limit: int) -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=limit, accumulated_recompile_limit=limit)


def is_compiled(module: torch.nn.Module) -> bool:
    """Return whether the module came from `torch.compile`, or has had its `compile` called."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def without_ddp_graph_breaks() -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(optimize_ddp=False)


# Process groups and the elastic agent.


def collectives_started() -> dict[str, int]:
    """Count the collectives that this rank has started in each group, by a name that its peers share."""
    counts = {}
    groups: dict[Any, Any] = dist.distributed_c10d._world.pg_group_ranks
    for group, ranks in list(groups.items()):
        with suppress(RuntimeError, AttributeError):  # not every backend counts
            counts[f"{group.group_name}@{min(ranks)}"] = group._get_sequence_number_for_group()
    return counts


def fake_process_group(rank: int, size: int, device_type: str) -> dist.ProcessGroup:
    """Return a group with no peers, whose collectives return at once.

    `new_group` would need the whole process to be one rank of a world of that size.
    """
    from torch._C._distributed_c10d import FakeProcessGroup  # only forecasts need it

    group, custom = dist.ProcessGroup(dist.HashStore(), rank, size), dist.ProcessGroup.BackendType.CUSTOM
    group._register_backend(torch.device(device_type), custom, FakeProcessGroup._create_internal(rank, size))
    group._set_default_backend(custom)
    return group


def join_fake_world(rank: int, size: int) -> None:
    """Make the default group a fake one."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)


class AgentHooks:
    """AgentHooks gives public names to the hooks of `LocalElasticAgent`.

    List it before that class in the bases.
    """

    def monitor(self) -> Any:
        """Return a `RunResult`. The agent calls this in a loop while the ranks run."""
        raise NotImplementedError

    def before_shutdown(self) -> None:
        raise NotImplementedError

    def rank_processes(self) -> list[Any]:
        return list(self._pcontext._pc.processes)  # type: ignore[attr-defined]

    def _monitor_workers(self, worker_group: Any) -> Any:
        return self.monitor()

    def _exit_barrier(self) -> None:
        """Skip torch's barrier between nodes, which waits in vain once another node's ranks have failed."""

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        self.before_shutdown()
        super()._shutdown(*args, **kwargs)  # type: ignore[misc]
