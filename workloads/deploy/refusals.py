"""What `parallelize` cannot honour. Each is named before the pipeline is changed."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from torch import nn

from parallel import torch_internals
from parallel.layout import Layout
from parallel.rules import Limits, why_not
from parallel.tensor import Norm, Plan, Row
from workloads.deploy.calls import Forward
from workloads.deploy.limits import AXES, OTHER_AXES
from workloads.diffusion import diffusers_internals
from workloads.diffusion.adapter import Adapter
from workloads.spec import BadInput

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


def of_adapter(adapter: Any, net: Any) -> Iterator[str]:
    """Check the adapter that the user has passed."""
    if not (isinstance(adapter, type) and issubclass(adapter, Adapter)):
        yield f"adapter={adapter!r} must be a subclass of shardsweep.Adapter"
    name = adapter.__name__
    if inspect.isabstract(adapter):
        yield f"the adapter {name} lacks the methods {', '.join(sorted(adapter.__abstractmethods__))}"
    if adapter.__init__ is not Adapter.__init__:
        yield f"{name}.__init__ needs a sweep's config, so it would not run; use a cached_property instead"
    if not all(hasattr(net, blocks) for blocks in adapter.block_lists) or not _fits(adapter, net):
        yield f"the adapter {name} does not fit this {type(net).__name__}"
    # The nearest class that defines either method must not be passed over.
    nearest = next(kind for kind in adapter.__mro__ if vars(kind).keys() & {"positions", "read_positions"})
    if "read_positions" not in vars(nearest) and adapter.read_positions is not Adapter.read_positions:
        yield f"{name}.positions would be dropped for the pipeline's own; override read_positions too"


def _fits(adapter: type[Adapter], net: Any) -> bool:
    taken = inspect.signature(net.forward).parameters
    return all(
        name in taken for name in (*adapter.step_arguments, *adapter.prompt_arguments)
    ) and adapter.fits(net)


def of_transformer(net: Any, adapter: type[Adapter] | None, layout: Layout) -> Iterator[str]:
    name = type(net).__name__
    if isinstance(inspect.unwrap(net.forward, stop=lambda f: isinstance(f, Forward)), Forward):
        yield f"this {name} has been parallelized already; for another layout, build the pipeline again"
    for module in net.modules():
        if torch_internals.is_compiled(module):
            yield "the transformer has been compiled; leave that out, and pass compile=True"
        if diffusers_internals.has_accelerate_hook(module):
            yield f"{name} has accelerate's hooks, for CPU offload or a device map; keep it on one device"
        for hook in diffusers_internals.hooks(module):
            yield f"{name} has diffusers' hook {hook}, which knows nothing of the split"
        if "IPAdapter" in type(getattr(module, "processor", None)).__name__:
            yield f"{name} has an IP-Adapter, whose image would be dropped"
    heads = adapter.heads_of(net)[0] if adapter else getattr(net, "config", {}).get("num_attention_heads")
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
