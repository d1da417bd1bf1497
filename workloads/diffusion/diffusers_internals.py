"""This module holds every private name of diffusers that we use, so a new release is checked in one place.

The planner imports this module, so it imports diffusers only when it must.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def context_plan(net: Any) -> Mapping[str, Any]:
    """Return where a transformer, or its class, cuts and gathers its tokens. It is empty if unknown."""
    return getattr(net, "_cp_plan", None) or {}


def tensor_plan(net: Any) -> Mapping[str, Any]:
    """Return how a transformer, or its class, splits its layers. It is empty if unknown."""
    return getattr(net, "_tp_plan", None) or {}


def plan_entry(entry: Any) -> Any:
    """Unwrap an entry that a plan marks as `Conditional`, because only some configs have its module."""
    from diffusers.models import _modeling_parallel

    conditional = getattr(_modeling_parallel, "Conditional", ())  # new in diffusers 0.44
    return entry.value if isinstance(entry, conditional) else entry


def packed_columns(layer: Any) -> Sequence[int]:
    """Return the widths of the parts that a linear layer packs into its output."""
    return layer._tp_packed_col_blocks


def packed_rows(layer: Any) -> Sequence[int]:
    """Return the widths of the parts that a linear layer takes side by side."""
    return layer._tp_packed_row_blocks


def repeated_blocks(net: Any) -> Sequence[str]:
    """Return the names of the classes of block that diffusers would compile."""
    return getattr(net, "_repeated_blocks", None) or ()


def float32_modules(net: Any) -> set[str]:
    """Return the names of the modules whose weights stay in float32 under any dtype."""
    return set(net._keep_in_fp32_modules or ())


def ignored_tensors(net: Any) -> Sequence[str]:
    """Return patterns for the stored tensors that a model is known not to use."""
    return net._keys_to_ignore_on_load_unexpected or ()


def lora_parts(pipeline: Any) -> Sequence[str]:
    """Return the parts of a pipeline that `load_lora_weights` changes."""
    return getattr(pipeline, "_lora_loadable_modules", ())


def hooks(module: Any) -> Iterable[str]:
    """Return the names of diffusers' hooks on a module, such as those of its caches."""
    return getattr(getattr(module, "_diffusers_hook", None), "hooks", None) or ()


def has_lora(net: Any) -> bool:
    """Return whether a LoRA is attached to a transformer or an encoder."""
    return bool(getattr(net, "peft_config", None))


def has_accelerate_hook(module: Any) -> bool:
    return hasattr(module, "_hf_hook")


def attention_backend(processor: Any) -> str | None:
    """Return the backend that `set_attention_backend` has given an attention processor."""
    backend = getattr(processor, "_attention_backend", None)
    return getattr(backend, "value", backend)


def dispatches_attention(processor: Any) -> bool:
    """Return whether an attention processor calls `dispatch_attention_fn` with its parallel config."""
    code = getattr(type(processor).__call__, "__code__", None)
    return {"dispatch_attention_fn", "_parallel_config"} <= set(getattr(code, "co_names", ()))


def set_parallel_config(processor: Any, config: object) -> None:
    """Set what an attention processor passes to `dispatch_attention_fn` as `parallel_config`."""
    processor._parallel_config = config
