"""This module finds what `parallelize` cannot do. Each `of_*` function yields reasons to refuse."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

from torch import nn

from parallel import torch_internals
from parallel.fetching import source_of
from parallel.layout import Layout
from parallel.rules import Limits, why_not
from parallel.tensor import Norm, Plan, Row
from workloads.deploy.calls import Forward
from workloads.deploy.limits import AXES, OTHER_AXES
from workloads.diffusion import diffusers_internals
from workloads.diffusion.adapter import Adapter
from workloads.spec import BadInput

# After a split, these methods would not find their layers, or would undo the exchange between ranks.
TOO_LATE = (
    "add_adapter",
    "compile",
    "compile_repeated_blocks",
    "enable_cache",
    "enable_group_offload",
    "enable_layerwise_casting",
    "enable_model_cpu_offload",
    "enable_parallelism",
    "enable_sequential_cpu_offload",
    "fuse_qkv_projections",
    "load_ip_adapter",
    "load_lora_adapter",
    "load_lora_weights",
    "save_pretrained",
    "set_attention_backend",
    "set_attn_processor",
    "unfuse_qkv_projections",
)
# These would silently pass over the matrices that a block fetches, as its layers do not hold them.
NEED_ALL_WEIGHTS = ("state_dict", "load_state_dict")
TAKEN_OVER = ("forward", *TOO_LATE, *NEED_ALL_WEIGHTS)  # the transformer's methods that we may have replaced


def raise_first(reasons: Iterable[str]) -> None:
    """Raise `BadInput` with the first of these reasons, if there is one."""
    for reason in reasons:
        raise BadInput(reason)


def of_layout(layout: Layout) -> Iterator[str]:
    for axis, degree in layout.degrees.items():
        if axis in OTHER_AXES:
            yield f"{axis}={degree} cannot be deployed: {OTHER_AXES[axis]}"


def of_pipeline(pipe: Any) -> Iterator[str]:
    if getattr(pipe, "controlnet", None) is not None:
        yield f"{type(pipe).__name__} has a ControlNet, whose residuals would be dropped"
    if hasattr(pipe, "pag_applied_layers"):
        yield f"{type(pipe).__name__} swaps attention processors during its call, for PAG"


def of_transformer(net: Any, adapter: type[Adapter] | None, layout: Layout) -> Iterator[str]:
    name = type(net).__name__
    if isinstance(inspect.unwrap(net.forward, stop=lambda f: isinstance(f, Forward)), Forward):
        yield f"this {name} has been parallelized already; for another layout, build the pipeline again"
    for module in net.modules():
        if torch_internals.is_compiled(module):
            yield "the transformer has been compiled; leave that out, and pass compile=True"
        if diffusers_internals.has_accelerate_hook(module):
            yield f"{name} has accelerate's hooks, for CPU offload or a device map; pass offload= instead"
        for hook in diffusers_internals.hooks(module):
            yield f"{name} has diffusers' hook {hook}, which does not work on a split model; remove it"
        if "IPAdapter" in type(getattr(module, "processor", None)).__name__:
            yield f"{name} has an IP-Adapter, whose image would be dropped"
    heads = adapter.heads_of(net)[0] if adapter else getattr(net, "config", {}).get("num_attention_heads")
    if reason := why_not(layout, Limits(axes=AXES, heads=heads, shards_weights=True)):
        yield f"{name}: {reason}"


def of_tensor_plan(module: nn.Module, plan: Plan, ranks: int) -> Iterator[str]:
    layers: dict[str, Any] = dict(module.named_modules())
    for path, how in plan.items():
        if path not in layers or isinstance(how, Norm):
            continue
        features = layers[path].weight.shape[1 if isinstance(how, Row) else 0]
        for part in how.parts:
            width = features * part // sum(how.parts)
            if width % ranks:
                yield f"tensor must divide the width of {path}: {ranks} does not divide {width}"


def require_unused(net: Any, arguments: Mapping[str, Any]) -> None:
    """Raise `BadInput` if one of these arguments, which a split transformer cannot take, has a value."""
    for name, value in arguments.items():
        is_empty = isinstance(value, dict | list | tuple) and not value
        if value is None or value is False or is_empty:
            continue
        kind = "input"
        if "controlnet" in name:
            kind = "ControlNet input"
        elif name.startswith("ip_"):
            kind = "IP-Adapter input"
        raise BadInput(f"a parallel {type(net).__name__} cannot take the {kind} {name}")


def seal(owner: Any) -> None:
    """Make the methods that no longer work on this pipeline or transformer raise `BadInput`."""
    for name in TOO_LATE:
        _forbid(owner, name, "cannot be called after parallelize, which has rebuilt the transformer")
    if isinstance(owner, nn.Module) and any(map(source_of, owner.modules())):
        for name in NEED_ALL_WEIGHTS:
            _forbid(owner, name, "would leave out offloaded or sharded weights; call it before parallelize")


def _forbid(owner: Any, method: str, why: str) -> None:
    def refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise BadInput(f"{method} {why}")

    if hasattr(type(owner), method):
        setattr(owner, method, refuse)
