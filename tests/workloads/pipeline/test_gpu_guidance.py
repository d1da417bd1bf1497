"""The CFG split of a pipeline with two passes, over NCCL and with CUDA graphs. One GPU is enough."""

import pytest

from tests.support import ONCE, run_grids
from tests.workloads.pipeline import cases


@pytest.mark.gpu
def test_whole_passes_are_split_on_a_gpu_beside_ulysses(tmp_path):
    cases.picture().save(tmp_path / "start.png")
    call = cases.FROM_A_PICTURE | {"image": str(tmp_path / "start.png")}
    grid = cases.factory("two_whole_passes", call, **{"parallel.cfg": 2, "parallel.ulysses": 2})
    row = run_grids(tmp_path / "sweep", [grid], ONCE | {"device": "cuda", "dtype": "float32"}).row(n_gpus=4)
    assert row["status"] == "ok" and row["checked"] and row["sent_bytes"] > 0, row["reason"]


@pytest.mark.gpu
def test_two_passes_are_split_on_a_gpu(tmp_path, device="cuda", compiled=(False, True)):
    call = cases.VIDEO | {"num_inference_steps": 4, "negative_prompt": "fox"}
    grid = cases.factory("two_passes", call, parallel="cfg", degree=2, compile=list(compiled))
    sweep = run_grids(tmp_path, [grid], ONCE | {"device": device, "dtype": "float32", "warmup_runs": 1})
    for is_compiled in compiled:
        row = sweep.row(n_gpus=2, compile=is_compiled)
        assert row["status"] == "ok" and row["checked"] and row["sent_bytes"] > 0, row["reason"]
    assert "saved no time" not in "".join(file.read_text() for file in sweep.path.rglob("*.log"))
