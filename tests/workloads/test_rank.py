"""The rank loop and its timer, on workloads whose true times are known. Sleeps give lower bounds only."""

import os

import pandas as pd
import pytest

from results.store.folder import SweepFolder
from tests.support import ONCE, run_grids

SCRIPTED = "target: tests.workloads.fakes.Scripted\naxes: [data]\nact: nothing\n"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, long_run):
    folder = tmp_path_factory.mktemp("rank")
    (folder / "conf/workload").mkdir(parents=True)
    (folder / "conf/workload/scripted.yaml").write_text(SCRIPTED)
    scripted = {"workload": "scripted", "parallel": "data"}
    grids = [
        scripted | {"workload.act": "slow_first_call", "warmup_runs": 1, "repeats": 3},
        scripted | {"workload.act": ["large", "small"]},
        scripted | {"workload.act": "take_turns_being_slow", "degree": 2, "repeats": 4},
        scripted | {"workload.act": ["leave_a_gather_pending", "nan", "disagree", "raise"], "degree": 2},
        scripted | {"degree": [2, 4]},
        {"parallel": "tensor", "degree": 2, "workload.batch_size": 4, "workload.height": 32},
        {"workload.target": "tests.workloads.fakes.BrokenKernel", "workload.height": 64, "workload.steps": 2},
    ]
    if long_run:
        no_compiler = {"compile": True, "env.CXX": "/no/such/compiler"}
        grids.append(no_compiler | {"workload.height": 48, "workload.steps": 1})
    return run_grids(folder, grids, ONCE | {"env.STAMP": "${now:%H:%M:%S.%f}"})


def act(sweep, name, n_gpus):
    return sweep.row({"workload.act": name}, n_gpus=n_gpus)


def by_rank(sweep, row):
    ranks = pd.read_csv(sweep.path / "ranks.csv").query("point == @row.point")
    return ranks.pivot(index="repeat", columns="rank", values="latency_s")


def test_warm_up_is_kept_apart(sweep):
    row = act(sweep, "slow_first_call", 1)
    assert 0.1 <= row["latency_s"] <= row["latency_high_s"] < 2 <= row["warmup_s"]
    assert row["repeats"] == 3


def test_latency_follows_the_slowest_rank_of_each_repeat(sweep):
    row = act(sweep, "take_turns_being_slow", 2)
    latencies = by_rank(sweep, row)
    assert list(latencies.idxmax(axis=1)) == [1, 0, 1, 0]
    assert row["latency_s"] == pytest.approx(latencies.max(axis=1).median())
    assert row["latency_low_s"] >= 0.3


def test_waiting_for_a_pending_collective_is_counted(sweep):
    assert by_rank(sweep, act(sweep, "leave_a_gather_pending", 2)).loc[0, 0] > 0.15


def test_throughput_counts_the_batch_once(sweep):
    row = sweep.row(tensor=2)
    assert row["samples_per_s"] == pytest.approx(4 / row["latency_s"])


def test_a_small_point_after_a_large_one_has_its_own_peak_memory(sweep):
    large, small = act(sweep, "large", 1), act(sweep, "small", 1)
    assert large["pid"] == small["pid"]
    assert large["peak_memory_bytes"] - small["peak_memory_bytes"] > 350e6


@pytest.mark.parametrize(("name", "cause"), [("nan", "not finite"), ("disagree", "differs from rank 0's")])
def test_a_bad_output_on_one_rank_is_wrong_and_has_no_speedup(sweep, name, cause):
    row = act(sweep, name, 2)
    assert row["status"] == "wrong"
    assert row["reason"].startswith("rank 1")
    assert cause in row["reason"]
    assert pd.isna(row["speedup"])


def test_a_broken_kernel_on_one_rank_is_wrong(sweep):
    row = sweep.row({"workload.height": 64})
    assert row["status"] == "wrong"
    assert row["reason"].startswith("rank 0: first_step on the tuned path differs from the plain path's by")


@pytest.mark.long
def test_a_node_with_no_compiler_is_told_the_way_round(sweep):
    row = sweep.row({"workload.height": 48})
    assert row["status"] == "failed" and "no C compiler" in row["reason"] and "compile=false" in row["reason"]


def test_a_failed_point_has_its_reason_and_the_sweep_goes_on(sweep):
    row = act(sweep, "raise", 2)
    assert (row["status"], row["reason"]) == ("failed", "rank 1: ValueError: no such luck")
    assert "no such luck" in SweepFolder(sweep.path).log(row["point"], 1).read_text()
    assert act(sweep, "nothing", 2)["status"] == "ok"
    assert sweep.process.returncode == 1


def test_ranks_have_the_same_threads_at_every_degree_and_say_when_they_share(sweep):
    rows = sweep.rows({"workload.act": "nothing"})
    assert list(rows["threads"]) == [1, 1, 1]
    shared = [ranks > len(os.sched_getaffinity(0)) for ranks in (1, 2, 4)]
    assert list(rows["shared"]) == shared
    assert list(rows["speedup"].isna()) == shared
    assert ("warning: 4 ranks share" in sweep.process.stdout) == shared[-1]


def test_only_loopback_is_listened_on(sweep):
    assert act(sweep, "nothing", 4)["listening"] == "127.0.0.1"


def test_every_rank_of_every_point_sees_one_value_of_a_clock(sweep):
    stamp = SweepFolder(sweep.path).plan.points[0].config["env"]["STAMP"]
    assert list(sweep.rows({"workload.act": "nothing"})["seen"]) == [str([stamp] * n) for n in (1, 2, 4)]
