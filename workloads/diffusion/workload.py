"""This module is the diffusion workload. One run is one generation, from noise to the final latent."""

import copy
import statistics
import traceback
from collections.abc import Callable
from functools import cache, partial

import torch

from parallel.data import all_samples
from parallel.fetching import held_bytes
from parallel.kernel import Kernel, choose_kernel
from results.store.records import NO_ROOM, Cell, has_random_weights, one_line
from workloads import lossy
from workloads.base import Rank, Workload, Wrong
from workloads.caching import keys as cache_keys
from workloads.diffusion import catalog, experts, fingerprint, tiles
from workloads.diffusion.adapter import Adapter, Tensors, why_not_deploy
from workloads.diffusion.decode import Decoder
from workloads.diffusion.engine import blocks
from workloads.diffusion.engine.attention import unrounded
from workloads.diffusion.engine.denoise import Denoiser
from workloads.diffusion.footprint import Footprint
from workloads.diffusion.keys import DiffusionConfig, DiffusionKeys
from workloads.diffusion.loading import lora_files, origin
from workloads.diffusion.rounding import Nudge, by_saved_tensor, measure_rounding
from workloads.diffusion.scoring import score_pictures
from workloads.diffusion.text import encode_prompt, encoders_bytes, encoding_seconds, other_prompts
from workloads.kernels.choice import attention_kernel
from workloads.quantizing import fp8
from workloads.runtime import contents
from workloads.runtime.failures import OUT_OF_MEMORY
from workloads.runtime.tuning import Graphed, compiled
from workloads.spec import locate

# A rank's step of so many operations takes about 50 ms on an H100, which hides the host's work between steps.
# A graph of the blocks then serves as well as one of the whole loop, and is captured in one step.
_LONG_STEP_FLOPS = 3e13


class Diffusion(Workload[DiffusionKeys]):
    """Diffusion loads a model on one rank, times its denoising loop, and then decodes the pictures."""

    TYPED = True

    @torch.no_grad()
    def __init__(self, config: DiffusionConfig, rank: Rank) -> None:
        config = DiffusionKeys.typed(config)  # a subclass may pass a plain dict
        super().__init__(config, rank)
        adapter: type[Adapter] = locate(config.model.adapter)
        mesh = rank.mesh
        part: object = [(group.rank, group.size) for group in (mesh.tensor, mesh.pipefusion, mesh.fsdp)]
        if config.offload:  # the ranks load together, so none may keep its weights while another loads
            part = rank.gather(part)
        # A file may have been replaced since an earlier point loaded it.
        digests = rank.broadcast(self._digests(decode=False))
        self._weights_key = repr((config.model, rank.dtype, digests))
        key = repr((self._weights_key, config.quantize != "none", config.offload, part))
        rank.shelf.drop_unless("weights", key)  # before a text encoder needs the room
        prompt = encode_prompt(adapter, config, rank, self._weights_key)
        nets = rank.shelf.get("weights", key, partial(blocks.load, adapter, config, rank))
        for net in nets:
            blocks.connect(net, mesh)
        self.weight_bytes = sum(map(held_bytes, nets))

        on_gpu = rank.device.type == "cuda"
        self.compiled = self.wants("compile", on_gpu)
        self.models = [adapter(net, config, rank.device, rank.dtype) for net in nets]
        self.model = self.models[0]
        self.kernel = attention_kernel(config.workload.attention, self.compiled, self.model.head_size, rank)
        self.prompt = prompt
        self._plain_models = [copy.copy(model) for model in self.models]  # never compiled
        graphs = on_gpu and self.wants("cuda_graph", self.compiled and not config.offload)
        self.denoiser = self._denoiser(self.models, prompt, self.kernel)
        # With an adaptive cache the host decides within each step, so one graph cannot hold the whole loop.
        at_once = self.denoiser.sampler.capturable and not cache_keys.is_adaptive(config.cache)
        predictions = config.workload.batch_size * self.denoiser.branches
        long_steps = predictions * self.model.flops(self.denoiser.prompt) > _LONG_STEP_FLOPS * config.n_gpus
        self._graph_blocks = graphs and (long_steps or not at_once) and self.denoiser.graph_blocks()
        self.generate: Callable[[], Tensors] = self.denoiser
        self.result: Tensors = {}
        self.whole: Tensors = {}
        self.decoded: dict[str, Cell] = {}
        self.decode_error = ""
        self._footprint: Footprint | None = None
        self._quality_warnings: list[str] = []

        if self.compiled:
            for model in self.models:
                model.blocks = blocks.compile_each(model.blocks, rank.device, compiled)
        if graphs and at_once and not self._graph_blocks:
            self.generate = Graphed(self.denoiser, mesh.traffic)

    def _digests(self, decode: bool) -> dict[str, str]:
        files = origin.local_files(self.config.model, decode) if self.rank.index == 0 else {}
        return {name: contents.digest(path) for name, path in files.items()}

    def fingerprints(self) -> dict[str, str]:
        """Digest the weights' files again, so that a file that was replaced during the point is noticed."""
        return self._digests(self.config.workload.decode)

    def _denoiser(
        self, models: list[Adapter], prompt: Tensors, kernel: Kernel, ahead: bool = True
    ) -> Denoiser:
        """Build a denoiser. The blocks' attention goes through it until another denoiser is attached."""
        second = models[1] if len(models) > 1 else None
        return Denoiser(models[0], prompt, self.rank.mesh, kernel, second, ahead=ahead and self.compiled)

    @torch.no_grad()
    def run(self) -> None:
        self.result = {}  # free the last result, which would count in this run's peak memory
        self.result = self.generate()
        if isinstance(self.generate, Graphed):
            self.graph_peak_bytes = self.generate.peak_bytes
        elif self._graph_blocks:
            self.graph_peak_bytes = max(phase.block_ranges.peak_bytes for phase in self.denoiser.phases)

    @property
    def graphed(self) -> bool:
        return self._graph_blocks or isinstance(self.generate, Graphed)

    @torch.no_grad()
    def plain_outputs(self) -> Tensors:
        kernel = self._plain_kernel()
        if not (self.compiled or self.graphed or self.kernel != kernel):
            return {}
        try:
            plain = self._denoiser(self._plain_models, self.prompt, kernel, ahead=False)
            plain.schedule(steps=1, exact_steps=1)
            return {"first_step": plain()["first_step"]}
        finally:
            self.denoiser.attach()

    def outputs(self) -> Tensors:
        self.weight_bytes = sum(held_bytes(model.net) for model in self.models)  # some arrive at first use
        self._footprint = Footprint.after_denoising(self.rank.device)
        self.whole = self._gathered(self.result)
        return self.whole | (self._unrounded() if self.denoiser.methods.on else {})

    @torch.no_grad()
    def _unrounded(self) -> Tensors:
        """Run a short generation without the decisions that a last bit can tip, as `unrounded` describes."""
        models = [copy.copy(model) for model in self._plain_models]
        workload = self.config.workload
        steps = min(workload.steps, lossy.UNROUNDED_STEPS)
        for model in models:
            model.config = self.config | {"workload": workload | {"steps": steps}}
        with unrounded(*(model.net for model in models)):
            result = self._gathered(self._denoiser(models, self.prompt, self.kernel)())
        self.denoiser.attach()
        return {lossy.UNROUNDED[name]: tensor for name, tensor in result.items()}

    @torch.no_grad()
    def rounding(self) -> dict[str, float]:
        """Measure how far rounding moves a trained model, which may be more sensitive than random weights."""
        config = self.config
        if config.dtype == "float32" or has_random_weights(origin.label(config.model)):
            return {}
        alone, quantized = self.rank.world_size == 1, config.quantize != "none"
        # On one rank this figure sets the tuned path's tolerance, so it is measured on the plain path.
        # Quantized models use the plain path too, as their layers would have to be compiled again.
        models = self._plain_models if alone or quantized else self.models
        predict = partial(self._first_step, models, self._plain_kernel() if alone else self.kernel)
        measure = partial(measure_rounding, predict, self.rank.dtype)
        try:
            return by_saved_tensor(measure, [model.net for model in models], self.denoiser.methods)
        except torch.OutOfMemoryError:  # fused kernels need less, so the point itself has fitted
            if not alone:
                raise  # the other ranks would wait for this one
            print("The plain path does not fit in memory, so the model's rounding is not measured")
            return {}

    def _first_step(self, models: list[Adapter], kernel: Kernel, nudge: Nudge) -> torch.Tensor:
        try:
            denoiser = self._denoiser(models, nudge(self.prompt), kernel, ahead=models is self.models)
            denoiser.sampler.noise = nudge(denoiser.sampler.noise)
            denoiser.schedule(steps=1, exact_steps=1)
            return self._gathered(denoiser())["first_step"]
        finally:
            self.denoiser.attach()

    def _plain_kernel(self) -> Kernel:
        return choose_kernel(self.rank.device, self.rank.dtype, self.model.head_size)

    def _gathered(self, result: Tensors) -> Tensors:
        """Return the whole batch's result on every rank, on the CPU."""
        mesh, batch_size = self.rank.mesh, self.config.workload.batch_size
        whole = {}
        if self.denoiser.last:
            whole["output"] = all_samples(mesh.data, result["output"], batch_size).cpu()
            whole["first_step"] = all_samples(mesh.data, result["first_step"], batch_size, dim=1).cpu()
        if mesh.pipefusion.size > 1:
            # The last rank is always in the last stage.
            last = self.rank.broadcast(whole, source=self.rank.world_size - 1)
            whole = whole or last
        return whole

    def columns(self, latencies: list[float]) -> dict[str, Cell]:
        samples, latency = self.config.workload.batch_size, statistics.median(latencies)
        predictions = samples * self.denoiser.branches * self.denoiser.steps * self.denoiser.blocks_run
        return {
            "samples_per_s": samples / latency,
            "tflops": predictions * self.model.flops(self.denoiser.prompt) / latency / 1e12,
            "blocks_run": self.denoiser.blocks_run,
            **self.denoiser.methods.columns(self.denoiser.attention_kept),
            **self.tuning(),
            **self._for_deploying(),
            **(self._pictures() if self.config.workload.decode else {}),
            **self._end_to_end(latency),
        }

    def _end_to_end(self, latency: float) -> dict[str, Cell]:
        """Return the text encoders' time, and the whole pipeline's time and memory, where they are known."""
        encoding = encoding_seconds(type(self.model), self.config, self.rank, self._weights_key)
        if encoding is None:
            return {}
        columns: dict[str, Cell] = {"text_encoder_s": encoding}
        decoding = self.decoded.get("decode_s")
        if isinstance(decoding, float):
            columns["end_to_end_s"] = encoding + latency + decoding
            if self._footprint:
                encoders = encoders_bytes(type(self.model), self.config, self.rank, self._weights_key)
                total = self._footprint.total(encoders, bool(self.config.offload))
                columns["end_to_end_memory_bytes"] = total
        return columns

    def _for_deploying(self) -> dict[str, Cell]:
        """Return the columns that `export` and a recipe need, but that only a rank can work out."""
        columns: dict[str, Cell] = {}
        if self.rank.mesh.pipefusion.size == 1:  # a stage loads only some blocks, and cannot be deployed
            parts = zip(experts.transformers(self.config.model), self.models, strict=True)
            samples = {part: model.net.weight_samples for part, model in parts}
            columns["weights_fingerprint"] = fingerprint.of(samples, self.rank.dtype)
        if not catalog.is_built_in(self.config.model.adapter):
            columns["adapter_refusal"] = next(why_not_deploy(type(self.model), self.model.net), None)
        return columns

    def tuning(self) -> dict[str, Cell]:
        """Return the columns that say which optimisations ran."""
        return {
            **fp8.columns(self.config.quantize, self.rank.device),
            "attention_backend": self.denoiser.phases[-1].attention.backend,
            "compiled": self.compiled,
            "graphed": self.graphed,
        }

    def _pictures(self) -> dict[str, Cell]:
        """Decode the timed prompt's latent, and then generate and decode each other prompt's."""
        decoder = cache(partial(Decoder, self.model, self.rank))
        self.decoded = self._decode(decoder, self.whole["output"])
        prompts = other_prompts(type(self.model), self.config, self.rank, self._weights_key)
        for number, prompt in enumerate(prompts, 2):
            # Blocks compile anew for each length of joint text, which takes longer than one generation saves.
            fits = self.model.joint_text_tokens(prompt) == self.model.joint_text_tokens(self.prompt)
            with torch.no_grad():
                denoiser = self._denoiser(self.models if fits else self._plain_models, prompt, self.kernel)
                latent = self._gathered(denoiser())["output"]
            self.denoiser.attach()
            if not latent.isfinite().all():
                raise Wrong(f"the output of prompt {number} is not finite")
            self._decode(decoder, latent)
        if self.decode_error:
            return {"decode_error": self.decode_error}
        self._quality_warnings = score_pictures(self.config.quality, self.rank, self.decoded.get("image"))
        return self.decoded

    def _decode(self, decoder: Callable[[], Decoder], latent: torch.Tensor) -> dict[str, Cell]:
        spread = self.config.parallel.vae and self.rank.world_size > 1
        if self.decode_error or not (spread or self.rank.index == 0):
            return {}
        try:
            return self._footprint.decode(decoder(), latent) if self._footprint else decoder()(latent)
        except Exception as error:  # the timings stand without a picture
            if spread:
                raise  # the others would wait for this rank's tiles
            traceback.print_exception(error)
            cause = f"{type(error).__name__}: {error}"
            self.decode_error = one_line(f"{NO_ROOM}: {cause}" if OUT_OF_MEMORY.search(cause) else cause)
            return {}

    def warnings(self) -> list[str]:
        idle = cache_keys.warnings(self.config.cache, self.denoiser.blocks_run)
        idle += self.denoiser.methods.warnings(self.denoiser.attention_kept)
        few_tiles = tiles.warnings(self.decoded.get("vae_tiles"), self.rank.world_size)
        return few_tiles + idle + lora_files.one_sided(self.config.model) + self._quality_warnings

    def report(self) -> str:
        return self.decode_error and f"Decoding failed: {self.decode_error}"
