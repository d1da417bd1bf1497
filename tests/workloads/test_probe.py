import os
import sys
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from parallel.layout import Layout
from parallel.mesh import Mesh
from tests.support import plan, run_sweep
from workloads.probe import links
from workloads.probe.isolated import run_isolated
from workloads.probe.software import coverage
from workloads.probe.workload import Probe

TOO_BIG = 3 * 2**50


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    (folder / "ffmpeg").write_text("#!/bin/sh\necho 'ffmpeg version 7.1-test Copyright'\n")
    (folder / "ffmpeg").chmod(0o755)
    keys = "matmul_size=64", "iterations=2", "packages=[torch,not_installed]", "for_forecast=true"
    keys += (f"message_bytes=[1000,{TOO_BIG},12000]",)
    env = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    lines = "workload=probe", "n_gpus=3", "device=cpu", *(f"workload.{key}" for key in keys)
    return run_sweep(folder, *lines, env=env)


@pytest.fixture(scope="module")
def found(sweep):
    return pd.read_csv(sweep.path / "probe.csv").set_index(["section", "check"]).sort_index()


def one(found, section, check):
    (row,) = found.loc[[(section, check)]].to_dict("records")  # three ranks share one node and one device
    return row


def test_failed_checks_leave_the_point_ok(sweep, found):
    row = sweep.row()
    assert sweep.process.returncode == 0 and row["status"] == "ok"
    assert row["checks_failed"] == (found["status"] == "fail").sum() > 0


def test_versions(found):
    assert one(found, "versions", "torch")["detail"] == torch.__version__
    assert torch.__version__.startswith(one(found, "packages", "torch")["detail"])
    assert one(found, "packages", "not_installed")["status"] == "missing"
    assert one(found, "packages", "ffmpeg")["detail"] == "7.1-test"


def test_each_backend_and_dtype_passes_or_says_why(found):
    assert list(found.loc["operations", "status"]) == ["pass"] * 3
    for dtype in ("float32", "float16", "bfloat16"):
        for backend in ("auto", "flash", "math"):
            assert one(found, "sdpa", f"{backend} {dtype}")["status"] == "pass"
        for backend in ("cudnn", "efficient"):
            row = one(found, "sdpa", f"{backend} {dtype}")
            assert row["status"] == "missing" and "GPU" in row["detail"]
        speed = one(found, "speed", f"matmul {dtype}")
        assert speed["tflops"] * 1e12 * speed["latency_s"] == pytest.approx(2 * 64**3)


@pytest.mark.parametrize(
    ("name", "share"),
    [("all_reduce", 4 / 3), ("all_gather", 2 / 3), ("all_to_all", 2 / 3), ("shift", 1), ("send_receive", 1)],
)
def test_links_by_message_size(found, name, share):
    rows = found.loc[[("links", name)]].set_index("message_bytes")
    assert dict(rows["status"]) == {1008: "pass", TOO_BIG: "fail", 12000: "pass"}
    assert rows["bytes_per_s"][12000] * rows["latency_s"][12000] == pytest.approx(12000 * share)
    assert pd.notna(rows["overlapped_s"][12000]) == (name in ("all_gather", "shift", "send_receive"))


def test_figures_for_a_forecast_have_intervals(found):
    gather, crowding = found.loc[[("links", "all_gather")]].iloc[0], one(found, "crowding", "computing")
    for row, name in (
        (gather, "blocking"),
        (gather, "overlapped"),
        (crowding, "together"),
        (crowding, "alone"),
    ):
        assert row[f"{name}_low_s"] <= row[f"{name}_s"] <= row[f"{name}_high_s"]
    assert crowding["alone_low_s"] > 0


@pytest.mark.long
def test_smaller_groups_are_timed_for_a_forecast(tmp_path):
    keys = "links_only=true", "for_forecast=true", "iterations=1", "message_bytes=[1024]"
    done = run_sweep(
        tmp_path, "workload=probe", "n_gpus=4", "device=cpu", *(f"workload.{key}" for key in keys)
    )
    rows = pd.read_csv(done.path / "probe.csv").query("check == 'all_to_all'").set_index("group_ranks")
    assert dict(rows["bytes_per_s"] * rows["latency_s"]) == pytest.approx({4: 768, 2: 512})


@pytest.mark.parametrize(("behind_s", "added_s"), [(None, 5.0), (5.0, 1.0)])
def test_an_exchange_is_charged_only_what_it_adds_to_computing(monkeypatch, behind_s, added_s):
    """On a made-up clock, a product takes 2 s. A transfer takes 1 s to start, and 4 s more to arrive.

    The 0.5 s that it takes to prepare are in a forecast's traces.
    """
    clock = SimpleNamespace(now=0.0)

    def compute():
        clock.now += 2

    def exchange(group, x, overlap):
        clock.now += 0.5
        if isinstance(group, links._Silent):
            return lambda: [x]
        clock.now += 1
        arrival = clock.now + 4

        def wait():
            clock.now = max(clock.now, arrival)
            return [x]

        return wait

    monkeypatch.setattr("workloads.runtime.timer.time", SimpleNamespace(perf_counter=lambda: clock.now))
    mesh = Mesh(Layout(), "cpu")
    rank = SimpleNamespace(device=torch.device("cpu"), mesh=mesh, world_size=1, gather=lambda x: [x])
    assert links._added(rank, mesh.data, exchange, torch.zeros(1), compute, 3, behind_s)() == added_s


def test_the_report_is_printed(sweep):
    lines = [" ".join(line.split()) for line in sweep.process.stdout.splitlines()]
    assert "flash bfloat16 pass" in lines and "cudnn float16 it needs a GPU" in lines


def test_a_nodes_findings_are_in_the_log_before_the_links_are_tried(sweep):
    log = (sweep.path / "points" / sweep.row()["point"] / "rank0.log").read_text()
    assert "flash bfloat16" in log and "all_reduce" not in log


def test_reserved_gpus_that_torch_does_not_see_are_a_finding(monkeypatch):
    monkeypatch.setattr("workloads.probe.workload.run_isolated", lambda *args, limit_s: [])
    (point,) = plan("workload=probe", "launcher=slurm", "workload.packages=[]").points
    rank = SimpleNamespace(index=0, world_size=1, device=torch.device("cpu"), gather=lambda one: [one])
    probe = Probe(point.config, rank)
    probe.run()
    assert "FAIL: the job reserved GPUs, but torch" in probe.report()


CHECKS = """
import os, signal, time

def checks():
    return [
        ("a", "noisy", lambda: print("{not json")),
        ("a", "crashes", lambda: os.kill(os.getpid(), signal.SIGKILL)),
        ("a", "raises", lambda: 1 / 0),
        ("a", "hangs", lambda: time.sleep(600)),
        ("a", "last", lambda: "fine"),
    ]
"""


def test_a_check_that_crashes_or_hangs_does_not_stop_the_others(tmp_path, monkeypatch):
    (tmp_path / "rough_checks.py").write_text(CHECKS)
    monkeypatch.syspath_prepend(tmp_path)
    findings = run_isolated(__import__("rough_checks").checks, limit_s=5)
    del sys.modules["rough_checks"]
    assert [row["status"] for row in findings] == ["pass", "fail", "fail", "fail", "pass"]
    assert findings[3]["detail"] == "no result within workload.check_timeout=5 s"
    assert "killed" in findings[1]["detail"] and "ZeroDivisionError" in findings[2]["detail"]


@pytest.mark.parametrize(
    ("built", "card", "said"),
    [
        ("sm_80 sm_90", "sm_90", "compiled in"),
        ("sm_90a", "sm_90", "compiled in"),
        ("sm_80 sm_86 sm_90", "sm_89", "sm_86"),
        ("sm_90 sm_100f", "sm_103", "sm_100"),
        ("sm_90 compute_90", "sm_120", "compute_90"),
        ("gfx90a gfx942", "gfx942", "compiled in"),
        ("sm_80 sm_90", "sm_120", None),
        ("sm_75 compute_90", "sm_70", None),
        ("sm_100a", "sm_103", None),
        ("gfx90a", "gfx1100", None),
    ],
)
def test_whether_a_build_covers_a_card(built, card, said):
    if said:
        assert said in coverage(built.split(), card)
    else:
        with pytest.raises(RuntimeError, match=card):
            coverage(built.split(), card)


def test_a_layout_is_only_a_number_of_ranks():
    (point,) = plan("experiment=probe", "parallel=all", "n_gpus=4").points
    assert (point.labels["data"], point.baseline) == (4, None)
