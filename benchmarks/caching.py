"""This benchmark compares the PSNR of our step caches and cache-dit's, at half and a third of the blocks.

The trained mini model draws its twenty prompts in 30 steps, through diffusers' pipeline. Each side's settings
are ranked on the first few prompts, and the best that stays within the share on all of them is reported.
cache-dit is no dependency of ours: `pip install cache-dit==1.5.3` first.
"""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from diffusers import PixArtAlphaPipeline
from torch import Tensor

import shardsweep
from benchmarks import harness
from workloads.diffusion.loading import weights
from workloads.diffusion.text import stand_in_words

STEPS, BLOCKS, SHARES = 30, 8, (1 / 2, 1 / 3)
Settings = dict[str, Any]
Install = Callable[[Any], Callable[[], float]]  # gives a pipeline a cache; then tells a call's share


@dataclass(frozen=True)
class Score:
    share: float
    psnr_db: float
    worst_psnr_db: float


def schedules(full_steps: int) -> Iterator[tuple[int, int]]:
    """Yield each interval with the longest warm-up for which the blocks run in exactly `full_steps` steps."""
    for interval in range(2, 6):
        fitting = [w for w in range(1, STEPS) if w + (STEPS - w) // interval == full_steps]
        yield from ((warmup, interval) for warmup in fitting[-1:])


def our_settings(share: float) -> Iterator[Settings]:
    for (warmup, interval), order in product(schedules(round(share * STEPS)), (0, 1, 2)):
        method = {"name": "taylor", "order": order} if order else {"name": "interval"}
        yield method | {"interval": interval, "warmup_steps": warmup}
    for factor in (1, 1.5, 2):
        yield {"name": "first_block", "threshold": round(factor * 0.05 / share**2, 2)}


def masks(full_steps: int) -> Iterator[tuple[int, list[int]]]:
    """Yield masks of steps for cache-dit: a warm-up, and the other full steps spread evenly."""
    for warmup, last in product((1, 2, 3), (STEPS - 1, STEPS - 3)):
        spread = torch.linspace(warmup - 1, last, full_steps - warmup + 1).round().tolist()
        yield warmup, [int(step < warmup or step in spread) for step in range(STEPS)]


def their_settings(share: float) -> Iterator[Settings]:
    """Yield cache-dit's settings. Its first block always runs, so the same share allows fewer full steps."""
    full_steps = round(STEPS * (share * BLOCKS - 1) / (BLOCKS - 1))
    for (warmup, mask), order in product(masks(full_steps), (0, 1, 2)):
        fixed = {"steps_computation_mask": mask, "steps_computation_policy": "static"}
        yield fixed | {"max_warmup_steps": warmup, "order": order}
    for factor, warmup, order in product((1, 1.5, 2), (1, full_steps // 2), (0, 1)):
        threshold = round(factor * 0.05 / share**2, 2)
        yield {"residual_diff_threshold": threshold, "max_warmup_steps": warmup, "order": order}


def ours(settings: Settings, pipe: Any) -> Callable[[], float]:
    shardsweep.parallelize(pipe, cache=settings)
    return lambda: pipe.blocks_run


def theirs(settings: Settings, pipe: Any) -> Callable[[], float]:
    import cache_dit

    calls: list[None] = []
    for block in pipe.transformer.transformer_blocks:
        block.register_forward_hook(lambda *_: calls.append(None))
    keys = {name: value for name, value in settings.items() if name != "order"}
    order = settings["order"]
    cache_dit.enable_cache(
        pipe,
        cache_config=cache_dit.DBCacheConfig(Fn_compute_blocks=1, **keys),
        calibrator_config=cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=order) if order else None,
    )

    def share() -> float:
        count = len(calls)
        calls.clear()
        return count / (STEPS * BLOCKS)

    return share


class Scenes:
    def __init__(self) -> None:
        [self.config] = harness.configs("workload.prompts=scenes", f"workload.steps={STEPS}", "device=cpu")
        self.prompts = self.config.workload.prompt_list
        self._vae = weights.load_vae(self.config.model, torch.device("cpu"), torch.float32)
        self._reference = cache(partial(self._draw, self._pipeline()))

    def score(self, install: Install, prompts: int | None = None) -> Score:
        pipe = self._pipeline()
        last_share = install(pipe)
        shares, psnrs = [], []
        for prompt in self.prompts[:prompts]:
            error = (self._draw(pipe, prompt) - self._reference(prompt)).square().mean()
            psnrs.append(float(10 * torch.log10(255**2 / error)))
            shares.append(last_share())
        return Score(statistics.mean(shares), statistics.mean(psnrs), min(psnrs))

    def _pipeline(self) -> Any:
        model = self.config.model
        net = weights.load_whole(model, torch.device("cpu"), torch.float32)
        kind = type("PixArtAlphaPipeline", (PixArtAlphaPipeline,), {})  # cache-dit changes the class
        pipe = kind(None, None, self._vae, net, weights.build(model.scheduler))
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def _draw(self, pipe: Any, prompt: str) -> Tensor:
        workload = self.config.workload
        words, mask = stand_in_words(prompt, workload.text_tokens, pipe.transformer.config.caption_channels)
        pixels = pipe(
            prompt_embeds=words[1:],
            prompt_attention_mask=mask[1:],
            negative_prompt=None,
            negative_prompt_embeds=words[:1],
            negative_prompt_attention_mask=mask[:1],
            num_inference_steps=STEPS,
            guidance_scale=workload.guidance,
            generator=torch.Generator().manual_seed(self.config.seed),
            use_resolution_binning=False,
            output_type="pt",
        ).images
        return (pixels * 255).round()


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--tuning-prompts", type=int, default=3)
    few = parser.parse_args().tuning_prompts
    scenes = Scenes()
    sides = {"shardsweep": (ours, our_settings), "cache-dit": (theirs, their_settings)}
    for share, (name, (install, candidates)) in product(SHARES, sides.items()):
        tried = []
        for settings in candidates(share):
            tried.append((scenes.score(partial(install, settings), few), settings))
            print("    tried", *tried[-1], flush=True)
        within = [(score, settings) for score, settings in tried if score.share <= share + 0.01]
        for _, settings in sorted(within, key=lambda pair: -pair[0].psnr_db):
            score = scenes.score(partial(install, settings))
            if score.share <= share + 0.01:
                print(f"{name} at {share:.0%}: {score}, with {settings}", flush=True)
                break


if __name__ == "__main__":
    main()
