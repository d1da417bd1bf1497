"""One rank's share of each 8-way split, beside the whole work on one device.

torch's fake process group stands in for the peers, so transfers take no time and bring no real data.
This bounds each strategy's scaling by its kernels alone.

    python -m benchmarks.share model=pixart
"""

from benchmarks import harness
from parallel import torch_internals


def main() -> None:
    given = ["model=pixart", *harness.parser(__doc__).parse_args().overrides]
    (whole,) = harness.configs(*given, "parallel=ulysses", "degree=1")
    splits = harness.configs("parallel=ulysses,ring,tensor,patch,pipefusion", "degree=8", *given)
    # Rank 1's stage is neither the first nor the last, and is among the longest.
    torch_internals.join_fake_world(rank=1, size=splits[0]["n_gpus"])
    runs = {str(config.layout): harness.build(config).run for config in [whole, *splits]}
    harness.show(f"{whole.model.name}, {whole.workload.height} px", harness.race(runs, whole))


if __name__ == "__main__":
    main()
