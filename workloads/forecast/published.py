"""This module reads NVIDIA's nccl-tests timings of collectives within one node. It imports no torch.

nccl-measured.csv is from `nccl_perf.parquet` in ai-dynamo/aiconfigurator (commit 095f58a51, Apache-2.0), less
its reduce-scatters.
"""

import csv
import re
from collections import defaultdict
from pathlib import Path

Timings = dict[tuple[str, int], dict[int, float]]  # by collective and ranks: seconds by bytes out of a rank

# The SXM boards only: their PCIe and NVL namesakes have other links.
_DEVICES = re.compile(r"\b(A100(?=-SXM)|H100|H200|B200|L40S)\b(?!.*\b(PCIe|NVL)\b)")


def read() -> dict[str, Timings]:
    """Return the published timings, by the name of the GPU."""
    systems: dict[str, Timings] = defaultdict(lambda: defaultdict(dict))
    for row in csv.DictReader(Path(__file__).with_name("nccl-measured.csv").read_text().splitlines()):
        kind, ranks = row["collective"], int(row["gpus"])
        # nccl-tests counts the whole buffer, a rank's own part included. An all-reduce goes round twice.
        sent = int(row["buffer_bytes"]) * (ranks - 1) // ranks * (2 if kind == "all_reduce" else 1)
        systems[row["system"].removesuffix("_sxm")][kind, ranks][sent] = float(row["microseconds"]) / 1e6
    for timings in systems.values():
        # No sends were timed, but an all-to-all between two GPUs is one send each way.
        timings["send", 2] = timings["shift", 2] = timings["all_to_all", 2]
    return systems


def name_for(device: str) -> str | None:
    """Return the name of the published timings for a CUDA device name, or None if there are none."""
    found = _DEVICES.search(device)
    return found[1].lower() if found else None
