"""This module splits a transformer that has no adapter, by following its `_cp_plan` and `_tp_plan`."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.hooks.tensor_parallel import PackedColwiseParallel, PackedRowwiseParallel
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from parallel import tensor
from parallel.layout import Layout
from parallel.mesh import Mesh
from parallel.tensor import Column, Plan, Row
from workloads.deploy import alterations, dispatch, refusals
from workloads.deploy.offloaded import OffloadedBlocks
from workloads.deploy.peers import describe
from workloads.deploy.shards import Shards
from workloads.diffusion import diffusers_internals
from workloads.diffusion.adapter import Arguments
from workloads.diffusion.engine.blocks import through_loras
from workloads.offloading.blocks import Offload
from workloads.runtime.tuning import compiler_settings
from workloads.spec import BadInput

_STYLES: dict[str, Column | Row] = {
    "colwise": Column(),
    "rowwise": Row(),
    "rowwise_split_input": Row(whole_input=True),
}
_TEXT_MASKS = ("encoder_hidden_states_mask", "encoder_attention_mask")
# Inputs that follow the tokens, and that no plan cuts.
_UNCUT = ("controlnet", "ip_adapter", "kv_cache_mode")


def why_not(net: Any, layout: Layout, compile: bool) -> Iterator[str]:
    """Yield the reasons why this transformer cannot be split by its plans."""
    name = type(net).__name__
    if compile and not diffusers_internals.repeated_blocks(net):
        yield f"compile=True compiles a model's _repeated_blocks, and {name} names none"
    if layout.ulysses * layout.ring > 1:
        if not diffusers_internals.context_plan(net):
            yield f"ulysses and ring need an adapter or a _cp_plan, and this {name} has neither"
        if flaw := _flaw(net):
            yield f"{name}'s _cp_plan cannot be followed: {flaw}"
        for path, attention in _attentions(net):
            if not diffusers_internals.dispatches_attention(attention.processor):
                kind = type(attention.processor).__name__
                yield f"{name}'s {path} has the processor {kind}, which does not use dispatch_attention_fn"
        yield from alterations.of_attention(net, ((path, x.processor) for path, x in _attentions(net)))
    if layout.tensor > 1:
        if not diffusers_internals.tensor_plan(net):
            yield f"tensor needs an adapter or a _tp_plan, and this {name} has neither"
        if any(getattr(module, "fused_projections", False) for module in net.modules()):
            yield f"{name}'s _tp_plan does not cover fused projections; call unfuse_qkv_projections() first"
        heads = getattr(net, "config", {}).get("num_key_value_heads") or 0
        if heads % layout.tensor:
            yield f"tensor must divide {name}'s key-value heads: {layout.tensor} does not divide {heads}"
        yield from alterations.of_weights(net, net.parameters())
        plan = _tensor_plan(net)
        yield from alterations.of_layers(net, ((path, net.get_submodule(path)) for path in plan))
        yield from refusals.of_tensor_plan(net, plan, layout.tensor)


def _flaw(net: Any) -> str | None:
    """Return what is known to be wrong with this transformer's `_cp_plan`, or None."""
    if not _attentions(net):
        return "the model has no attention processors, through which the ranks would exchange keys"
    if getattr(net, "config", {}).get("is_amplify_history"):  # Helios
        return "with is_amplify_history, a shard cannot tell where the history ends"
    plan = diffusers_internals.context_plan(net)
    if hasattr(net, "cross_attn_rope") and "cross_attn_rope" not in plan:  # LTX-2
        return "it cuts the video's tokens, but not their positions in cross_attn_rope"
    return None


class Planned:
    """A Planned splits a transformer by its plans. Calling it runs the model's original `forward`."""

    def __init__(self, net: Any, mesh: Mesh, compile: bool, offload: Offload | None = None) -> None:
        self.net, self.compile, self._forward = net, compile, net.forward
        self.shards = Shards(type(net).__name__, mesh)
        self._masks = [name for name in _TEXT_MASKS if name in inspect.signature(net.forward).parameters]
        self.hooks: list[RemovableHandle] = []
        self._with_lora: bool | None = None
        if mesh.tensor.size > 1:
            tensor.split(net, _tensor_plan(net), mesh.tensor)
            tensor.connect(net, mesh.tensor)
        if self.shards.count > 1:
            for _, attention in _attentions(net):
                attention.processor = dispatch.rerouted(attention.processor, self.shards)
        if compile:
            for module in net.modules():
                if type(module).__name__ in diffusers_internals.repeated_blocks(net):
                    module.forward = torch.compile(module.forward)
        self._offloaded = OffloadedBlocks(net, offload) if offload else None

    def refresh(self) -> None:
        """Do nothing: the model's original `forward` runs, so it follows any change since the split."""

    def __call__(self, given: Arguments) -> Any:
        if self.shards.count > 1:
            given = self._cut_arguments(given)
            self._place_hooks()
        try:
            with compiler_settings() if self.compile else nullcontext():
                return self._forward(**given)
        finally:
            if self._offloaded:
                self._offloaded.release()

    def _cut_arguments(self, given: Arguments) -> Arguments:
        """Return the arguments of `forward`, with this rank's shard of each one that the plan cuts."""
        nested: Arguments = {}
        for options in given.values():
            if isinstance(options, dict):
                nested |= options
        uncut = {name: x for name, x in (given | nested).items() if any(part in name for part in _UNCUT)}
        refusals.require_unused(self.net, uncut)
        given = given | self._longer_text(given)
        self.shards.start(describe(given, contents=False))
        entry = diffusers_internals.plan_entry(diffusers_internals.context_plan(self.net).get("", {}))
        if "hidden_states" in entry and _has_timestep_for_each_token(given):
            entry = {"timestep": replace(entry["hidden_states"], expected_dims=2), **entry}
        return given | self._cut(given, entry)

    def _longer_text(self, given: Arguments) -> Arguments:
        """Pad and mask a text that has fewer tokens than ranks, and return the changed arguments."""
        text = given.get("encoder_hidden_states")
        if not self._masks or not isinstance(text, Tensor) or text.shape[1] >= self.shards.count:
            return {}
        name, missing = self._masks[0], self.shards.count - text.shape[1]
        mask = text.new_ones(text.shape[:2], dtype=torch.bool) if given.get(name) is None else given[name]
        if mask.ndim != 2:
            return {}
        return {"encoder_hidden_states": F.pad(text, (0, 0, 0, missing)), name: F.pad(mask, (0, missing))}

    def _place_hooks(self) -> None:
        """Hook the modules that the plan names.

        Unloading a LoRA removes the hooks, so they are placed again.
        """
        if self._with_lora != diffusers_internals.has_lora(self.net):
            self._with_lora = diffusers_internals.has_lora(self.net)
            for hook in self.hooks:
                hook.remove()
            entries = _entries(self.net, diffusers_internals.context_plan(self.net))
            self.hooks = [hook for _, module, entry in entries for hook in self._hook(module, entry)]

    def _hook(self, module: nn.Module, entry: Any) -> Iterator[RemovableHandle]:
        if not isinstance(entry, Mapping):
            yield module.register_forward_hook(partial(self._gather_outputs, entry))
            return
        outputs = {place: how for place, how in entry.items() if isinstance(place, int)}
        if outputs:
            yield module.register_forward_hook(partial(self._cut_outputs, outputs))
        if module is not self.net and len(outputs) < len(entry):
            names = list(inspect.signature(module.forward).parameters)
            yield module.register_forward_pre_hook(partial(self._cut_inputs, entry, names), with_kwargs=True)

    def _cut(self, values: Mapping[Any, Any], entry: Mapping[Any, Any]) -> dict[Any, Any]:
        """Return this rank's shards of those `values` that the plan's `entry` names."""

        def shard(x: Any, how: Any, name: object) -> Any:
            if isinstance(how, list | tuple) and x is not None:
                return [shard(*pair, name) for pair in zip(x, how, strict=True)]
            # A plan passes over a tensor with other dimensions, such as one timestep for all tokens.
            cuts = isinstance(x, Tensor) and how.expected_dims in (None, x.ndim)
            label = name if isinstance(name, str) else "positions"  # plans cut no other outputs
            return self.shards.shard(x, how.split_dim, label) if cuts else x

        return {name: shard(values[name], how, name) for name, how in entry.items() if name in values}

    @torch.compiler.disable
    def _cut_inputs(self, entry: Any, names: list[str], _: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        placed = dict(zip(names, args, strict=False))
        return tuple((placed | self._cut(placed, entry)).values()), kwargs | self._cut(kwargs, entry)

    @torch.compiler.disable
    def _cut_outputs(self, entry: Any, _module: Any, _args: Any, output: Any) -> Any:
        outputs = dict(enumerate([output] if isinstance(output, Tensor) else output))
        outputs |= self._cut(outputs, entry)
        return outputs[0] if isinstance(output, Tensor) else tuple(outputs.values())

    @torch.compiler.disable
    def _gather_outputs(self, entry: Any, _module: Any, _args: Any, output: Any) -> Any:
        def whole(x: Tensor, how: Any) -> Tensor:
            dim = how.gather_dim % x.ndim
            return self.shards.gather(x, dim, *self.shards.lengths(dim, x))

        hows = entry if isinstance(entry, list | tuple) else [entry]
        if isinstance(output, Tensor):
            return whole(output, *hows)
        return tuple(x if how is None else whole(x, how) for x, how in zip(output, hows, strict=True))


def _has_timestep_for_each_token(given: Arguments) -> bool:
    """Return whether each token has a timestep, as in LTX's image-to-video. LTX's plan does not cut those."""
    timestep, tokens = given.get("timestep"), given.get("hidden_states")
    return isinstance(timestep, Tensor) and tokens is not None and timestep.shape == tokens.shape[:-1]


def _attentions(net: nn.Module) -> list[tuple[str, Any]]:
    return [(path, module) for path, module in net.named_modules() if hasattr(module, "processor")]


def _entries(net: nn.Module, plan: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield each module that the plan names, with its path and entry. A star matches one part of a path."""
    for path, module in net.named_modules():
        for pattern, entry in plan.items():
            if path.count(".") == pattern.count(".") and fnmatchcase(path, pattern):
                yield path, module, diffusers_internals.plan_entry(entry)


def _tensor_plan(net: Any) -> Plan:
    """Translate the transformer's `_tp_plan` into the `Plan` that `parallel.tensor` takes."""
    plan: dict[str, Column | Row] = {}
    for path, module, style in _entries(net, diffusers_internals.tensor_plan(net)):
        layer = getattr(module, "base_layer", module)
        if isinstance(style, PackedColwiseParallel):
            plan[path] = Column(tuple(style.blocks or diffusers_internals.packed_columns(layer)))
        elif isinstance(style, PackedRowwiseParallel):
            plan[path] = Row(tuple(style.blocks or diffusers_internals.packed_rows(layer)))
        elif style in _STYLES:
            plan[path] = _STYLES[style]
        else:
            raise BadInput(f"{type(net).__name__}'s _tp_plan has the unknown style {style!r} for {path}")
    return through_loras(net, plan)
