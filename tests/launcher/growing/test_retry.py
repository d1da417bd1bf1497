from pathlib import Path

import pandas as pd
import pytest

from results import load
from results.store.records import Ending, Status


@pytest.fixture(autouse=True)
def sweep(run, ranks):
    run("-m", "degree=1,2", "out=a")
    ranks.seconds = 0.5


def test_a_retry_replaces_the_row_and_keeps_the_attempt(run, ranks):
    ranks.fields = {"spread": 0.3}
    assert run("resume", "a", "--retry", "01-ulysses2")[0] == 0
    assert list(load("a")["speedup"]) == [1, 4] and Path("a/attempts/01-ulysses2.1/rank1.json").exists()
    ranks.fields = {}
    run("resume", "a", "--retry-noisy")
    assert ranks.ran == ["01-ulysses2"] and not load("a")["noisy"].any()


def test_a_kill_at_any_step_leaves_one_measurement_or_the_other(run, stops):
    seen = set()
    for copy in stops("resume", "a", "--retry", "00-single", "01-ulysses2"):
        table = load(copy / "a")
        assert table["checked"].all() and list(table["baseline_psnr_db"]) == [float("inf")] * 2
        assert pd.read_csv(copy / "a/results.csv")["latency_s"].notna().all()
        seen.add(tuple(table["latency_s"]))
        run("resume", copy / "a", "--retry-failed")
        assert set(load(copy / "a")["status"]) == {"ok"}
    assert seen == {(1, 0.5), (0.5, 0.5), (0.5, 0.25)}


@pytest.mark.parametrize("status", [Status.CANCELLED, Status.FAILED])
def test_a_retry_with_no_measurement_replaces_none(run, ranks, monkeypatch, status):
    def end(monitor, jobs):
        monitor.end(jobs[0].points[0], Ending(status, "why"))

    with monkeypatch.context() as patch:
        patch.setattr("launcher.backends.local.run", end)
        for _ in range(2):
            code, text = run("resume", "a", "--retry", "00-single")
            assert code == 1 and f"00-single shows its earlier result, as its retry is {status}: why" in text
            assert list(load("a")["speedup"]) == [1, 2]
    run("merge", "b", "a")
    assert list(load("b")["image"]) == ["points/00-single/image.png", "points/01-ulysses2/image.png"]
    assert run("resume", "a", "--retry-failed")[0] == 0 and list(load("a")["speedup"]) == [1, 1]


def test_an_unknown_point_changes_nothing(run, contents):
    before = contents("a")
    said = "error: --retry ulysses2: the sweep has no such point; did you mean 01-ulysses2?\n"
    assert run("resume", "a", "--retry", "00-single", "ulysses2") == (2, said)
    assert contents("a") == before
