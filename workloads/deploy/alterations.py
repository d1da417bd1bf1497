"""Finds what a user has changed in a transformer, and an adapter or a split would drop."""

import functools
import inspect
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import nn

from parallel import torch_internals

# The packages whose layers an adapter knows: those that diffusers builds, LoRAs, and its own.
_OURS = ("workloads.", "parallel.")
_KNOWN = ("diffusers.", "torch.nn.modules.", "peft.", *_OURS)
_DECORATORS = ("torch.", "typing_extensions")  # that those packages put around their own methods
# diffusers' own, for which an adapter's compute the same.
_PLAIN_PROCESSORS = {
    "AttnProcessor",
    "AttnProcessor2_0",
    "FusedAttnProcessor2_0",
    "JointAttnProcessor2_0",
    "FusedJointAttnProcessor2_0",
    "FluxAttnProcessor",
    "WanAttnProcessor",
    "Flux2AttnProcessor",
    "Flux2ParallelSelfAttnProcessor",
    "HunyuanVideoAttnProcessor2_0",
    "QwenDoubleStreamAttnProcessor2_0",
    "ZSingleStreamAttnProcessor",
}


def under_adapter(net: Any, taken_over: Container[str] = ()) -> Iterator[str]:
    """An adapter brings its own forward pass and attention processors, and joins weights.

    `taken_over` names the transformer's methods that `parallelize` has replaced. Hooks on the transformer
    itself still run.
    """
    name, modules = type(net).__name__, list(net.named_modules())
    yield from of_weights(net, net.parameters())
    for method in _replaced_methods(net, taken_over):
        advice = "; for a step cache, pass cache= instead" if method == "forward" else ""
        yield f"this {name}'s {method} has been replaced, and the replacement would be dropped{advice}"
    yield from of_layers(net, modules[1:])
    processors = [(path, vars(module).get("processor")) for path, module in modules]
    for path, processor in processors:
        if processor is not None and not _is_plain(processor):
            kind = type(processor).__name__
            yield f"{name}'s {path} has the attention processor {kind}, which would be dropped"
    yield from of_attention(net, processors)


def of_layers(net: Any, layers: Iterable[tuple[str, nn.Module]]) -> Iterator[str]:
    """Check layers of `net`, given with their paths, that will be rebuilt or not called as they were."""
    name = type(net).__name__
    for path, layer in layers:
        kind = type(layer)
        if not kind.__module__.startswith(_KNOWN):
            yield f"{name}'s {path} is a {kind.__module__}.{kind.__name__}, whose own code would be dropped"
        for method in _replaced_methods(layer):
            yield f"{name}'s {path}.{method} has been replaced, and the replacement would be dropped"
        if torch_internals.has_forward_hooks(layer):
            yield (
                f"{name}'s {path} has a forward hook, which would be dropped or see one rank's share; "
                "only hooks on the transformer itself are kept"
            )


def of_weights(net: Any, weights: Iterable[nn.Parameter]) -> Iterator[str]:
    """torchao's `quantize_` leaves no mark on the model, but gives its weights a class of their own."""
    kinds = {type(weight) for weight in weights} - {nn.Parameter}
    if kinds or getattr(net, "is_quantized", False):
        how = "".join(sorted(f" ({kind.__name__})" for kind in kinds))
        yield f"{type(net).__name__} is quantized{how}, and such weights cannot be split or joined"


def of_attention(net: Any, processors: Iterable[tuple[str, Any]]) -> Iterator[str]:
    """Attention among ranks runs on kernels that we choose."""
    for path, processor in processors:
        backend = getattr(processor, "_attention_backend", None)
        if (backend := getattr(backend, "value", backend)) not in (None, "native"):
            yield (
                f"{type(net).__name__}'s {path} has the attention backend {backend}, which would be dropped; "
                "call the transformer's reset_attention_backend() first"
            )
    if not inspect.isbuiltin(F.scaled_dot_product_attention):
        yield "torch's scaled_dot_product_attention has been replaced, and the replacement would be dropped"


def _is_plain(processor: Any) -> bool:
    kind = type(processor)
    theirs = kind.__name__ in _PLAIN_PROCESSORS and kind.__module__.startswith("diffusers.")
    return kind.__module__.startswith(_OURS) or (theirs and _is_original(kind.__call__))


def _replaced_methods(module: Any, taken_over: Container[str] = ()) -> Iterator[str]:
    """Name the methods that were replaced on this module, and `forward` if it was replaced on its class."""
    kind: Any = type(module)
    for name in vars(module).keys() & _method_names(kind):
        # Removing one of diffusers' hooks leaves the class's own method on the instance.
        if name not in taken_over and getattr(module, name) != getattr(kind, name).__get__(module):
            yield name
    if not _is_original(kind.forward):
        yield "forward"


@functools.cache
def _method_names(kind: type) -> set[str]:
    return {name for name in dir(kind) if inspect.isfunction(inspect.getattr_static(kind, name))}


def _is_original(function: Any) -> bool:
    """`functools.wraps` copies a function's `__module__`, but its globals still tell where it was written."""
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith((*_KNOWN, *_DECORATORS)):
        return False
    return not hasattr(function, "__wrapped__") or _is_original(function.__wrapped__)
