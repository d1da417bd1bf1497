"""summary.csv has the rows of results.csv, and only the columns that a person compares."""

import shutil

import pandas as pd
import pytest

from results.columns import COLUMNS, Column, Scope
from results.store.folder import SweepFolder
from results.tables.merge import Merge
from tests.results.made_up import MadeUp
from tests.support import ROOT

FIXTURES = ROOT / "tests" / "fixtures"


def summary_of(path):
    Merge(SweepFolder(path)).write()
    summary, results = (pd.read_csv(path / name) for name in ("summary.csv", "results.csv"))
    assert len(summary.columns) <= 20 and summary.notna().any().all()
    same = [name for name in summary if name != "other_settings"]
    pd.testing.assert_frame_equal(summary[same], results[same], rtol=1e-3, check_dtype=False)
    return summary


@pytest.mark.parametrize(
    "name", ["format-1", "release-0.1/local", "release-0.1/slurm", "release-0.1/forecast"]
)
def test_old_folders_get_one(tmp_path, name):
    summary = summary_of(shutil.copytree(FIXTURES / name, tmp_path / "sweep"))
    assert {"point", "status"} <= set(summary)
    assert ("latency_s" in summary) == (name == "format-1")  # the others have not run


def test_a_forecast_has_only_forecast_figures(tmp_path):
    sweep = MadeUp(tmp_path, "launcher=forecast", "parallel=ulysses", "degree=1,2")
    sweep.predict("single", 2)
    sweep.predict("ulysses2", 1.25)
    figures = {"latency_s": 1.25, "speedup": 1.6, "gpu_seconds_per_sample": 2.5, "peak_memory_bytes": 10**9}
    expected = {f"forecast_{name}": value for name, value in figures.items()} | {"forecast_fits": True}
    assert summary_of(tmp_path).iloc[1, 4:].to_dict() == expected


def test_a_lossy_row_cannot_be_taken_for_an_exact_one(tmp_path, monkeypatch):
    monkeypatch.setitem(
        COLUMNS, "kept", Column("kept", float, scope=Scope.SOME, open=True, lossy_key="quantize")
    )
    sweep = MadeUp(tmp_path, "parallel=ulysses", "degree=1,2", "quantize=none,fp8", "seed=3")
    for point in sweep.points:
        fp8 = point.labels["quantize"] == "fp8"
        seconds = (1 if fp8 else 2) / point.n_gpus / 3
        sweep.finish(point.id, seconds, error=0.25 * fp8, columns={"kept": 0.5}, strangers=fp8)
    summary = summary_of(tmp_path).set_index(["quantize", "n_gpus"])
    assert "seed" not in summary and "workload" not in summary
    assert summary.loc["fp8", 2].drop("point").to_dict() == {
        "parallel": "ulysses",
        "status": "ok",
        "warnings": "another process on its GPU",
        "latency_s": 0.1667,
        "speedup": 2,
        "reference_speedup": 4,
        "gpu_seconds_per_sample": 0.3333,
        "peak_memory_bytes": 10**9,
        "exact": False,
        "lossy_methods": "quantize",
        "reference_error": 0.25,
        "kept": 0.5,
    }
    results = pd.read_csv(tmp_path / "results.csv").set_index(["quantize", "n_gpus"])
    assert results.loc["none", "exact"].all() and pd.isna(results.loc[("fp8", 1), "rel_error"])


def test_settings_that_do_not_fit_share_a_column(tmp_path):
    sweep = MadeUp(tmp_path, "parallel=ulysses", "degree=1,2")
    keys = [f"env.KEY{number}" for number in range(25)]
    for value, point in enumerate(sweep.points):
        point.labels.update(dict.fromkeys(keys, value))
    plan = sweep.folder.plan
    plan.swept.extend(keys)
    plan.points[:] = sweep.points
    sweep.folder = SweepFolder.create(tmp_path / "wide", plan)
    sweep.finish("single", 1)
    summary = summary_of(tmp_path / "wide")
    assert len(summary.columns) == 20 and {"latency_s", "status", "env.KEY0"} <= set(summary)
    assert summary["other_settings"][1].endswith("env.KEY23=1 env.KEY24=1")
