"""This module splits a user's pipeline. The pipeline is changed only after every rank has checked it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from typing import Any, TypeVar

import diffusers
import torch
import torch.distributed as dist
from torch import nn

from parallel.layout import Layout
from parallel.mesh import Mesh, ProcessGroups
from workloads.caching import keys as cache_keys
from workloads.config import CacheSchema, PointConfig, SparsitySchema
from workloads.deploy import (
    alterations,
    calls,
    decoding,
    limits,
    lora,
    offloaded,
    planned,
    refusals,
    whole_passes,
)
from workloads.deploy.adapted import Adapted
from workloads.deploy.passes import Passes, read_keys
from workloads.deploy.peers import Peers, describe
from workloads.diffusion import catalog
from workloads.diffusion.adapter import Adapter, why_not_deploy
from workloads.diffusion.diffusers_internals import has_lora
from workloads.diffusion.encoders import keep_off_gpu
from workloads.diffusion.engine.blocks import through_loras
from workloads.lossy import WithinStep, axes_ruled_out, settled_sparsity
from workloads.offloading import keys as offload_keys
from workloads.offloading.blocks import Offload
from workloads.runtime import nccl
from workloads.spec import BadInput, locate, require_one_of

Pipeline = TypeVar("Pipeline")


@dataclass(frozen=True)
class Options:
    """Options holds the keywords of `shardsweep.parallelize` other than the layout's."""

    vae: bool = False
    cache: Any = None  # as given: a name or a dict. Once settled: a `CacheSchema`
    quantize: Any = None
    sparsity: Any = None
    offload: float = 0
    compile: bool = False
    adapter: type[Adapter] | None = None

    def settled(self) -> "Options":
        """Check the options, and return them with each method's defaults filled in."""
        quantize = "none" if self.quantize is None else self.quantize
        require_one_of("quantize", quantize, PointConfig.FIELDS["quantize"].choices)
        offload_keys.require_share(self.offload)
        sparsity = read_keys("sparsity", self.sparsity, SparsitySchema, settled_sparsity)
        cache = read_keys("cache", self.cache, CacheSchema, cache_keys.settled)
        return replace(self, cache=cache, quantize=quantize, sparsity=sparsity)


_DEGREES = {**dict.fromkeys(map(str, limits.AXES), 1), "fsdp": False}
DEFAULTS = _DEGREES | vars(Options())  # of every keyword


def parallelize(pipe: Pipeline, **keywords: Any) -> Pipeline:
    """Split a diffusers pipeline, or a transformer alone, over all of torchrun's ranks, and return it."""
    options = {name: keywords.pop(name) for name in vars(Options()) if name in keywords}
    degrees = _DEGREES | keywords
    peers = join(pipe)
    with peers.together():
        peers.agree("calling parallelize", {name: describe(x) for name, x in degrees.items()})
        layout = _layout(degrees, peers.size)
    mesh = Mesh(layout, _device_type(pipe), _groups(layout, dist.group.WORLD))
    return apply(pipe, mesh, **options)


def apply(pipe: Pipeline, mesh: Mesh, **options: Any) -> Pipeline:
    """Split `pipe` as `parallelize` does, but over a mesh that the caller already has."""
    peers, nets = Peers(mesh.layout.world_size), transformers_of(pipe)
    with peers.together():
        asked = Options(**options).settled()
        _check(pipe, mesh.layout, peers, asked)
        offload = _offload(list(nets.values()), mesh, peers, asked) if asked.offload else None
    passes = Passes(asked.cache, WithinStep(asked.quantize, asked.sparsity), mesh, peers)
    for net in nets.values():
        run: calls.Runner
        chosen = asked.adapter or built_in_adapter(net)
        if chosen:
            run = Adapted(net, chosen, mesh, asked.compile, passes, offload)
        else:
            by_plan = planned.Planned(net, mesh, asked.compile, offload)
            run = whole_passes.WholePasses(by_plan, passes.branches) if mesh.cfg.size > 1 else by_plan
        net.forward = calls.Forward(net, run, peers, passes)
        refusals.seal(net)
    if offload:
        keep_off_gpu(pipe, offload.memory)
    if asked.vae:
        decoding.apply(pipe, mesh, peers, passes)
    if not isinstance(pipe, nn.Module):
        calls.keep_in_step(pipe, nets, peers, passes)
        refusals.seal(pipe)
    return pipe


def _offload(nets: list[Any], mesh: Mesh, peers: Peers, asked: Options) -> Offload:
    """Set host memory aside for the transformers' blocks. Raise `BadInput` if there is too little."""
    blocks = [(asked.adapter or built_in_adapter(net) or offloaded).blocks_of(net) for net in nets]
    item_bytes = nets[0].dtype.itemsize if asked.quantize == "none" else 1
    return Offload(asked.offload, blocks, item_bytes, mesh, partial(peers.exchange, "sharing host memory"))


def built_in_adapter(net: Any) -> type[Adapter] | None:
    """Return the adapter of the built-in model that has such a transformer.

    A subclass of the transformer gets None, because an adapter would bypass the subclass's `forward`.
    """
    name = type(net).__name__
    model = catalog.model_of_transformer(name)
    if model is None or type(net) is not getattr(diffusers, name):
        return None
    adapter: type[Adapter] = locate(model.adapter)
    return adapter if adapter.fits(net) else None


@cache
def _groups(layout: Layout, world: object) -> ProcessGroups:
    """Return the process groups of a layout. They are cached, as each holds threads and NCCL's buffers."""
    return ProcessGroups()


def transformers_of(pipe: Any) -> dict[str, Any]:
    """Return the transformers by their names. Some pipelines have two."""
    parts = {"transformer": pipe} if isinstance(pipe, nn.Module) else getattr(pipe, "components", {})
    return {name: x for name, x in parts.items() if "transformer" in name and isinstance(x, nn.Module)}


def _device_type(pipe: Any) -> str:
    weights = (weight for net in transformers_of(pipe).values() for weight in net.parameters())
    return next(weights, torch.empty(0)).device.type


def join(pipe: Any) -> Peers:
    """Start torch.distributed from torchrun's environment if needed, and return all of the ranks."""
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return Peers(1)
        # A pipeline may be split on the CPU, and only its share moved to the GPU.
        on_cpu = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        os.environ.update(nccl.safe_defaults(os.environ))
        dist.init_process_group("nccl" if _device_type(pipe) == "cuda" else on_cpu)
    return Peers(dist.get_world_size())


def _layout(degrees: dict[str, Any], ranks: int) -> Layout:
    """Return the layout for these degrees. Raise `BadInput` if it cannot be deployed on `ranks` ranks."""
    options = {field.name for field in fields(Layout)} - {"shard_weights"}
    sharded = degrees["fsdp"] is True
    degrees = {name: x for name, x in degrees.items() if not (name == "fsdp" and isinstance(x, bool))}
    for name, degree in degrees.items():
        if name not in options:
            raise BadInput(f"parallelize has no {name}; it takes {', '.join(DEFAULTS)} and recipe")
        if name in (*limits.AXES, *limits.OTHER_AXES) and (type(degree) is not int or degree < 1):
            raise BadInput(f"{name}={degree!r} must be a whole number, 1 or more")
    layout = Layout(**degrees, shard_weights=sharded)
    refusals.raise_first(refusals.of_layout(layout))
    if unused := [name for name in degrees if name not in (*limits.AXES, *limits.OTHER_AXES)]:
        raise BadInput(f"{unused[0]} belongs to PipeFusion or patch parallel, which cannot be deployed")
    needed = layout.world_size
    if needed != ranks:
        raise BadInput(
            f"the degrees ({layout}) multiply to {needed}, but the world has {ranks}; "
            f"change them, or start with torchrun --nproc-per-node {needed}"
        )
    if sharded and layout.weight_shards == 1 < ranks:
        raise BadInput("fsdp=True shards the weights over the ranks of ulysses and ring, but both are 1")
    return layout.canonical()


def _check(pipe: Any, layout: Layout, peers: Peers, asked: Options) -> None:
    """Raise `BadInput` if the pipeline cannot be split as asked, or if the ranks ask for different things."""
    refusals.raise_first(_reasons(pipe, layout, asked))
    if peers.size > 1:
        facts = {"the pipeline": type(pipe).__name__} | {name: repr(x) for name, x in vars(asked).items()}
        for name, net in transformers_of(pipe).items():
            # A few values of each weight tell one model, seed or LoRA from another.
            plain = [weight for weight in net.parameters() if type(weight) is nn.Parameter]  # not quantized
            sample = [weight.detach().flatten()[:16].float() for weight in plain]
            facts[f"the {name}'s weights"] = describe(torch.cat(sample))
        peers.agree("calling parallelize", facts)


def _reasons(pipe: Any, layout: Layout, asked: Options) -> Iterator[str]:
    """Yield reasons to refuse. Only the first is read, so each check may assume that earlier ones passed."""
    yield from refusals.of_layout(layout)
    nets, quantize, sparsity = transformers_of(pipe), asked.quantize, asked.sparsity
    if not nets:
        yield f"parallelize takes a diffusers pipeline with a transformer, and {type(pipe).__name__} has none"
    yield from refusals.of_pipeline(pipe)
    by_step = {f"cache={asked.cache.name}": asked.cache.on, f"sparsity={sparsity.name}": sparsity.on}
    for option, on in by_step.items():
        if on and isinstance(pipe, nn.Module):
            yield f"{option} needs a pipeline, whose call says where a generation begins and ends"
    yield from (reason for axis, reason in axes_ruled_out(sparsity) if axis in layout.degrees)
    # These options rebuild the blocks' weights, which a LoRA's layers read.
    rebuilt = {"fsdp=True": layout.shard_weights, f"quantize={quantize}": quantize != "none"}
    if asked.offload and (reason := offload_keys.why_not(layout)):
        yield reason
    if asked.vae:
        yield from decoding.why_not(pipe)
    for net in nets.values():
        if asked.adapter is not None:
            yield from why_not_deploy(asked.adapter, net)
        adapter = asked.adapter or built_in_adapter(net)
        yield from refusals.of_transformer(net, adapter, layout)
        for option, on in (by_step | rebuilt).items():
            if on and adapter is None:
                yield f"{option} needs an adapter, and {type(net).__name__} has none"
            if on and option in rebuilt and has_lora(net):
                yield f"{option} takes no attached LoRA; {lora.how_to_fuse(pipe)} first"
        if asked.offload and has_lora(net):
            yield f"offload takes no attached LoRA; {lora.how_to_fuse(pipe)} first"
        if adapter is None:
            yield from planned.why_not(net, layout, asked.compile)
            if layout.cfg > 1:
                yield from whole_passes.why_not(net)
            if asked.offload:
                yield from offloaded.why_not(net)
            continue
        # An adapter for a user's transformer class was written for all of its parts.
        kinds = alterations.users_classes(net)
        trusted = kinds if type(net) in kinds else ()
        yield from alterations.under_adapter(net, adapter, trusted)
        if layout.tensor > 1:
            for block in adapter.blocks_of(net):
                plan = through_loras(block, adapter.tensor_plan_of(block))
                yield from refusals.of_tensor_plan(block, plan, layout.tensor)
