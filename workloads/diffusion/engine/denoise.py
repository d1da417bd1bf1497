"""This module is the denoising loop for every model and layout.

It is written for PipeFusion. Any other layout is the case of one stage and one patch.
"""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from parallel import cfg
from parallel.fetching import source_of
from parallel.kernel import Kernel
from parallel.masking import as_text_mask
from parallel.mesh import Mesh
from parallel.pipefusion import Pipe
from parallel.schedule import Action, Pass, passes, program
from parallel.tokens import Tokens
from workloads.caching.cache import Streams, new_cache
from workloads.diffusion import experts
from workloads.diffusion.adapter import Adapter, Tensors
from workloads.diffusion.engine.attention import ModelAttention
from workloads.diffusion.engine.modulation import Table
from workloads.diffusion.engine.sampler import Sampler
from workloads.diffusion.engine.step import BlockRanges, attach, embed, predict
from workloads.diffusion.keys import without_cfg
from workloads.lossy import WithinStep


@dataclass
class Phase:
    """A Phase is the steps that one transformer takes. A lossy layout warms up again in each phase."""

    model: Adapter
    guidance: float
    steps: range
    attention: ModelAttention
    block_ranges: BlockRanges
    modulations: Table
    program: Iterable[Action] = ()


class Denoiser:
    """A Denoiser holds what all generations from one prompt share, and calling it runs one.

    `second` takes over from `model` at the pipeline's boundary. `ahead` computes the blocks' modulation for
    all steps at once.
    """

    def __init__(
        self,
        model: Adapter,
        prompt: Tensors,
        mesh: Mesh,
        kernel: Kernel,
        second: Adapter | None = None,
        *,
        ahead: bool = False,
    ) -> None:
        config, self.model, self.mesh = model.config, model, mesh
        self.tokens = Tokens(mesh, model.rows, model.columns, model.joint_text_tokens(prompt), model.device)
        self.sampler = Sampler(model, self.tokens)
        stage, stages = mesh.pipefusion.rank, mesh.pipefusion.size
        self.first, self.last = stage == 0, stage == stages - 1

        self.branches = 1 if without_cfg(config) else 2
        self.samples = len(self.sampler.noise)
        self.batch = self.branches // mesh.cfg.size * self.samples
        self.prompt = {name: self._batched(model.cast(x)) for name, x in (prompt | model.constants()).items()}

        mask = model.text_mask(prompt)
        if mask is not None:
            mask = self._batched(mask)
        self.positions = {
            patch: model.positions(piece.image_ids, self.tokens.text)
            for patch, piece in self.tokens.pieces.items()
        }
        if mask is not None:
            self.positions = {patch: model.by_sample(found, mask) for patch, found in self.positions.items()}

        self.steps = len(self.sampler.timesteps)
        # A second-order scheduler takes more timesteps than the steps by which the plan calls a point exact.
        exact = mesh.layout.exact_steps(config.workload.steps) == config.workload.steps
        self.exact_steps = self.steps if exact else mesh.layout.exact_steps(self.steps)
        ahead &= not any(map(source_of, model.modules))  # every block would be fetched once more for it
        turns = [(model, config.workload.guidance), (second or model, config.workload.guidance_2 or 0.0)]
        steps_of_each = experts.steps_of_each(config.model, self.sampler.times)
        self.methods = WithinStep.of(config)
        self.phases: list[Phase] = []
        for (net, guidance), steps in zip(turns, steps_of_each, strict=False):
            if steps:
                attention = ModelAttention(net, self.methods, self.tokens, kernel, steps, as_text_mask(mask))
                table = Table(net, self.sampler.timesteps[steps.start : steps.stop], self.batch, ahead)
                self.phases.append(Phase(net, guidance, steps, attention, BlockRanges(net, attention), table))
        self.attention = self.phases[0].attention
        self.blocks_run = 1.0  # the share of block calls that ran in the last generation
        for phase in self.phases:
            self._plan(phase)
        self.attach()

    def attach(self) -> None:
        """Route the blocks' self-attention through this denoiser, in place of any other that shares them."""
        for phase in self.phases:
            attach(phase.model, phase.attention)
            phase.modulations.attach()

    @property
    def attention_kept(self) -> float:
        """The share of self-attention's blocks that the last generation computed, averaged over its steps."""
        return statistics.mean(
            phase.attention.share_kept(step) for phase in self.phases for step in range(len(phase.steps))
        )

    def graph_blocks(self) -> bool:
        """Make CUDA graphs of the blocks alone, for a generation that cannot be one graph as a whole.

        Return whether that is possible. Under a lossy layout it is not, as the blocks' work differs between
        steps.
        """
        exact = self.exact_steps == self.steps
        if exact:
            pool = torch.cuda.graph_pool_handle()  # the phases take turns, so they can share their memory
            for phase in self.phases:
                phase.block_ranges = BlockRanges(phase.model, phase.attention, graphed=True, pool=pool)
        return exact

    def schedule(self, steps: int, exact_steps: int) -> None:
        """Take only the first `steps`, with one transformer. The first `exact_steps` use no stale keys."""
        self.steps, self.exact_steps = steps, exact_steps
        self.phases = [replace(self.phases[0], steps=range(steps))]
        self._plan(self.phases[0])

    def _plan(self, phase: Phase) -> None:
        steps, pipeline = len(phase.steps), self.mesh.pipefusion
        phase.attention.steps, phase.attention.exact_steps = steps, min(steps, self.exact_steps)
        work = passes(steps, self.exact_steps, len(self.tokens.patches))
        phase.program = program(pipeline.rank, pipeline.size, work)

    def _batched(self, x: Tensor) -> Tensor:
        branches = x[-self.branches :, None].expand(self.branches, self.samples, *x.shape[1:])
        return cfg.own_branches(self.mesh.cfg, branches).contiguous()

    def __call__(self) -> Tensors:
        """Run a generation. On the last stage, return the final latent and the first step's predictions."""
        self.sampler.start()
        results: Tensors = {}
        skipped = 0
        for phase in self.phases:
            run = _Run(self, phase)
            try:
                results |= run.run()
            finally:
                phase.attention.forget()
            skipped += run.cache.blocks_due - run.cache.blocks_run
            del run  # before the next is made
        self.blocks_run = 1 - skipped / (self.steps * len(self.model.blocks))
        return results | {"output": self.sampler.finish()}


class _Run:
    """A _Run holds the state of one run of a phase, which is freed when it ends. It counts steps from 0."""

    def __init__(self, denoiser: Denoiser, phase: Phase) -> None:
        self.shared, self.phase, self.model, self.sampler = denoiser, phase, phase.model, denoiser.sampler
        self.tokens, self.mesh = denoiser.tokens, denoiser.mesh
        self.pipe = Pipe(self.mesh.pipefusion, self.model.dtype, self.model.device)
        self.context = self.model.condition(denoiser.prompt)
        self.modulations = phase.modulations.steps(self.context)
        self.inputs = [self._local_input(patch, 0) for patch in range(len(self.tokens.patches))]
        self.block_texts: list[Tensor | None] = []
        self.cache = new_cache(self.model.config.cache, len(self.model.blocks), self.mesh)
        self.results: Tensors = {}

    @property
    def joint(self) -> bool:
        return "text" in self.context

    def run(self) -> Tensors:
        if self.phase.steps.start:
            self._take_over()
        outgoing: list[Tensor] = []
        for verb, work in self.phase.program:
            if verb == "receive":
                self.pipe.expect(work, self._incoming_shape(work))
            elif verb == "send":
                self.pipe.send(work, torch.cat(outgoing, dim=1) if len(outgoing) > 1 else outgoing[0])
            else:
                outgoing.clear()
                outgoing += self._compute(work)
        self.mesh.traffic.drain()
        return self.results

    def _take_over(self) -> None:
        """Send the latent from the last stage, where the previous phase left it, to the first."""
        before = Pass(-1, None)
        if self.shared.last and not self.shared.first:
            self.pipe.send(before, torch.cat(self.inputs, dim=1))
            self.mesh.traffic.drain()
        elif self.shared.first and not self.shared.last:
            self.pipe.expect(before, self._incoming_shape(before))

    def _compute(self, work: Pass) -> list[Tensor]:
        """Make one pass through this stage, and return what the next stage needs."""
        shared, positions = self.shared, self.shared.positions[work.patch]
        self.phase.attention.work = work
        leads = not work.patch  # the first pass of its step
        if leads:
            self.context |= next(self.modulations)
        hidden, text = self._embed(work) if shared.first else self._unpack(work)

        if work.patch is None:
            run_range = partial(self.phase.block_ranges, positions, self.context)
            hidden, text = self.cache(run_range, hidden, text)
        else:
            hidden, text = self._patch_through_blocks(work.patch, hidden, text)

        if shared.last:
            return self._step(work, hidden)
        return [text, hidden] if leads and text is not None else [hidden]

    def _patch_through_blocks(self, patch: int, hidden: Tensor, text: Tensor | None) -> Streams:
        """Take one patch through the blocks.

        Joint text advances only with a step's first patch, and later patches reuse the text that each block
        got then.
        """
        if patch == 0:
            self.block_texts = []
        for index, _ in self.model.each_block():
            if patch:
                text = self.block_texts[index]
            else:  # a copy, as the text may be a view that would keep the whole patch alive
                self.block_texts.append(None if text is None else text.clone())
            hidden, text = self.model.block(index, hidden, text, self.shared.positions[patch], self.context)
        return hidden, text

    def _embed(self, work: Pass) -> tuple[Tensor, Tensor | None]:
        for before in (Pass(work.step - 1, None), Pass(work.step - 1, work.patch)):
            if self.pipe.expects(before):
                piece = self.tokens.pieces[before.patch]
                parts = self.pipe.take(before).split(piece.patch_sizes, dim=1)
                self.inputs[piece.patches.start : piece.patches.stop] = parts
        latent = torch.cat([self.inputs[patch] for patch in self.tokens.pieces[work.patch].patches], dim=1)
        latent = latent.to(self.model.dtype).repeat(self.shared.batch // len(latent), 1, 1)
        return embed(self.model, self.tokens, latent, self.shared.positions[work.patch], self.context)

    def _unpack(self, work: Pass) -> tuple[Tensor, Tensor | None]:
        message = self.pipe.take(work)
        if not self.joint or work.patch:
            return message, None
        # The text is read until the step ends, by when the buffer is filling again.
        text, hidden = message.tensor_split([len(self.tokens.text)], dim=1)
        return hidden.contiguous(), text.clone(memory_format=torch.contiguous_format)

    def _incoming_shape(self, work: Pass) -> tuple[int, int, int]:
        image = sum(self.tokens.pieces[work.patch].patch_sizes)
        if self.shared.first:
            return self.shared.samples, image, self.sampler.noise.shape[-1]
        return self.shared.batch, image + (0 if work.patch else len(self.tokens.text)), self.model.width

    def _step(self, work: Pass, hidden: Tensor) -> list[Tensor]:
        """Take the scheduler's step.

        Every rank of the last stage gets the whole prediction and does the same.
        """
        piece = self.tokens.pieces[work.patch]
        branches = predict(self.model, piece, self.mesh.cfg, self.shared.samples, hidden, self.context)
        step = self.phase.steps[work.step]
        if step == 0:
            self.results["first_step"] = branches
        guided = branches[0]
        if len(branches) == 2:
            guided = self.model.guide(guided, branches[1], self.phase.guidance)

        parts = guided.split([len(self.tokens.patches[patch]) for patch in piece.patches], dim=1)
        for patch, part in zip(piece.patches, parts, strict=True):
            self.sampler.step(patch, step, part)
            if work.step + 1 < len(self.phase.steps):
                self.inputs[patch] = self._local_input(patch, work.step + 1)
        return [self.inputs[patch] for patch in piece.patches]

    def _local_input(self, patch: int, step: int) -> Tensor:
        shard = self.tokens.image_shards[patch][self.tokens.holder]
        start = shard.start - self.tokens.patches[patch].start
        return self.sampler.model_input(patch, self.phase.steps[step]).narrow(1, start, len(shard))
