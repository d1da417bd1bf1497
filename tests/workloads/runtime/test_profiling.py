import json
import os
import time

import pytest
import torch

from tests.support import ONCE, ROOT, run_grids
from workloads.base import Workload
from workloads.runtime.profiling import waiting_s

PAUSE_S = 0.3


class Late(Workload):
    """Rank 0 waits for rank 1, which pauses first."""

    def run(self):
        group, x = self.rank.mesh.data, torch.ones(4)
        if group.rank == 1:
            time.sleep(PAUSE_S)
        if self.config["workload"]["by"] == "all_reduce":
            group.all_reduce(x)
        else:
            (group.send(x, 0) if group.rank == 1 else group.receive(x, 1)).wait()


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profile")
    (folder / "conf" / "workload").mkdir(parents=True)
    late = {
        "name": "late",
        "target": "tests.workloads.runtime.test_profiling.Late",
        "axes": ["data"],
        "by": None,
    }
    (folder / "conf" / "workload" / "late.yaml").write_text(json.dumps(late))
    grids = [
        {"workload": "late", "parallel": "data", "workload.by": ["all_reduce", "send"], "profile": True},
        {"workload.height": 32, "workload.steps": 2, "profile": [True, False]},
    ]
    common = ONCE | {"degree": 2}
    return run_grids(folder, grids, common, "baseline=false", env=os.environ | {"PYTHONPATH": str(ROOT)})


def traces(sweep, row):
    paths = sorted((sweep.path / "points" / row["point"]).glob("rank*.trace.json"))
    return [json.loads(path.read_text())["traceEvents"] for path in paths]


def test_a_profiled_run_is_extra_and_leaves_a_trace_for_each_rank(sweep):
    plain, profiled = (sweep.row(workload="diffusion", profile=value) for value in (False, True))
    assert profiled["status"] == "ok", profiled["reason"]
    assert 0 < profiled["comm_share"] < 1
    assert (profiled["repeats"], profiled["sent_bytes"]) == (1, plain["sent_bytes"])
    assert sweep.tensors(profiled)["output"].equal(sweep.tensors(plain)["output"])
    names = [{event["name"] for event in events} for events in traces(sweep, profiled)]
    assert ["gloo:all_to_all" in found for found in names] == [True, True]
    assert traces(sweep, plain) == [] and sweep.rows(profile=False)["comm_share"].isna().all()


@pytest.mark.parametrize("by", ["all_reduce", "send"])
def test_the_rank_that_waits_is_charged_and_the_late_one_is_not(sweep, by):
    row = sweep.row({"workload.by": by})
    waiting, late = (waiting_s(events, on_gpu=False) for events in traces(sweep, row))
    assert waiting > 0
    assert late <= row["profiled_s"] - PAUSE_S
    assert row["comm_share"] == pytest.approx((waiting + late) / 2 / row["profiled_s"])


def event(name, start_ms, end_ms, cat="kernel", tid=1):
    return {
        "ph": "X",
        "name": name,
        "cat": cat,
        "tid": tid,
        "ts": start_ms * 1e3,
        "dur": (end_ms - start_ms) * 1e3,
    }


GEMM, NCCL = "nvjet_tst_128x256", "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)"


@pytest.mark.parametrize(
    "kernels, milliseconds",
    [
        ([(GEMM, 0, 10), (NCCL, 10, 14), (GEMM, 14, 20)], 4),
        ([(GEMM, 0, 10), (NCCL, 10, 14), (GEMM, 13.999, 20)], 4),
        ([(NCCL, 0, 8), (GEMM, 0, 10)], 0),  # hidden
        ([(NCCL, 0, 13), (GEMM, 0, 10), (GEMM, 13, 20)], 3),  # partly hidden
        ([(NCCL, 0, 30), (GEMM, 0, 10), (GEMM, 15, 28)], 2),  # the first pause is the host's
        ([(GEMM, 0, 10), (NCCL, 10, 14), (NCCL, 12, 16)], 6),  # two streams at once
        ([(GEMM, 0, 10), (GEMM, 15, 20)], 0),
    ],
)
def test_on_a_gpu_only_kernels_that_nothing_hides_count(kernels, milliseconds):
    noise = [event("nccl:all_to_all", 0, 40, "gpu_user_annotation"), event("aten::mm", 0, 40, "cpu_op")]
    events = [event(*kernel) for kernel in kernels] + noise
    assert waiting_s(events, on_gpu=True) == pytest.approx(milliseconds / 1e3)


def test_a_trace_without_kernels_gives_no_figure():
    assert waiting_s([event("cudaGraphLaunch", 0, 1, "cuda_runtime")], on_gpu=True) is None


def test_on_a_cpu_the_barrier_and_gloos_own_copies_are_set_aside():
    events = [
        event("gloo:barrier", 0, 9, "user_annotation", tid=2),
        event("shardsweep: run", 10, 30, "user_annotation"),
        event("aten::mm", 10, 15, "cpu_op"),
        event("gloo:all_gather", 12, 20, "user_annotation", tid=2),
        event("aten::copy_", 18, 20, "cpu_op", tid=2),
    ]
    assert waiting_s(events, on_gpu=False) == pytest.approx(0.005)
