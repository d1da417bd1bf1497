"""What `parallelize` cannot honour. Each is named before the pipeline is changed."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from torch import nn

from parallel import torch_internals
from parallel.layout import Axis, Layout
from parallel.rules import Limits, why_not
from parallel.tensor import Norm, Plan, Row
from workloads.deploy.calls import Forward
from workloads.spec import BadInput

AXES = (Axis.ULYSSES, Axis.RING, Axis.TENSOR, Axis.CFG)
OTHER_AXES = {
    Axis.PIPEFUSION: "PipeFusion needs the denoising loop, which stays the pipeline's",
    Axis.PATCH: "patch parallel reuses keys from step to step, and the loop stays the pipeline's",
    Axis.DATA: "every rank returns the same result; for data parallel, start several programs",
    Axis.FSDP: "FSDP brings no ranks here; fsdp=True shards the weights over those of ulysses and ring",
}
# They would not find the layers that they look for, or would undo the exchange between ranks.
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


def of_layout(layout: Layout) -> Iterator[str]:
    for axis, degree in layout.degrees.items():
        if axis in OTHER_AXES:
            yield f"{axis}={degree} cannot be deployed: {OTHER_AXES[axis]}"


def of_pipeline(pipe: Any) -> Iterator[str]:
    if getattr(pipe, "controlnet", None) is not None:
        yield f"{type(pipe).__name__} has a ControlNet, whose residuals would be dropped"
    if hasattr(pipe, "pag_applied_layers"):
        yield f"{type(pipe).__name__} swaps attention processors during its call, for PAG"


def of_transformer(net: Any, layout: Layout) -> Iterator[str]:
    name = type(net).__name__
    if isinstance(inspect.unwrap(net.forward, stop=lambda f: isinstance(f, Forward)), Forward):
        yield f"this {name} has been parallelized already; for another layout, build the pipeline again"
    for module in net.modules():
        if torch_internals.is_compiled(module):
            yield "the transformer has been compiled; leave that out, and pass compile=True"
        if hasattr(module, "_hf_hook"):
            yield f"{name} has accelerate's hooks, for CPU offload or a device map; keep it on one device"
        if hooks := getattr(getattr(module, "_diffusers_hook", None), "hooks", None):
            yield f"{name} has diffusers' hook {next(iter(hooks))}, which knows nothing of the split"
        if "IPAdapter" in type(getattr(module, "processor", None)).__name__:
            yield f"{name} has an IP-Adapter, whose image would be dropped"
    config = getattr(net, "config", {})
    heads = config.get("num_attention_heads") or config.get("n_heads")
    if reason := why_not(layout, Limits(axes=AXES, heads=heads, shards_weights=True)):
        yield f"{name}: {reason}"


def of_tensor_plan(module: nn.Module, plan: Plan, ranks: int) -> Iterator[str]:
    layers: dict[str, Any] = dict(module.named_modules())
    for path, how in plan.items():
        if path in layers and not isinstance(how, Norm):
            features = layers[path].weight.shape[isinstance(how, Row)]
            for width in (features * part // sum(how.parts) for part in how.parts):
                if width % ranks:
                    yield f"tensor must divide the width of {path}: {ranks} does not divide {width}"


def require_unused(net: Any, arguments: Mapping[str, Any]) -> None:
    """Refuse any of a call's `arguments` that holds something."""
    for name, value in arguments.items():
        if not (value is None or value is False or (isinstance(value, dict | list | tuple) and not value)):
            kind = "ControlNet " if "controlnet" in name else "IP-Adapter " if name.startswith("ip_") else ""
            raise BadInput(f"a parallel {type(net).__name__} cannot take the {kind}input {name}")


def seal(owner: Any) -> None:
    """Refuse what would change this pipeline or transformer under the split."""
    for name in TOO_LATE:
        if hasattr(type(owner), name):

            def refuse(*_args: Any, _name: str = name, **_kwargs: Any) -> NoReturn:
                raise BadInput(f"{_name} cannot follow parallelize, which has rebuilt the transformer")

            setattr(owner, name, refuse)
