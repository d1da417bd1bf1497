"""The sweep folder's format is a promise.

The fixture is a real sweep on Slurm, with its paths and host renamed. Never make it anew: a later format
gets a fixture of its own.
"""

import json
import shutil
from dataclasses import fields

import pandas as pd
import pytest

import results
from launcher.cli import main
from results.store.records import FORMAT, Ending, JobRecord, Plan, Point, RankRecord
from tests.support import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
STATUSES = ["ok", "ok", "skipped", "timeout"]
KEPT = ["point", "n_gpus", "status", "reason", "latency_s", "speedup", "peak_memory_bytes", "sent_bytes"]
KEPT += ["exact", "rel_error", "output", "device"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A copy, on a machine with no Slurm."""
    monkeypatch.setenv("PATH", str(tmp_path))
    return shutil.copytree(FIXTURES / "format-1", tmp_path / "sweep")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_the_tables_are_rebuilt_from_the_records(folder):
    stored = {name: pd.read_csv(folder / name) for name in ("results.csv", "ranks.csv")}
    for name in stored:
        (folder / name).unlink()
    assert main(["status", str(folder)]) == 1  # for the timeout
    table, ranks = (pd.read_csv(folder / name) for name in stored)
    assert list(table["status"]) == STATUSES
    pd.testing.assert_frame_equal(table[KEPT], stored["results.csv"][KEPT])
    pd.testing.assert_frame_equal(ranks[stored["ranks.csv"].columns], stored["ranks.csv"])


def test_the_other_verbs_open_it(folder):
    assert main(["report", str(folder)]) == 0
    assert main(["cancel", str(folder)]) == 0
    assert main(["resume", str(folder)]) == 1
    assert list(results.load(folder)["status"]) == STATUSES


def test_this_format_has_a_fixture_and_every_field_is_documented():
    assert json.loads((FIXTURES / f"format-{FORMAT}" / "plan.json").read_text())["format"] == FORMAT
    page = (ROOT / "docs" / "sweep-folder.md").read_text()
    names = [field.name for kind in (Plan, Point, RankRecord, Ending, JobRecord) for field in fields(kind)]
    assert [name for name in names if f"`{name}`" not in page] == []


@pytest.mark.parametrize("verb", ["status", "cancel", "resume", "report"])
def test_a_newer_format_is_refused_and_left_alone(folder, capsys, verb):
    edit(folder / "plan.json", format=FORMAT + 1)
    before = {file: file.stat().st_mtime_ns for file in folder.rglob("*")}
    assert main([verb, str(folder)]) == 2
    assert f"has format {FORMAT + 1}, and this shardsweep reads up to {FORMAT}" in capsys.readouterr().err
    assert {file: file.stat().st_mtime_ns for file in folder.rglob("*")} == before


def test_unknown_fields_are_ignored(folder):
    for file in folder.rglob("*.json"):
        edit(file, added_later=1)
    assert list(results.load(folder)["status"]) == STATUSES


@pytest.mark.parametrize(
    ("name", "damage", "reason"),
    [
        ("rank1.json", lambda file: file.unlink(), "rank 1: its record is missing"),
        ("rank1.json", lambda file: file.write_text(file.read_text()[:99]), "rank 1: rank1.json is damaged"),
        ("rank0.json", lambda file: file.write_text(""), "rank 0: rank0.json is damaged"),
        ("rank1.json", lambda file: edit(file, latencies_s=[]), "rank 1: its record lacks timings"),
        ("rank1.json", lambda file: edit(file, latencies_s=[1.0]), "rank 1: its record lacks timings"),
        ("rank1.json", lambda file: edit(file, format=FORMAT + 1), "upgrade it"),
        ("output.safetensors", lambda file: file.write_bytes(b"cut"), "is missing or damaged"),
    ],
)
def test_damage_costs_one_row(folder, name, damage, reason):
    damage(folder / "points" / "01-ulysses2" / name)
    assert main(["status", str(folder)]) == 1
    table = pd.read_csv(folder / "results.csv")
    assert list(table["status"]) == ["ok", "failed", *STATUSES[2:]] and reason in table["reason"][1]


def test_without_slurm_an_unfinished_job_is_not_given_up(folder, capsys):
    shutil.rmtree(folder / "points" / "01-ulysses2")
    main(["status", str(folder)])
    assert "Slurm cannot be asked" in capsys.readouterr().out
    assert results.load(folder)["status"][1] == "pending"
