"""This module runs a deployed transformer through its adapter, with the same step that a sweep times."""

from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor

from parallel import cfg
from parallel.comm import Group
from parallel.kernel import Kernel
from parallel.masking import TextMask, as_text_mask
from parallel.mesh import Mesh
from parallel.rules import Limits, why_not
from parallel.schedule import Pass
from parallel.tokens import Tokens
from parallel.torch_internals import version
from workloads.base import Unavailable
from workloads.caching.cache import Cache
from workloads.deploy import alterations, limits, lora, refusals
from workloads.deploy.passes import Memo, Passes
from workloads.diffusion.adapter import Adapter, Arguments, Tensors
from workloads.diffusion.engine import blocks, step
from workloads.diffusion.engine.attention import ModelAttention, is_unrounded
from workloads.kernels.choice import kernel_on
from workloads.offloading.blocks import Offload
from workloads.runtime.replay import Replay, kinds_of
from workloads.runtime.tuning import compiled_as_guest, compiler_settings
from workloads.spec import BadInput

_SHAPES_KEPT = 4  # a shape's CUDA graph holds on to the memory of one step's activations
_EACH_STEP = ("return_dict", "skip_layers")


@dataclass(eq=False)
class _Size:
    """A _Size holds what calls share if their latent's shape and their text's length and mask are equal."""

    model: Adapter
    batch: int
    attention: ModelAttention
    halves: Group  # the ranks that share out the batch
    mask: Tensor | None  # the text mask of this rank's part of the batch
    block_ranges: step.BlockRanges  # for a step cache

    @cached_property
    def positions(self) -> Any:
        tokens = self.attention.tokens
        return self.model.positions(tokens.pieces[None].image_ids, tokens.text)

    def local_batch(self, x: Tensor) -> Tensor:
        """Return this rank's part of a batch."""
        x = x.to(self.model.device).expand(self.batch, *x.shape[1:])
        return cfg.own_branches(self.halves, x.unflatten(0, (self.halves.size, -1)))


class Adapted:
    """An Adapted shards, fuses and quantizes a transformer's blocks, and then replaces its `forward`."""

    def __init__(
        self,
        net: Any,
        adapter: type[Adapter],
        mesh: Mesh,
        compile: bool,
        passes: Passes,
        offload: Offload | None = None,
    ) -> None:
        self.net, self.adapter, self.mesh, self.compile, self._passes = net, adapter, mesh, compile, passes
        net.requires_grad_(False)
        blocks.prepare(net, adapter, mesh, passes.methods.quantize, offload=offload)
        self._offloads = offload is not None
        blocks.connect(net, mesh)
        self._state: object = None
        # `parallelize` has checked the transformer, so the adapter knows all of these classes.
        self._trusted = alterations.users_classes(net)

    def refresh(self) -> None:
        """Read the transformer's weights and blocks again.

        Raise `BadInput` for a change that would be lost.
        """
        net = self.net
        refusals.raise_first(alterations.under_adapter(net, self.adapter, self._trusted, refusals.TAKEN_OVER))
        self._weights = list(net.parameters())
        self._modules = self.adapter.blocks_of(net)

    def _start_afresh(self) -> None:
        """Drop all that was derived from the weights: compiled blocks, graphs and projected prompts."""
        net = self.net
        self.device, self.dtype = self._weights[0].device, net.dtype
        self._kernel = self._choose_kernel()
        self._blocks = self._modules
        if self.compile:
            self._blocks = blocks.compile_each(self._blocks, self.device, compiled_as_guest)
        # A graph would hold on to the memory that offloading frees for the VAE.
        self._graphed = self.compile and can_capture(self.device) and not self._offloads
        # The graphs of dense and of sparse steps take turns, so together they need only one's memory.
        sparse = self._passes.methods.sparsity.on
        self._pool = torch.cuda.graph_pool_handle() if sparse and self.device.type == "cuda" else None
        self._attached: _Size | None = None
        self._size = lru_cache(_SHAPES_KEPT)(self._new_size)
        self._replay = lru_cache(2 * _SHAPES_KEPT if sparse else _SHAPES_KEPT)(self._new_replay)
        self._prepared: Memo[tuple[_Size, tuple[Tensors, Any]]] = Memo()

    def _choose_kernel(self) -> Kernel:
        _, size = self.adapter.heads_of(self.net)
        try:
            return kernel_on(self.device, self.dtype, self.mesh.traffic, "auto", self.compile, size)
        except Unavailable:
            raise BadInput(
                f"no attention backend on this device takes heads of size {size} in {self.dtype}; "
                "try another dtype"
            ) from None

    def __call__(self, given: Arguments) -> Any:
        """Make one prediction from the arguments of `forward`, and return it as `forward` would."""
        adapter = self.adapter
        options = dict(given.get(adapter.lora_scale_argument) or {})
        scale = options.pop("scale", 1.0)
        each_step = (*_EACH_STEP, *adapter.step_arguments)
        read = (*each_step, *adapter.prompt_arguments, *adapter.other_arguments, adapter.lora_scale_argument)
        unread = {name: value for name, value in given.items() if name not in read}
        refusals.require_unused(self.net, options | unread)
        latent, timestep = adapter.read_step(given)
        if timestep.ndim > 1 and not adapter.timestep_by_token:
            raise BadInput(f"{type(self.net).__name__}'s adapter takes no timestep for each token")

        passes = self._passes
        call, skipped = passes.call, tuple(given.get("skip_layers") or ())
        if skipped:  # a pass that skips layers is an extra one within the last step
            number, cache = (call.step if call else None), None
        else:
            number = passes.step_of(latent, timestep)
            cache = passes.cache_for(self.net, len(self._modules), latent.shape)
        with lora.scaled(self.net, scale):
            self._follow_weights()
            compute = partial(self._compute, given, latent, timestep, number, skipped, cache)
            if passes.sharing(latent.shape) is self.mesh.cfg:
                out = passes.branches.by_both_halves(compute)
            else:
                owner = call.branch % 2 if call and cache else None  # a branch stays with its cache
                out = passes.branches.by_one_half(compute, owner, self.dtype, self.device)
        sample = adapter.returned(out)
        return Transformer2DModelOutput(sample=sample) if given.get("return_dict", True) else (sample,)

    def _compute(
        self,
        given: Arguments,
        latent: Tensor,
        timestep: Tensor,
        step_number: int | None,
        skipped: tuple[int, ...],
        cache: Cache | None,
    ) -> Tensor:
        """Make the prediction on the ranks that have been given this pass."""
        each_step = (*_EACH_STEP, *self.adapter.step_arguments)
        constant = {name: x for name, x in given.items() if name not in each_step}
        prepare = partial(self._prepare, latent.shape, given)
        call = self._passes.call
        # A callback may write through `.data`, which leaves no trace, so nothing is reused with one.
        if call and not call.has_callback:
            size, prepared = self._prepared.get((call, latent.shape), constant, prepare)
        else:
            size, prepared = prepare()
        inputs = size.local_batch(latent).to(self.dtype), size.local_batch(torch.atleast_1d(timestep))
        attention = size.attention
        if step_number is not None:
            attention.work = Pass(step_number, None)
        if self._graphed and not cache and not is_unrounded(self.net):  # a graph would go on rounding
            replay = self._replay(size, skipped, attention.is_sparse, kinds_of([inputs, prepared]))
            out = replay(*inputs, constant=prepared)
        else:
            out = self._predict(size, skipped, *inputs, prepared, cache)
        if call:
            call.attention_kept[call.step] = attention.share_kept(call.step)
            call.attention_backend = attention.backend
        return out

    def _follow_weights(self) -> None:
        """Start afresh if a weight, a block or a LoRA has changed since the last prediction."""
        # `pipe.to` gives the weights new addresses, and a CUDA graph would go on reading the old ones.
        weights = [(weight.data_ptr(), version(weight)) for weight in self._weights]
        state = lora.state(self.net), self._modules, weights
        if state != self._state:
            self._start_afresh()
            self._state = state

    def _new_size(self, shape: torch.Size, sides: tuple[int, ...], text: int, rows: TextMask | None) -> _Size:
        mesh = self.mesh
        model = self.adapter.for_latent(self.net, shape, self.device, self.dtype)
        allowed = Limits(axes=limits.AXES, rows=model.rows * model.columns, shards_weights=True)
        if reason := why_not(mesh.layout, allowed):
            raise BadInput(reason)
        model.blocks = self._blocks
        halves = self._passes.sharing(shape)
        tokens = Tokens(mesh, model.rows, model.columns, text, self.device)
        mask = None
        if rows is not None:
            mask = torch.tensor(rows).expand(shape[0], -1).chunk(halves.size)[halves.rank]
        attention = ModelAttention(
            model, self._passes.methods, tokens, self._kernel, range(1), as_text_mask(mask), sides
        )
        block_ranges = step.BlockRanges(model, attention, self._graphed, self._pool)
        return _Size(model, shape[0], attention, halves, mask, block_ranges)

    def _new_replay(
        self, size: _Size, skipped: tuple[int, ...], _sparse: bool, _kinds: Hashable
    ) -> Replay[Tensor]:
        return Replay(partial(self._predict, size, skipped), self.mesh.traffic, self._pool)

    def _prepare(self, shape: torch.Size, given: Arguments) -> tuple[_Size, tuple[Tensors, Any]]:
        """Compute what stays the same in every step: the prompt's projections and the positions."""
        reader = self.adapter.for_latent(self.net, shape, self.device, self.dtype)
        prompt = reader.read_prompt(given)
        sides = reader.read_token_sides(given) if self._passes.methods.sparsity.on else ()
        size = self._size(
            shape, sides, reader.joint_text_tokens(prompt), as_text_mask(reader.text_mask(prompt))
        )
        model, tokens = size.model, size.attention.tokens
        prompt = {
            k: size.local_batch(x.to(self.dtype) if x.is_floating_point() else x) for k, x in prompt.items()
        }
        context = model.condition({name: x.contiguous() for name, x in prompt.items()})
        positions = model.read_positions(tokens.pieces[None].image_ids, tokens.text, given)
        if positions is None:
            positions = size.positions
        if size.mask is not None:
            positions = model.by_sample(positions, size.mask)
        return size, (context, positions)

    def _predict(
        self,
        size: _Size,
        skipped: tuple[int, ...],
        latent: Tensor,
        timestep: Tensor,
        prepared: Any,
        cache: Cache | None = None,
    ) -> Tensor:
        model, tokens = size.model, size.attention.tokens
        context, positions = prepared
        if self._attached is not size:
            step.attach(model, size.attention)
            self._attached = size
            self._trusted |= alterations.users_classes(self.net)  # the adapter's attention processors
        shard = tokens.image_shards[0][tokens.holder]
        timestep = timestep[:, shard.start : shard.stop] if timestep.ndim > 1 else timestep
        context = context | model.modulate(context, model.scheduler_timestep(timestep))
        image = latent if model.takes_tokens else model.to_tokens(latent)
        image = image[:, shard.start : shard.stop].contiguous()
        hidden, text = step.embed(model, tokens, image, positions, context)
        with compiler_settings() if self.compile else nullcontext():
            if cache:
                hidden, _ = cache(partial(size.block_ranges, positions, context), hidden, text)
            else:
                indices = [index for index in range(len(model.blocks)) if index not in skipped]
                hidden, _ = step.run_blocks(model, indices, context, hidden, text, positions)
        branches = step.predict(model, tokens.pieces[None], size.halves, len(latent), hidden, context)
        prediction = branches.flatten(0, 1)
        return prediction if model.takes_tokens else model.to_latent(prediction)


def can_capture(device: torch.device) -> bool:
    """Return whether CUDA graphs can be captured on this device."""
    return device.type == "cuda"
