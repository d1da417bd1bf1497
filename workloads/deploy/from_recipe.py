"""This module implements `parallelize(pipe, recipe=...)`, which sets a pipeline up as `tune`'s winner ran."""

import functools
import inspect
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from workloads.deploy import parallelize as deploy
from workloads.deploy import refusals
from workloads.deploy.recipe import Recipe, read
from workloads.diffusion import fingerprint, tiles
from workloads.diffusion.diffusers_internals import has_lora
from workloads.diffusion.loading import weights
from workloads.runtime.machine import device_name
from workloads.spec import BadInput, locate

# These arguments of a call say what to draw or return, which the caller decides.
_CONTENT = re.compile(r"prompt|images?(_\d)?$|class_labels|output_type")
_SAME_WEIGHTS = 1e-5  # the fingerprint's last digit may differ


def parallelize(path: str | os.PathLike[str], pipe: Any, **given: object) -> Any:
    """Split `pipe` as the recipe at `path` says, and give its call the recipe's size and steps as defaults.

    `given` holds the other keywords of `parallelize`, which must all be at their defaults.
    """
    peers = deploy.join(pipe)
    with peers.together():
        recipe = read(path)
        refusals.raise_first(_reasons(f"the recipe {path}", recipe, pipe, peers.size, given))
        keywords = _keywords(recipe, path)
        differences = list(_differences(recipe, pipe))
    deploy.parallelize(pipe, **keywords)

    def remark(text: str) -> None:
        if peers.rank == 0:
            warnings.warn(f"the recipe {path} {text}", stacklevel=1)

    for text in differences:
        remark(text)
    if _has_other_scheduler(recipe, pipe):
        pipe.scheduler = weights.build(recipe.scheduler)
        remark("was tuned with another scheduler, which now replaces the pipeline's")
    if recipe.vae_tile and getattr(pipe, "vae", None) is not None:
        tiles.enable_tiling(pipe.vae, recipe.vae_tile)
    _check_device_when_called(recipe, pipe, remark)
    if not isinstance(pipe, nn.Module):
        _set_call_defaults(recipe, pipe, remark)
    return pipe


def _reasons(name: str, recipe: Recipe, pipe: Any, ranks: int, given: dict[str, object]) -> Iterator[str]:
    """Yield the reasons why this recipe cannot be followed here."""
    defaults = deploy.DEFAULTS
    for keyword, value in given.items():
        if keyword not in defaults or value != defaults[keyword]:
            yield f"{name} decides how the pipeline is split, so leave out {keyword}= or recipe="
    if recipe.parallelize is None:
        yield (
            f"{name} is for a row that parallelize cannot run; to run it elsewhere, see "
            f"`shardsweep export {recipe.sweep} {recipe.point}`, or tune again with --for python"
        )
    if ranks != recipe.ranks:
        yield (
            f"{name} is for {recipe.ranks} ranks, but the world has {ranks}; "
            f"start with torchrun --nproc-per-node {recipe.ranks}, or tune again"
        )
    difference = _other_weights(recipe, pipe)
    if recipe.weights and difference:
        yield (
            f"{name} is for the weights {recipe.weights.name} in {recipe.dtype}, and {difference}; "
            "load those weights, or tune again with yours"
        )


def _other_weights(recipe: Recipe, pipe: Any) -> str | None:
    """Return how the pipeline's weights differ from the recipe's, or None if no difference is found."""
    nets, wanted = deploy.transformers_of(pipe), recipe.weights
    if wanted is None or not nets:
        return None
    for net in nets.values():
        kind = type(net).__name__
        if wanted.transformer.get("_class_name", kind) not in (base.__name__ for base in type(net).__mro__):
            return f"this pipeline has a {kind}, not a {wanted.transformer['_class_name']}"
        for key, ours, theirs in _changed_settings(net, wanted.transformer):
            return f"this {kind} has {key}={ours}, not {theirs}"
    if wanted.fingerprint is None:
        return None
    dtype = getattr(torch, recipe.dtype)
    found = fingerprint.of({name: fingerprint.samples_of(net) for name, net in nets.items()}, dtype)
    # A LoRA that was fused in another order, or weights that were loaded in another dtype, round differently.
    dtypes = {dtype, *map(_dtype_of, nets.values())}
    rounded = wanted.loras or len(dtypes) > 1 or any(map(has_lora, nets.values()))
    rounding = max(torch.finfo(kind).eps for kind in dtypes) / 2 if rounded else 0
    if fingerprint.distance(found, wanted.fingerprint) > max(rounding, _SAME_WEIGHTS):
        return "this pipeline's transformer has other values, as after a fine-tune or with another LoRA"
    return None


def _dtype_of(net: nn.Module) -> torch.dtype:
    """Return the dtype of the largest weight, because a 16-bit model may keep some layers in float32."""
    return max(net.parameters(), key=torch.numel).dtype


def _changed_settings(part: Any, wanted: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield each key whose value in a diffusers object's config is not the wanted one, with both values."""
    config = getattr(part, "config", {})
    for key, value in wanted.items():
        if key in config and not key.startswith("_"):
            ours = json.loads(json.dumps(config[key], default=str))  # a stored config has lists for tuples
            if ours != value:
                yield key, ours, value


def _keywords(recipe: Recipe, path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the recipe's keywords for `parallelize`, with its adapter imported."""
    keywords = dict(recipe.parallelize or {})
    if adapter := keywords.get("adapter"):
        try:
            keywords["adapter"] = locate(adapter)
        except (ImportError, AttributeError, ValueError) as error:
            raise BadInput(
                f"the recipe {path} needs the adapter {adapter}, which cannot be imported ({error})"
            ) from None
    return keywords


def _differences(recipe: Recipe, pipe: Any) -> Iterator[str]:
    """Yield what else sets this pipeline apart from the winner. Each text follows "the recipe PATH"."""
    if not recipe.measured:
        yield "has a layout that was only forecast, and never run"
    if not recipe.checked:
        yield "has a layout whose output was never checked"
    if recipe.weights and recipe.weights.fingerprint is None:
        yield f"has no fingerprint of its weights, so see that you have loaded {recipe.weights.name}"
    for net in deploy.transformers_of(pipe).values():
        dtype = str(_dtype_of(net)).removeprefix("torch.")
        if dtype != recipe.dtype:
            yield f"was tuned in {recipe.dtype}, but this pipeline is in {dtype}, so its output will differ"


def _has_other_scheduler(recipe: Recipe, pipe: Any) -> bool:
    scheduler = getattr(pipe, "scheduler", None)
    if scheduler is None or "_class_name" not in recipe.scheduler:
        return False
    other_class = type(scheduler).__name__ != recipe.scheduler["_class_name"]
    return other_class or any(_changed_settings(scheduler, recipe.scheduler))


def _check_device_when_called(recipe: Recipe, pipe: Any, remark: Callable[[str], None]) -> None:
    """Remark on another device at the first forward pass. A pipeline may be moved after it is split."""

    def check(net: nn.Module, _args: Any) -> None:
        for hook in hooks:
            hook.remove()
        found = device_name(next(net.parameters()).device)
        if found not in recipe.device.split(", "):
            remark(f"was tuned on {recipe.device}, not on {found}, so it may not be the fastest choice here")

    hooks = [net.register_forward_pre_hook(check) for net in deploy.transformers_of(pipe).values()]


def _set_call_defaults(recipe: Recipe, pipe: Any, remark: Callable[[str], None]) -> None:
    """Make the recipe's size, steps and guidance the defaults of this pipeline's call."""
    kind, signature = type(pipe), inspect.signature(pipe.__call__)
    split_call = kind.__call__
    taken = [name for name in signature.parameters if name.startswith("num_") or not _CONTENT.search(name)]
    defaults = {name: value for name, value in recipe.call.items() if name in taken}

    @functools.wraps(split_call)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self is not pipe:
            return split_call(self, *args, **kwargs)
        given = dict(zip(signature.parameters, args, strict=False)) | kwargs
        for name, value in defaults.items():
            if name not in given:
                kwargs[name] = value
            elif given[name] != value:
                remark(f"was tuned for {name}={value}, not {given[name]}, so its figures may not hold")
        return split_call(pipe, *args, **kwargs)

    kind.__call__ = call  # `parallelize` has made this class for this pipeline alone
