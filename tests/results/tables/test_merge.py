"""From records to tables, on folders written by hand."""

import math
import shutil
import statistics

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

import results
from launcher.cli import main
from results.store.folder import SweepFolder
from results.store.records import Plan, Point, RankRecord
from results.tables.merge import Merge
from results.tables.stats import median_interval


def make_folder(path, sizes, tolerances=None):
    tolerances = tolerances or {"output": 1e-4}
    points = [
        Point(f"p{n}", {"n_gpus": n}, {"n_gpus": n}, baseline="p1", tolerances=tolerances) for n in sizes
    ]
    return SweepFolder.create(path, Plan(points, [], [], ""))


def finish(folder, latencies, output=1.0, first_step=1.0, **fields):
    point = f"p{len(latencies)}"
    for rank, times in enumerate(latencies):
        record = {"status": "ok", "device": "gpu", "latencies_s": times, "peak_memory_bytes": 10 + rank}
        folder.write_record(point, RankRecord(rank, "host", 0.0, **record | fields))
    tensors = {"output": np.full(4, output), "first_step": np.full(4, first_step)}
    save_file(tensors, folder.output(point))


def second_row(folder):
    return results.load(folder.path).iloc[1]


times = st.floats(1e-6, 1e3)
by_rank = st.integers(1, 6).flatmap(
    lambda repeats: st.lists(st.lists(times, min_size=repeats, max_size=repeats), min_size=2, max_size=4)
)


@given(by_rank)
def test_latency_is_the_median_of_each_repeats_slowest_rank(tmp_path_factory, latencies):
    ranks = len(latencies)
    folder = make_folder(tmp_path_factory.mktemp("merge"), [1, ranks])
    finish(folder, [[2.0]])
    finish(folder, latencies)
    merge = Merge(folder)
    row, expected = merge.results().iloc[1], np.median(np.max(latencies, axis=0))
    assert row["latency_low_s"] <= row["latency_s"] == pytest.approx(expected)
    assert row["latency_s"] <= row["latency_high_s"]
    assert row["efficiency"] * ranks == pytest.approx(row["speedup"]) == pytest.approx(2 / expected)
    assert row["peak_memory_bytes"] == 9 + ranks
    assert list(merge.ranks()["latency_s"])[1:] == [time for rank in latencies for time in rank]


@pytest.mark.parametrize("n", [5, 8, 20, 41])
def test_the_interval_is_the_narrowest_with_90_percent_coverage(n):
    low, high = median_interval(range(n))

    def coverage(trim):
        return sum(math.comb(n, below) for below in range(trim + 1, n - trim)) / 2**n

    assert low + high == 2 * statistics.median(range(n))
    assert coverage(low) >= 0.9 > coverage(low + 1)


@pytest.mark.parametrize(
    ("tolerance", "ours", "status"),
    [
        (1e-4, {"output": 1.00005}, "ok"),
        (1e-4, {"output": 1.0002}, "wrong"),
        (1e-4, {"output": math.nan}, "wrong"),
        (None, {"output": 1.5}, "ok"),
        (None, {"output": 1.5, "first_step": 1.001}, "wrong"),
    ],
)
def test_each_tensor_is_held_to_its_own_tolerance(tmp_path, tolerance, ours, status):
    folder = make_folder(tmp_path, [1, 2], {"output": tolerance, "first_step": 1e-4})
    finish(folder, [[2.0]])
    finish(folder, [[1.0], [1.0]], **ours)
    row = second_row(folder)
    assert row["status"] == status
    assert row["rel_error"] == pytest.approx(ours["output"] - 1, nan_ok=True)
    assert pd.isna(row["speedup"]) == (status == "wrong")


@pytest.mark.parametrize("fields", [{"shared": True}, {"device": "another gpu"}])
def test_there_is_no_speedup_on_shared_or_unlike_devices(tmp_path, fields):
    folder = make_folder(tmp_path, [1, 2])
    finish(folder, [[2.0]])
    finish(folder, [[1.0], [1.0]], **fields)
    assert second_row(folder)["checked"]
    assert pd.isna(second_row(folder)["speedup"])


def test_a_point_is_unchecked_until_its_baseline_arrives(tmp_path):
    folder = make_folder(tmp_path, [1, 2])
    finish(folder, [[1.0], [1.0]], output=3.0)
    merge = Merge(folder)
    assert (merge.rows["p2"]["status"], merge.rows["p2"]["checked"]) == ("ok", False)
    assert "baseline is pending" in merge.rows["p2"]["reason"]
    finish(folder, [[2.0]])
    assert merge.refresh("p1")
    assert merge.rows["p2"]["status"] == "wrong"
    assert merge.rows == Merge(folder).rows


def test_a_lost_output_is_not_ok(tmp_path):
    folder = make_folder(tmp_path, [1, 2])
    finish(folder, [[2.0]])
    finish(folder, [[1.0], [1.0]])
    folder.output("p2").write_bytes(b"cut")
    assert list(results.load(folder.path)["status"]) == ["ok", "failed"]


def test_a_moved_folder_merges_to_the_same_csv(tmp_path):
    folder = make_folder(tmp_path / "here" / "sweep", [1, 2, 4])
    finish(folder, [[2.0]])
    finish(folder, [[1.0], [1.0]])
    Merge(folder).write()
    before = folder.results_csv.read_bytes()
    moved = SweepFolder(shutil.move(tmp_path / "here", tmp_path / "there") / "sweep")
    moved.results_csv.unlink()
    Merge(moved).write()
    assert moved.results_csv.read_bytes() == before
    cells = pd.read_csv(moved.results_csv, dtype=str, keep_default_na=False)
    assert list(cells["peak_memory_bytes"]) == ["10", "11", ""]
    assert list(cells["shared"]) == ["False", "False", ""]


def test_a_plan_of_bare_points_cannot_be_resumed(tmp_path, capsys):
    make_folder(tmp_path, [1, 2])
    assert main(["resume", str(tmp_path)]) == 2
    assert "point p1: its config has no launcher" in capsys.readouterr().err
