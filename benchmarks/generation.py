"""Time our GPT-2 generation against transformers' `generate`, with the same prompt, length and sampling.

python -m benchmarks.generation dtype=bfloat16
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import GPT2LMHeadModel

from benchmarks import harness
from benchmarks.harness import DEVICE


def transformers_call(ours: Any, **options: Any) -> Callable[[], object]:
    keys = ours.keys
    model = GPT2LMHeadModel.from_pretrained(ours.folder, dtype=ours.rank.dtype).to(DEVICE)
    prompt = torch.tensor([ours.prompt] * keys.batch_size, device=DEVICE)
    if keys.temperature:
        options |= {"do_sample": True} | {key: keys[key] for key in ("temperature", "top_k", "top_p")}
    return partial(
        model.generate,
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=keys.max_tokens,
        max_new_tokens=keys.max_tokens,
        pad_token_id=0,
        **options,
    )


def main() -> None:
    overrides = harness.parser(__doc__).parse_args().overrides
    for config in harness.configs("workload=generate", "warmup_runs=2", *overrides):
        ours = harness.build(config)
        runs = {
            "shardsweep": ours.run,
            "transformers": transformers_call(ours),
            # On a GPU, `generate` compiles the decode step itself when its cache is static.
            "transformers, static cache": transformers_call(ours, cache_implementation="static"),
        }
        title = f"GPT-2, {config.workload.max_tokens} tokens, {config.dtype}"
        harness.show(title, harness.race(runs, config))


if __name__ == "__main__":
    main()
