"""Reading many folders: one table, stable dtypes, and a cache that is never out of date."""

import json
import shutil
import time
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file

import shardsweep
from results.store.files import FolderError
from results.tables import history, row_cache
from results.tables.merge import Merge
from tests.results.made_up import MadeUp
from tests.support import ROOT

GRID = ("parallel=ulysses", "degree=1,2")


def finished(path, *overrides, seconds=1.0, **fields):
    sweep = MadeUp(path, *GRID, *overrides)
    for point in sweep.points:
        sweep.finish(point.id, seconds / point.n_gpus, **fields)
    return sweep


def test_rows_say_where_they_came_from_and_columns_have_roles(tmp_path):
    origin = {"commit": "000000123456", "slurm_job_id": "12"}
    retag(finished(tmp_path / "a", columns={"loss": 3}, **origin))
    finished(tmp_path / "b", "compile=true")
    table = shardsweep.load(tmp_path.glob("a"), tmp_path / "b", tmp_path / "b" / ".." / "a")
    assert list(table["sweep"]) == ["a", "a", "b", "b"]
    assert list(table["folder"]) == [str(tmp_path / name) for name in "aabb"]
    expected = origin | {"tags.run": "007", "torch_version": "2.11.0"}
    assert table.loc[1, list(expected)].to_dict() == expected
    assert table.loc[2, ["commit", "tags.run"]].isna().all()
    assert abs(pd.Timestamp.now("UTC") - table["started_at"][0]) < pd.Timedelta(minutes=10)
    assert list(table["compile"].fillna(False)) == [False, False, True, True]  # though neither swept it

    settings, results, origins = (set(table.attrs[role]) for role in ("settings", "results", "origins"))
    assert sorted([*settings, *results, *origins]) == sorted(table.columns)
    assert {"n_gpus", "ulysses", "compile", "workload.steps"} <= settings
    assert {"latency_s", "status", "loss"} <= results and {"commit", "tags.run", "point"} <= origins


def test_parquet_files_of_unlike_sweeps_read_back_as_one(tmp_path):
    pytest.importorskip("pyarrow")
    MadeUp(tmp_path / "0-pending", *GRID)
    finished(tmp_path / "1-whole", columns={"tflops": 3, "loss": 3, "note": "a"}, commit="123456")
    finished(tmp_path / "2-cached", "cache=taylor", columns={"tflops": 2.5, "loss": "nan", "blocks_run": 0.5})
    mixed = MadeUp(tmp_path / "3-mixed", *GRID)
    mixed.finish("single", 1, columns={"loss": 0.5, "note": 1})
    mixed.finish("ulysses2", 1, columns={"note": "b"})
    shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "4-old")
    folders = sorted(tmp_path.iterdir())
    tables = [shardsweep.load(folder) for folder in folders]
    with pytest.warns(UserWarning, match="is unfinished"):
        whole = shardsweep.load(*folders)
    (tmp_path / "parquet").mkdir()
    for folder, table in zip(folders, tables, strict=True):
        assert table.dtypes.to_dict() == whole.dtypes[table.columns].to_dict()
        table.to_parquet(tmp_path / "parquet" / f"{folder.name}.parquet")

    assert "object" not in set(map(str, whole.dtypes))
    joined = pd.concat(map(pd.read_parquet, sorted(tmp_path.glob("parquet/*"))), ignore_index=True)
    pd.testing.assert_frame_equal(joined, whole, check_like=True)
    dataset = pd.read_parquet(tmp_path / "parquet")
    assert {"blocks_run", "tflops", "commit"} <= set(dataset)  # though the first file has no value for them
    pd.testing.assert_frame_equal(dataset, whole[dataset.columns])


def test_a_folder_with_a_problem_is_named_and_costs_only_its_rows(tmp_path):
    sweeps = {name: finished(tmp_path / name) for name in ("good", "plan", "record")}
    sweeps["plan"].folder.plan_file.write_text('{"format": 1, "points": [')
    (tmp_path / "record/points/01-ulysses2/rank1.json").write_text("{")
    MadeUp(tmp_path / "unfinished", *GRID).finish("single", 1)
    failed = MadeUp(tmp_path / "failed", *GRID)
    failed.finish("single", 1)
    failed.fail("ulysses2", "failed", "rank 1: RuntimeError")
    names = ["plan", "good", "missing", "record", "unfinished", "failed"]
    with pytest.warns(UserWarning) as caught:
        table = shardsweep.load(*(tmp_path / name for name in names))
    assert list(table["status"]) == ["ok", "ok", "ok", "failed", "ok", "pending", "ok", "failed"]
    assert [problem.removeprefix(f"{tmp_path}/") for problem in table.attrs["problems"]] == [
        "plan/plan.json is damaged or cut short, so it is left out.",
        "missing is not a sweep folder: it has no plan.json, so it is left out.",
        "record has missing or damaged files for 01-ulysses2.",
        "unfinished is unfinished: it has 1 pending of 2 points.",
    ]
    assert [(str(w.message), w.filename) for w in caught] == [(p, __file__) for p in table.attrs["problems"]]
    with pytest.raises(shardsweep.ShardsweepError, match="cut short, and none of the other 1"):
        shardsweep.load(tmp_path / "plan", tmp_path / "missing")
    with pytest.raises(shardsweep.ShardsweepError, match="no sweep folder was given"):
        shardsweep.load(tmp_path.glob("nothing-*"))


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """A finished sweep whose rows are in its cache."""
    monkeypatch.setattr(history, "CACHE_FROM", 1)
    monkeypatch.setattr(row_cache, "_SETTLING_S", -1)
    sweep = finished(tmp_path / "sweep")
    shardsweep.load(sweep.path)
    return sweep


def test_the_cache_gives_the_same_table_without_a_merge(cached, monkeypatch):
    monkeypatch.setattr(history, "CACHE_FROM", 2)
    fresh = shardsweep.load(cached.path)
    monkeypatch.setattr(history, "CACHE_FROM", 1)
    monkeypatch.setattr(history, "Merge", None)
    pd.testing.assert_frame_equal(shardsweep.load(cached.path), fresh)


def test_helper_processes_fill_the_caches_of_their_share(tmp_path, monkeypatch):
    folders = [finished(tmp_path / str(night), seconds=night + 1).path for night in range(4)]
    (folders[1] / "plan.json").write_text("")
    time.sleep(row_cache._SETTLING_S)
    monkeypatch.setattr(history, "CACHE_FROM", 1)
    monkeypatch.setattr(history, "_FOLDERS_PER_PROCESS", 2)
    monkeypatch.setattr(history.os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(history, "Merge", merge := Mock(wraps=history.Merge))
    with pytest.warns(UserWarning, match="1/plan.json is damaged"):
        assert list(shardsweep.load(folders)["latency_s"][::2]) == [1, 3, 4]
    assert [call.args[0].path.name for call in merge.call_args_list] == ["0", "2", "1"]


def edit_in_place(sweep):
    """Keep the file's size, inode and modification time."""
    file = sweep.path / "points/01-ulysses2/rank0.json"
    shutil.copystat(file, sweep.path.parent)
    file.write_text(file.read_text().replace("1000000000", "2000000000"))
    shutil.copystat(sweep.path.parent, file)


def retag(sweep):
    plan = json.loads(sweep.folder.plan_file.read_text())
    plan["points"][1]["tags"] = {"run": "007"}
    sweep.folder.plan_file.write_text(json.dumps(plan))


def replace_output(sweep):
    point = sweep.point("ulysses2")
    save_file({name: np.zeros(4, "f4") for name in point.tolerances}, sweep.folder.output(point.id))


def rename(sweep):
    sweep.path = sweep.path.rename(sweep.path.with_name("moved"))


@pytest.mark.parametrize(
    ("change", "column", "expected"),
    [
        (edit_in_place, "peak_memory_bytes", 2 * 10**9),
        (retag, "tags.run", "007"),
        (replace_output, "status", "wrong"),
        (rename, "sweep", "moved"),
        (lambda sweep: shutil.rmtree(sweep.path / "points/01-ulysses2"), "status", "pending"),
        (lambda sweep: (sweep.path / ".rows").write_bytes(b"damaged"), "status", "ok"),
    ],
)
def test_a_changed_folder_is_read_again(cached, change, column, expected):
    change(cached)
    assert shardsweep.load(cached.path)[column][1] == expected


def test_a_folder_that_has_just_changed_is_not_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "CACHE_FROM", 1)
    monkeypatch.setattr(row_cache, "_SETTLING_S", 600)
    shardsweep.load(finished(tmp_path).path)
    assert not (tmp_path / ".rows").exists()


@pytest.mark.parametrize("reader", ["results.store.folder.read_json", "results.tables.check.deserialize"])
def test_a_read_error_that_passes_is_not_cached(tmp_path, monkeypatch, reader):
    monkeypatch.setattr(history, "CACHE_FROM", 1)
    monkeypatch.setattr(row_cache, "_SETTLING_S", -1)
    finished(tmp_path)
    with monkeypatch.context() as outage:
        outage.setattr(reader, Mock(side_effect=FolderError("it cannot be read: Input/output error")))
        assert set(shardsweep.load(tmp_path)["status"]) == {"failed"}
    assert set(shardsweep.load(tmp_path)["status"]) == {"ok"}


def test_a_picture_that_could_not_be_read_once_is_measured_later(tmp_path, monkeypatch):
    sweep = finished(tmp_path, picture=np.zeros((8, 8, 3)))
    with monkeypatch.context() as outage:
        outage.setattr("PIL.Image.open", Mock(side_effect=OSError("Input/output error")))
        Merge(sweep.folder).write()
    assert list(shardsweep.load(tmp_path)["worst_psnr_db"]) == [np.inf, np.inf]
