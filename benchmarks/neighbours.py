"""This program is what `benchmarks.tuning script` tunes: a search for nearest neighbours, with three flags.

It compares a batch of queries with a table, one block of rows at a time. Large batches and blocks are faster
until they fall out of the caches, and the largest run out of the memory that the program allows itself.
"""

import argparse
import resource
import time

import numpy as np
import psutil

_ROWS, _WIDTH = 32_768, 64
_SPARE_BYTES = 48 * 2**20
_SECONDS = 0.3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--block", type=int, required=True)
    parser.add_argument("--dtype", choices=["float64", "float32", "complex64"], required=True)
    args = parser.parse_args()
    generator = np.random.default_rng(0)
    table = generator.random((_ROWS, _WIDTH)).astype(args.dtype)
    queries = generator.random((args.batch, _WIDTH)).astype(args.dtype)
    table[:256] @ table[:256].T  # BLAS allocates its buffers now, before the limit
    limit = psutil.Process().memory_info().vms + _SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

    durations: list[float] = []
    while sum(durations) < _SECONDS:
        start = time.process_time()
        best = np.full(args.batch, -np.inf)
        for row in range(0, _ROWS, args.block):
            best = np.maximum(best, (queries @ table[row : row + args.block].T).real.max(axis=1))
        durations.append(time.process_time() - start)
    print(f"queries a second: {args.batch / min(durations):.1f}")


if __name__ == "__main__":
    main()
