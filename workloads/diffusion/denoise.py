"""The one denoising loop, for every model and layout. Without PipeFusion it has one stage and one patch."""

from collections.abc import Iterable

import torch
from torch import Tensor

from parallel import cfg
from parallel.attention import Attention
from parallel.kernel import Kernel
from parallel.mesh import Mesh
from parallel.pipefusion import Pipe
from parallel.schedule import Action, Pass, passes, program
from parallel.tokens import Tokens
from workloads.diffusion.adapter import Adapter, Tensors
from workloads.diffusion.sampler import Sampler
from workloads.diffusion.spec import without_cfg


class Denoiser:
    """What every generation of a point shares. Calling it runs one."""

    def __init__(self, model: Adapter, prompt: Tensors, mesh: Mesh, kernel: Kernel) -> None:
        self.model, self.mesh = model, mesh
        self.tokens = Tokens(mesh, model.rows, model.columns, model.joint_text_tokens(prompt), model.device)
        self.sampler = Sampler(model, self.tokens)
        self.positions = {
            patch: model.positions(piece.image_ids, self.tokens.text)
            for patch, piece in self.tokens.pieces.items()
        }

        self.branches = 1 if without_cfg(model.config) else 2
        self.samples = len(self.sampler.noise)
        self.batch = self.branches // mesh.cfg.size * self.samples
        self.prompt = self._inputs(prompt)

        self.steps = len(self.sampler.timesteps)
        # A second-order scheduler takes more timesteps than the steps by which the plan calls a point exact.
        planned = model.config.workload.steps
        exact_steps = mesh.layout.exact_steps(self.steps)
        if mesh.layout.exact_steps(planned) == planned:
            exact_steps = self.steps
        self.attention = Attention(self.tokens, kernel, self.steps, exact_steps)
        self._blocks = list(model.blocks)  # before any is compiled
        self.attach()
        stage, stages = mesh.pipefusion.rank, mesh.pipefusion.size
        self.first, self.last = stage == 0, stage == stages - 1
        self.schedule(self.steps, exact_steps)

    def attach(self) -> None:
        """Route the blocks' self-attention through this denoiser. The blocks serve one at a time."""
        for block in self._blocks:
            self.model.attach(block, self.attention.layer)

    def schedule(self, steps: int, exact_steps: int) -> None:
        """Take the sampler's first `steps`, of which the first `exact_steps` use nothing stale."""
        self.steps = self.attention.steps = steps
        self.attention.exact_steps = exact_steps
        pipeline, work = self.mesh.pipefusion, passes(steps, exact_steps, len(self.tokens.patches))
        self.program: Iterable[Action] = program(pipeline.rank, pipeline.size, work)

    def _inputs(self, prompt: Tensors) -> Tensors:
        return {name: self._batched(x) for name, x in (prompt | self.model.constants()).items()}

    def _batched(self, x: Tensor) -> Tensor:
        x = x.to(self.model.device, self.model.dtype if x.is_floating_point() else x.dtype)
        branches = x[-self.branches :, None].expand(self.branches, self.samples, *x.shape[1:])
        return cfg.own_branches(self.mesh.cfg, branches).contiguous()

    def __call__(self, prompt: Tensors | None = None) -> Tensors:
        """The final latent and the first step's predictions, on the last stage. `prompt` replaces its own."""
        try:
            return _Generation(self, self._inputs(prompt) if prompt else self.prompt).run()
        finally:
            self.attention.forget()


class _Generation:
    """One run's state. All of it goes when the run ends."""

    def __init__(self, denoiser: Denoiser, prompt: Tensors) -> None:
        self.shared, self.model, self.sampler = denoiser, denoiser.model, denoiser.sampler
        self.tokens, self.mesh = denoiser.tokens, denoiser.mesh
        self.pipe = Pipe(self.mesh.pipefusion, self.model.dtype, self.model.device)
        self.context = self.model.condition(prompt)
        self.joint = "text" in self.context
        self.sampler.start()
        self.inputs = [self._own_input(patch, 0) for patch in range(len(self.tokens.patches))]
        self.block_texts: list[Tensor | None] = []
        self.results: Tensors = {}

    def run(self) -> Tensors:
        outgoing: list[Tensor] = []
        for verb, work in self.shared.program:
            if verb == "receive":
                self.pipe.expect(work, self._incoming_shape(work))
            elif verb == "send":
                self.pipe.send(work, torch.cat(outgoing, dim=1) if len(outgoing) > 1 else outgoing[0])
            else:
                outgoing.clear()
                outgoing += self._compute(work)
        self.mesh.traffic.drain()
        return self.results | {"output": self.sampler.finish()}

    def _compute(self, work: Pass) -> list[Tensor]:
        """One pass through this stage. Returns what the next stage needs of it."""
        shared, model, positions = self.shared, self.model, self.shared.positions[work.patch]
        shared.attention.work = work
        leads = not work.patch  # the first pass of its step
        if leads:
            self.context |= model.modulate(
                self.context, self.sampler.timesteps[work.step].expand(shared.batch)
            )
        hidden, text = self._embed(work) if shared.first else self._unpack(work)

        # Joint text advances with a step's first patch. The others see it as each block saw it then.
        if leads:
            self.block_texts = []
        for index in range(len(model.blocks)):
            if not leads:
                text = self.block_texts[index]
            elif work.patch is not None:
                # A copy, as the text may be a view that would keep the whole patch alive.
                self.block_texts.append(None if text is None else text.clone())
            hidden, text = model.block(index, hidden, text, positions, self.context)

        if shared.last:
            return self._step(work, model.head(hidden, self.context))
        return [text, hidden] if leads and text is not None else [hidden]

    def _embed(self, work: Pass) -> tuple[Tensor, Tensor | None]:
        for before in (Pass(work.step - 1, None), Pass(work.step - 1, work.patch)):
            if self.pipe.expects(before):
                piece = self.tokens.pieces[before.patch]
                parts = self.pipe.take(before).split(piece.patch_sizes, dim=1)
                self.inputs[piece.patches.start : piece.patches.stop] = parts
        latent = torch.cat([self.inputs[patch] for patch in self.tokens.pieces[work.patch].patches], dim=1)
        latent = latent.to(self.model.dtype).repeat(self.shared.batch // len(latent), 1, 1)
        hidden = self.model.embed(latent, self.shared.positions[work.patch])
        own = self.tokens.text
        return hidden, self.context["text"][:, own.start : own.stop].contiguous() if self.joint else None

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

    def _step(self, work: Pass, prediction: Tensor) -> list[Tensor]:
        """Every rank of the last stage gets the whole prediction, and takes the same scheduler step."""
        piece = self.tokens.pieces[work.patch]
        branches = cfg.all_branches(self.mesh.cfg, piece.gather(prediction), self.shared.samples)
        if work.step == 0:
            self.results["first_step"] = branches
        guided = branches[0]
        if len(branches) == 2:
            guided = guided + self.model.config.workload.guidance * (branches[1] - guided)

        parts = guided.split([len(self.tokens.patches[patch]) for patch in piece.patches], dim=1)
        for patch, part in zip(piece.patches, parts, strict=True):
            self.sampler.step(patch, work.step, part)
            if work.step + 1 < self.shared.steps:
                self.inputs[patch] = self._own_input(patch, work.step + 1)
        return [self.inputs[patch] for patch in piece.patches]

    def _own_input(self, patch: int, step: int) -> Tensor:
        shard = self.tokens.image_shards[patch][self.tokens.holder]
        start = shard.start - self.tokens.patches[patch].start
        return self.sampler.model_input(patch, step).narrow(1, start, len(shard))
