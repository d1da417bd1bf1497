"""A GPU never holds more of a transformer than its rank keeps: in a row, and in the row's export."""

import os
import re
import socket
import subprocess
import sys

import diffusers
import pytest
import torch

from tests.launcher.export.rows import export
from tests.support import ONCE, ROOT, run_grids
from tests.workloads.diffusion.models import pipelines
from tests.workloads.pipeline import cases
from workloads import memory
from workloads.pipeline.workload import Pipeline

HERE = "tests.workloads.pipeline.test_gpu_memory"
RUN = "import runpy, torch; runpy.run_path('generate.py'); print('peak', torch.cuda.max_memory_allocated())"


def transformer():
    """640 MB in bfloat16, beside which the activations and the other parts are small."""
    sizes = {"num_layers": 6, "num_single_layers": 6, "num_attention_heads": 8, "in_channels": 16}
    return diffusers.FluxTransformer2DModel(**sizes, joint_attention_dim=32, pooled_projection_dim=8)


def make(dtype):
    parts = pipelines.flux(False).components | {"transformer": transformer().eval()}
    return diffusers.FluxPipeline(**parts).to(dtype=dtype)


class Measured(Pipeline):
    """A row's own peak leaves loading out."""

    def __init__(self, config, rank):
        memory.reset_peak(rank.device)
        super().__init__(config, rank)
        self.loading_bytes = memory.peak_bytes(rank.device)

    def columns(self, latencies):
        return super().columns(latencies) | {"loading_bytes": self.loading_bytes}


def peaks_of_two_ranks(folder):
    """Both take the first GPU. NCCL allows that only if it takes them for two hosts."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    env |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
    env = os.environ | env | {"LOCAL_RANK": "0", "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RUN],
            cwd=folder,
            env=env | {"RANK": rank, "NCCL_HOSTID": f"test-{rank}"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        printed = [rank.communicate(timeout=180)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    return [int(re.search(r"peak (\d+)", text)[1]) for text in printed]


@pytest.mark.gpu
def test_a_gpu_gets_only_its_share_of_a_split_transformer(tmp_path, device="cuda"):
    keys = {"workload.factory": f"{HERE}:make", "workload.target": f"{HERE}.Measured", "dtype": "bfloat16"}
    grid = cases.pipeline(cases.IMAGE, parallel="tensor", degree=2, quantize="fp8") | keys
    sweep = run_grids(tmp_path, [grid], ONCE | {"device": device}, "baseline=false")
    row = sweep.row(n_gpus=2)
    assert row["status"] == "ok", row["reason"]
    (tmp_path / "generate.py").write_text(export(sweep.path, row["point"], "python").text)
    exported = max(peaks_of_two_ranks(tmp_path))

    with torch.device("meta"):
        whole = 2 * transformer().num_parameters()
    print(f"{whole=} {exported=}", dict(row[["weight_bytes", "loading_bytes", "peak_memory_bytes"]]))
    assert row["loading_bytes"] <= row["peak_memory_bytes"] < 0.8 * whole
    assert exported < row["peak_memory_bytes"] + 0.1 * whole
