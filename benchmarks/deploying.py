"""This benchmark times `parallelize(pipe, compile=True)` against the diffusion workload, on one device.

Both have the same random weights, text and noise. The pipeline's time is its whole call, from prompt
embeddings to the final latent.

python -m benchmarks.deploying model=pixart,flux
python -m benchmarks.deploying model=flux model.transformer.num_layers=1 model.transformer.num_single_layers=2
"""

import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import shardsweep
from benchmarks import denoise, harness
from workloads import memory
from workloads.config import PointConfig

WORKLOAD, PIPELINE = "the diffusion workload", "parallelize(pipe, compile=True)"
TARGET = 1.05


def first_call(name: str, run: Callable[[], Tensor]) -> Tensor:
    start = time.perf_counter()
    output = run().float().cpu()
    print(f"  {name}: first call in {time.perf_counter() - start:.1f} s", flush=True)
    return output


def measure(config: PointConfig[Any]) -> None:
    title = f"{config.model.name}, {config.workload.height} px"
    print(f"{title}: building", flush=True)
    ours = harness.build(config)

    def workload() -> Tensor:
        ours.run()
        return ours.result["output"]

    outputs = {WORKLOAD: first_call(WORKLOAD, workload)}
    pipe, text = denoise.like(ours.model, {})
    call = denoise.generation(ours.model, pipe, text)
    untouched = first_call("the untouched pipeline", call)
    shardsweep.parallelize(
        pipe, cache=config.cache, quantize=config.quantize, sparsity=config.sparsity, compile=True
    )
    first_call(PIPELINE, call)

    seconds = harness.race({WORKLOAD: workload, PIPELINE: call}, config)
    outputs[PIPELINE] = call().float().cpu()  # a later call, which only replays
    errors = {name: (out - untouched).norm() / untouched.norm() for name, out in outputs.items()}
    notes = {name: f"output {error:.1e} from the untouched pipeline's" for name, error in errors.items()}
    harness.show(title, seconds, notes)
    met = seconds[PIPELINE] <= TARGET * seconds[WORKLOAD]
    print(
        f"  {'within' if met else 'NOT within'} {TARGET - 1:.0%}; the workload: {ours.tuning()}", flush=True
    )


def main() -> None:
    given = harness.parser(__doc__).parse_args().overrides
    failed = False
    for config in harness.configs(
        "model=pixart", "warmup_runs=1", "compile=true", *given, *denoise.RANDOM_WEIGHTS
    ):
        try:
            measure(config)
        except Exception:  # the next model's figure is still wanted
            traceback.print_exc()
            failed = True
        torch.compiler.reset()
        memory.release()
    sys.exit(failed)


if __name__ == "__main__":
    main()
