"""The pipeline workload: a run is one call of a diffusers pipeline, from the prompt to the pixels."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from diffusers.utils import load_image
from torch import Tensor, nn

from results.store.records import Cell
from workloads.base import Rank, Unavailable, Workload
from workloads.caching import keys as cache_keys
from workloads.config import PointConfig
from workloads.deploy.parallelize import apply
from workloads.deploy.peers import Disagreement
from workloads.diffusion import pictures, spread, tiles
from workloads.diffusion.keys import DiffusionKeys
from workloads.pipeline import arguments, loading
from workloads.pipeline.spec import PipelineSpec
from workloads.pipeline.stopwatch import Stopwatch
from workloads.spec import BadInput

_PARTS = ("text_encoder", "denoiser", "vae")


class Pipeline(Workload[PipelineSpec]):
    TYPED = True

    def __init__(self, config: PointConfig[PipelineSpec], rank: Rank) -> None:
        super().__init__(config, rank)
        if factory := config.workload.factory:
            self.pipe = loading.from_factory(factory, rank.device, rank.dtype)
        else:
            self.pipe = loading.from_checkpoint(config.model, rank.device, rank.dtype)
        self.pipe.set_progress_bar_config(disable=True)
        if not (denoisers := self._modules("transformer", "unet")):
            raise BadInput(f"{type(self.pipe).__name__} has neither a transformer nor a unet")
        loading.require_dtype(denoisers[0], rank.dtype)
        self.accepted = arguments.accepted(type(self.pipe))
        self.arguments = self._arguments()

        self._tile()
        # Otherwise this is the baseline, which must owe nothing to the code that it checks.
        if rank.world_size > 1 or config.compile or config.cache.on:
            self.parallelize()
        self.spread = getattr(getattr(self.pipe, "vae", None), "decode", None)
        self.weight_bytes = sum(one.nbytes for one in nn.ModuleList(self._modules("")).parameters())

        self.stopwatch = Stopwatch(rank.device)
        self._watch()
        self.first_step: Tensor | None = None
        self.result: Any = None

    def parallelize(self) -> None:
        config = self.config
        try:
            apply(
                self.pipe,
                self.rank.mesh,
                vae=config.parallel.vae,
                cache=config.cache,
                compile=bool(config.compile),
            )
        except Disagreement:  # the factory's fault, and not the layout's
            raise
        except BadInput as refusal:
            raise Unavailable(str(refusal)) from None

    def run(self) -> None:
        self.result = self.first_step = None  # or the last run's would count in this one's peak
        self.stopwatch.new_run()
        generator = torch.Generator().manual_seed(self.config.seed)
        torch.manual_seed(self.config.seed)  # for noise that is not drawn from the generator
        seeded = {"generator": generator} if "generator" in self.accepted else {}
        with _true_float32(self.rank.dtype):
            self.result = self.pipe(**self.arguments, **seeded)[0]
        if self.config.compile and self.rank.device.type == "cuda" and not self.graph_peak_bytes:
            self.graph_peak_bytes = torch.cuda.max_memory_allocated()  # this run captured the graphs

    def outputs(self) -> dict[str, Tensor]:
        if self.first_step is None:
            raise BadInput(f"{type(self.pipe).__name__} never called its denoiser")
        return {"output": torch.as_tensor(self.result), "first_step": self.first_step}

    def columns(self, latencies: list[float]) -> dict[str, Cell]:
        times = {part: self.stopwatch.seconds(part, len(latencies)) for part in _PARTS}
        columns: dict[str, Cell] = {f"{p}_s": statistics.median(t) if t else None for p, t in times.items()}
        columns["samples_per_s"] = len(self.result) / statistics.median(latencies)
        columns["blocks_run"] = self.blocks_run
        columns["compiled"] = bool(self.config.compile)
        if isinstance(self.spread, spread.SpreadDecode):
            columns["vae_tiles"] = self.spread.tiles
        return columns | (self._save_pictures() if self.rank.index == 0 else {})

    def doubts(self) -> list[str]:
        idle = cache_keys.doubts(self.config.cache, self.blocks_run)
        return tiles.doubts(getattr(self.spread, "tiles", None), self.rank.world_size) + idle

    @property
    def blocks_run(self) -> float:
        return getattr(self.pipe, "blocks_run", 1.0)

    def _modules(self, *prefixes: str) -> list[nn.Module]:
        parts = vars(self.pipe).items()
        return [part for name, part in parts if name.startswith(prefixes) and isinstance(part, nn.Module)]

    def _arguments(self) -> dict[str, Any]:
        call = self.config.workload.call
        arguments.require_known(call, type(self.pipe))
        defaults = {"output_type": "np"} | (
            {"prompt": DiffusionKeys().prompt} if self._modules("text_encoder") else {}
        )
        given = {name: load_image(v) if arguments.is_picture(name, v) else v for name, v in call.items()}
        return {name: value for name, value in defaults.items() if name in self.accepted} | given

    def _tile(self) -> None:
        """By diffusers' own means, so that a baseline has the tiles of its rows and is still independent."""
        config, vae = self.config, getattr(self.pipe, "vae", None)
        if config.parallel.vae and (reason := spread.refusal(vae)):
            raise Unavailable(reason)
        if config.parallel.vae or config.workload.vae_tile:
            tiles.enable_tiling(vae, config.workload.vae_tile)

    def _watch(self) -> None:
        for encoder in self._modules("text_encoder"):
            self.stopwatch.watch_module("text_encoder", encoder)
        for denoiser in self._modules("transformer", "unet"):
            self.stopwatch.watch_module("denoiser", denoiser)
            denoiser.register_forward_hook(self._keep_first_step)
        for vae in self._modules("vae"):
            for name in ("encode", "decode"):
                setattr(vae, name, self.stopwatch.watched("vae", getattr(vae, name)))

    def _keep_first_step(self, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if self.first_step is None:
            while not isinstance(output, Tensor):
                output = output[0]
            self.first_step = output.detach().clone()

    def _save_pictures(self) -> dict[str, Cell]:
        """Save the samples, if they are pictures or videos: not a latent, nor sound."""
        samples, kind = torch.as_tensor(self.result).float(), self.arguments.get("output_type")
        if kind == "latent" or samples.ndim not in (4, 5):
            return {}
        samples = samples.movedim(-3, -1) if kind == "pt" else samples
        saved = [pictures.save(pixels, self.rank, number) for number, pixels in enumerate(samples)]
        return {"image": saved[0]}


@contextmanager
def _true_float32(dtype: torch.dtype) -> Iterator[None]:
    """cuDNN rounds a convolution's inputs to 10 bits by default, which alone would fail the pixels' check."""
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = before and dtype != torch.float32
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before
