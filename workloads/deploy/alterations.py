"""This module finds a user's changes to a transformer that an adapter or a split would silently drop."""

import functools
import inspect
from collections.abc import Container, Hashable, Iterable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import nn

from parallel import torch_internals
from workloads.diffusion import diffusers_internals
from workloads.diffusion.adapter import Adapter

# An adapter knows the layers of these packages: those that diffusers builds, LoRAs, and ours.
_OURS = ("workloads.", "parallel.")
_KNOWN = ("diffusers.", "torch.nn.modules.", "peft.", *_OURS)
_DECORATORS = ("torch.", "typing_extensions")  # these wrap methods of the known packages


def under_adapter(
    net: Any, adapter: type[Adapter], trusted: Container[type], taken_over: Container[str] = ()
) -> Iterator[str]:
    """Yield the changes that an adapter would drop.

    It replaces `forward` and the processors, and fuses weights.

    `trusted` holds the user's classes that the adapter was written for or has brought. `taken_over` names the
    transformer's methods that `parallelize` has replaced. Hooks on the transformer itself still run.
    """
    name, modules = type(net).__name__, list(net.named_modules())
    yield from of_weights(net, net.parameters())
    for method in _replaced_methods(net, trusted, taken_over):
        advice = "; for a step cache, pass cache= instead" if method == "forward" else ""
        yield f"this {name}'s {method} has been replaced, and the replacement would be dropped{advice}"
    yield from of_layers(net, modules[1:], trusted)
    processors = [(path, vars(module).get("processor")) for path, module in modules]
    for path, processor in processors:
        if processor is None or type(processor) in trusted:
            continue
        if not _is_replaceable(processor, adapter):
            kind = type(processor).__name__
            yield f"{name}'s {path} has the attention processor {kind}, which would be dropped"
    yield from of_attention(net, processors)


def of_layers(
    net: Any, layers: Iterable[tuple[str, nn.Module]], trusted: Container[type] = ()
) -> Iterator[str]:
    """Yield the changes to these layers, given with their paths, that rebuilding them would drop."""
    name = type(net).__name__
    for path, layer in layers:
        kind = type(layer)
        if kind not in trusted and not kind.__module__.startswith(_KNOWN):
            yield f"{name}'s {path} is a {kind.__module__}.{kind.__name__}, whose own code would be dropped"
        for method in _replaced_methods(layer, trusted):
            yield f"{name}'s {path}.{method} has been replaced, and the replacement would be dropped"
        if torch_internals.forward_hooks(layer):
            yield (
                f"{name}'s {path} has a forward hook, which would be dropped or see one rank's share; "
                "only hooks on the transformer itself are kept"
            )


def of_weights(net: Any, weights: Iterable[nn.Parameter]) -> Iterator[str]:
    """Yield a reason if the weights are quantized. torchao's `quantize_` shows only in the weights' class."""
    kinds = {type(weight) for weight in weights} - {nn.Parameter}
    if kinds or getattr(net, "is_quantized", False):
        how = "".join(sorted(f" ({kind.__name__})" for kind in kinds))
        yield f"{type(net).__name__} is quantized{how}, and such weights cannot be split or joined"


def of_attention(net: Any, processors: Iterable[tuple[str, Any]]) -> Iterator[str]:
    """Yield a reason if the user chose an attention backend, because split attention runs on our kernels."""
    for path, processor in processors:
        backend = diffusers_internals.attention_backend(processor)
        if backend not in (None, "native"):
            yield (
                f"{type(net).__name__}'s {path} has the attention backend {backend}, which would be dropped; "
                "call the transformer's reset_attention_backend() first"
            )
    if not inspect.isbuiltin(F.scaled_dot_product_attention):
        yield "torch's scaled_dot_product_attention has been replaced, and the replacement would be dropped"


def users_classes(net: nn.Module) -> set[type]:
    """Return the classes of the transformer's modules and attention processors that the user wrote."""
    parts = [*net.modules(), *(vars(module).get("processor") for module in net.modules())]
    return {type(part) for part in parts if part is not None and not type(part).__module__.startswith(_KNOWN)}


def users_code(net: nn.Module, taken_over: Container[str] = ()) -> Iterator[tuple[Hashable, str]]:
    """Yield each class, method and hook's id of the user's that runs within `forward`, with its name."""
    for kind in users_classes(net):
        yield kind, f"the class {kind.__module__}.{kind.__name__}"
    for method in _replaced_methods(net, (), taken_over):
        yield getattr(net, method), f"its replaced {method}"
    for path, layer in list(net.named_modules())[1:]:
        for method in _replaced_methods(layer, ()):
            yield getattr(layer, method), f"the replaced {path}.{method}"
        processor = vars(layer).get("processor")
        if processor is not None and not _is_original(type(processor).__call__):
            yield type(processor).__call__, f"the replaced {type(processor).__name__}.__call__"
        for hook in torch_internals.forward_hooks(layer):
            yield hook, f"the hook on {path}"


def _is_replaceable(processor: Any, adapter: type[Adapter]) -> bool:
    """Return whether the adapter's attention processors compute the same as this processor."""
    kind = type(processor)
    if kind.__module__.startswith(_OURS):
        return True
    named = kind.__name__ in (*Adapter.replaces_processors, *adapter.replaces_processors)
    return named and kind.__module__.startswith("diffusers.") and _is_original(kind.__call__)


def _replaced_methods(
    module: Any, trusted: Container[type], taken_over: Container[str] = ()
) -> Iterator[str]:
    """Name the methods that were replaced on this module, and `forward` if it was replaced on its class."""
    kind: Any = type(module)
    for name in vars(module).keys() & _method_names(kind):
        # Removing one of diffusers' hooks leaves the class's method on the instance.
        if name not in taken_over and getattr(module, name) != getattr(kind, name).__get__(module):
            yield name
    if kind not in trusted and not _is_original(kind.forward):
        yield "forward"


@functools.cache
def _method_names(kind: type) -> set[str]:
    return {name for name in dir(kind) if inspect.isfunction(inspect.getattr_static(kind, name))}


def _is_original(function: Any) -> bool:
    """Return whether a known package defined this function, and every function that it wraps.

    `functools.wraps` copies a function's `__module__`, but its globals still tell where it was written.
    """
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith((*_KNOWN, *_DECORATORS)):
        return False
    return not hasattr(function, "__wrapped__") or _is_original(function.__wrapped__)
