"""This module is the pipeline workload.

One run is one call of a diffusers pipeline, from prompt to pixels.
"""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from diffusers.utils import load_image
from torch import Tensor, nn

from parallel.fetching import held_bytes
from parallel.torch_internals import tree_map_only
from results.store.records import Cell
from workloads.base import Rank, Unavailable, Workload, Wrong
from workloads.caching import keys as cache_keys
from workloads.config import PointConfig
from workloads.deploy.parallelize import apply, transformers_of
from workloads.deploy.peers import Disagreement
from workloads.diffusion import fingerprint, spread, tiles
from workloads.diffusion.decode import save_picture
from workloads.diffusion.encoders import encoders_of
from workloads.diffusion.engine.attention import unrounded
from workloads.diffusion.keys import DiffusionKeys
from workloads.diffusion.rounding import by_saved_tensor, rounding_of_call
from workloads.diffusion.scoring import score_pictures
from workloads.lossy import UNROUNDED, WithinStep
from workloads.pipeline import arguments, loading, prompts
from workloads.pipeline.spec import PipelineSpec
from workloads.pipeline.stopwatch import Stopwatch
from workloads.quantizing import fp8
from workloads.runtime import contents
from workloads.spec import BadInput, Config

_PARTS = ("text_encoder", "denoiser", "vae")


class Pipeline(Workload[PipelineSpec]):
    """Pipeline builds a diffusers pipeline, splits it as `parallelize` does, and times its call."""

    TYPED = True

    def __init__(self, config: PointConfig[PipelineSpec], rank: Rank) -> None:
        super().__init__(config, rank)
        if factory := config.workload.factory:
            self.pipe, placed = loading.from_factory(factory, rank.device, rank.dtype)
        else:
            self.pipe, placed = loading.from_checkpoint(config.model, rank.dtype), False
        self.pipe.set_progress_bar_config(disable=True)
        denoisers = self._modules("transformer", "unet")
        if not denoisers:
            raise BadInput(f"{type(self.pipe).__name__} has neither a transformer nor a unet")
        loading.require_dtype(denoisers[0], rank.dtype)
        self.accepted = arguments.accepted(type(self.pipe))
        config.workload.require_fits(type(self.pipe))
        self.arguments = self._arguments(config.workload.call)
        samples = {name: fingerprint.samples_of(net) for name, net in transformers_of(self.pipe).items()}
        self._fingerprint = fingerprint.of(samples, rank.dtype) if samples else None

        self.methods = WithinStep.of(config)
        self._tile()
        # A transformer that shrinks is split on the CPU, so that the device gets only this rank's share.
        shrinks = config.layout.splits_blocks or config.quantize != "none" or bool(config.offload)
        if not (placed or shrinks):
            self.pipe.to(rank.device)
        # The baseline is left untouched, so that it is independent of the code that it checks.
        if rank.world_size > 1 or config.compile or config.offload or config.cache.on or self.methods.on:
            self.parallelize()
        if shrinks and not placed:
            self.pipe.to(rank.device)
        self.spread = getattr(getattr(self.pipe, "vae", None), "decode", None)
        self.weight_bytes = self._weight_bytes()

        self.stopwatch = Stopwatch(rank.device)
        self._watch()
        self.first_step: Tensor | None = None
        self.result: Any = None
        self._warnings: list[str] = []
        self._first_call: tuple[Any, ...] | None = None

    def parallelize(self) -> None:
        config = self.config
        try:
            apply(
                self.pipe,
                self.rank.mesh,
                vae=config.parallel.vae,
                cache=config.cache,
                quantize=config.quantize,
                sparsity=config.sparsity,
                offload=config.offload,
                compile=bool(config.compile),
            )
        except Disagreement:  # the factory's fault, and not the layout's
            raise
        except BadInput as refusal:
            raise Unavailable(str(refusal)) from None

    def run(self) -> None:
        self.result = self.first_step = None  # they would count in this run's peak memory
        self.result = self._generate(self.arguments)
        if self.config.compile and self.rank.device.type == "cuda" and not self.graph_peak_bytes:
            self.graph_peak_bytes = torch.cuda.max_memory_allocated()  # this run captured the graphs

    def _generate(self, call: Config) -> Any:
        """Call the pipeline with the point's seed, and return its samples."""
        self.stopwatch.new_run()
        generator = torch.Generator().manual_seed(self.config.seed)
        torch.manual_seed(self.config.seed)  # for noise that is not drawn from the generator
        seeded = {"generator": generator} if "generator" in self.accepted else {}
        # Some pipelines rewrite a list of prompts in place.
        given = {name: list(x) if isinstance(x, list) else x for name, x in call.items()}
        with _true_float32(self.rank.dtype):
            return self.pipe(**given, **seeded)[0]

    def outputs(self) -> dict[str, Tensor]:
        if self.first_step is None:
            raise BadInput(f"{type(self.pipe).__name__} never called its denoiser")
        self.weight_bytes = self._weight_bytes()  # under `offload`, some arrive at their first use
        outputs = {"output": torch.as_tensor(self.result), "first_step": self.first_step}
        if self._first_call and self.methods.on:
            net, args, kwargs = self._first_call
            with unrounded(net):
                outputs[UNROUNDED["first_step"]] = _predict_again(net, *args, **kwargs)
        return outputs

    def rounding(self) -> dict[str, float]:
        if self.config.dtype == "float32" or not self._first_call:
            return {}
        net, args, kwargs = self._first_call
        measure = partial(rounding_of_call, partial(_predict_again, net), args, kwargs, self.rank.dtype)
        return by_saved_tensor(measure, [net], self.methods)

    def fingerprints(self) -> dict[str, str]:
        """Digest the input files again, so that a file that was replaced during the point is noticed."""
        files = PipelineSpec.input_files(self.config) if self.rank.index == 0 else {}
        return {name: contents.digest(path) for name, path in files.items()}

    def columns(self, latencies: list[float]) -> dict[str, Cell]:
        columns: dict[str, Cell] = {}
        for part in _PARTS:
            seconds = self.stopwatch.seconds(part, len(latencies))
            columns[f"{part}_s"] = statistics.median(seconds) if seconds else None
        columns["samples_per_s"] = len(self.result) / statistics.median(latencies)
        if self.arguments.get("output_type") != "latent":
            columns["end_to_end_s"] = statistics.median(latencies)
        columns["weights_fingerprint"] = self._fingerprint
        columns["blocks_run"] = self.blocks_run
        columns |= self.methods.columns(self.attention_kept)
        if hasattr(self.pipe, "attention_backend"):
            columns["attention_backend"] = self.pipe.attention_backend
        columns["compiled"] = bool(self.config.compile)
        columns |= fp8.columns(self.config.quantize, self.rank.device)
        if isinstance(self.spread, spread.SpreadDecode):
            columns["vae_tiles"] = self.spread.tiles
        # The pipeline's figures are those of its last call, so they are read before the other prompts run.
        self._warnings = [
            *tiles.warnings(getattr(self.spread, "tiles", None), self.rank.world_size),
            *cache_keys.warnings(self.config.cache, self.blocks_run),
            *self.methods.warnings(self.attention_kept),
        ]
        return columns | self._pictures()

    def warnings(self) -> list[str]:
        return self._warnings

    @property
    def blocks_run(self) -> float:
        return getattr(self.pipe, "blocks_run", 1.0)

    @property
    def attention_kept(self) -> float:
        return getattr(self.pipe, "attention_kept", 1.0)

    def _modules(self, *prefixes: str) -> list[nn.Module]:
        parts = vars(self.pipe).items()
        return [part for name, part in parts if name.startswith(prefixes) and isinstance(part, nn.Module)]

    def _weight_bytes(self) -> int:
        on_host = list(encoders_of(self.pipe)) if self.config.offload else []
        return held_bytes(nn.ModuleList(part for part in self._modules("") if part not in on_host))

    def _arguments(self, call: Config) -> Config:
        """Return the arguments of a call, with our defaults and with its pictures loaded."""
        defaults = {"output_type": "np"}
        if self._modules("text_encoder"):
            defaults["prompt"] = DiffusionKeys().prompt
        given = {name: arguments.with_pictures(name, value, load_image) for name, value in call.items()}
        return {name: value for name, value in defaults.items() if name in self.accepted} | given

    def _tile(self) -> None:
        """Turn on diffusers' tiling if asked.

        A baseline then has its rows' tiles, and uses none of our code.
        """
        config, vae = self.config, getattr(self.pipe, "vae", None)
        reason = spread.refusal(vae) if config.parallel.vae else None
        if reason:
            raise Unavailable(reason)
        if config.parallel.vae or config.workload.vae_tile:
            tiles.enable_tiling(vae, config.workload.vae_tile)

    def _watch(self) -> None:
        for encoder in self._modules("text_encoder"):
            self.stopwatch.watch_module("text_encoder", encoder)
        for denoiser in self._modules("transformer", "unet"):
            self.stopwatch.watch_module("denoiser", denoiser)
            denoiser.register_forward_hook(self._keep_first_step, with_kwargs=True)
        for vae in self._modules("vae"):
            for name in ("encode", "decode"):
                setattr(vae, name, self.stopwatch.watched("vae", getattr(vae, name)))

    def _keep_first_step(self, net: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self.first_step is None:
            self.first_step = _first_tensor(output).detach().clone()
        if self._first_call is None and (self.methods.on or self.config.dtype != "float32"):
            self._first_call = net, *tree_map_only(Tensor, torch.clone, (args, kwargs))

    def _pictures(self) -> dict[str, Cell]:
        """Save the samples of every prompt if they are pictures or videos, and return the `image` column."""
        kind = self.arguments.get("output_type")
        if kind == "latent" or torch.as_tensor(self.result).ndim not in (4, 5):
            return {}
        saved: list[str] = []
        for samples in self._samples_of_each_prompt():
            for pixels in samples if self.rank.index == 0 else ():
                pixels = pixels.movedim(-3, -1) if kind == "pt" else pixels
                saved.append(save_picture(pixels.float(), self.rank, len(saved)))
        if not saved:
            return {}
        self._warnings += score_pictures(self.config.quality, self.rank, saved[0])
        return {"image": saved[0]}

    def _samples_of_each_prompt(self) -> Iterator[Tensor]:
        """Yield the timed prompt's samples, and then generate each other prompt's. All ranks take part."""
        yield torch.as_tensor(self.result)
        workload = self.config.workload
        for number, given in enumerate(prompts.from_file(workload)[1:], 2):
            samples = torch.as_tensor(self._generate(self._arguments(workload.call | given)))
            if not samples.isfinite().all():
                raise Wrong(f"the output of prompt {number} is not finite")
            yield samples


def _predict_again(net: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    """Run the denoiser again, bypassing the stopwatch, the compiler and any step cache."""
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        return _first_tensor(net.forward(*args, **kwargs))


def _first_tensor(output: Any) -> Tensor:
    while not isinstance(output, Tensor):
        output = output[0]
    return output


@contextmanager
def _true_float32(dtype: torch.dtype) -> Iterator[None]:
    """Turn off cuDNN's TF32 under float32. Its rounding to 10 bits would fail the check of the pixels."""
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = before and dtype != torch.float32
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before
