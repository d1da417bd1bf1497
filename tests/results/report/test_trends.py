import json
from functools import partial
from types import SimpleNamespace

import pytest

from launcher.cli import main
from results.report import drawing
from tests.results import made_up
from tests.results.made_up import MadeUp
from tests.results.report.test_report import PROMPT, Page, lines


@pytest.fixture
def history(tmp_path, monkeypatch):
    """Five sweeps, whose names sort against their order in time. The third plans its points differently."""
    upgraded = {"environment": {"torch": "2.12.0"}}
    nights = [{}, {}, upgraded, upgraded, upgraded | {"device": "<i>Other</i> card"}]
    folders = []
    for night, fields in enumerate(nights):
        layouts = "parallel=ring,ulysses" if night == 2 else "parallel=ulysses"
        sweep = MadeUp(tmp_path / f"sweeps/{9 - night}", layouts, "degree=2")
        fields = fields | {"commit": "aaa" if night == 0 else "bbb"}
        monkeypatch.setattr(made_up, "time", SimpleNamespace(time=partial(float, 86_400 * (night + 1))))
        sweep.finish("single", 2 + night / 100, **fields)
        if night == 1:
            sweep.fail("ulysses2", "failed", "boom")
        else:
            sweep.finish("ulysses2", 1.5 if night == 4 else 1, **fields)
        folders.append(sweep.path)
    return sorted(map(str, folders))


def test_each_point_has_its_trend_and_its_marks(history, tmp_path, monkeypatch):
    figures, finish = [], drawing.finish
    monkeypatch.setattr(drawing, "finish", lambda *args: figures.append(args[0]) or finish(*args))
    monkeypatch.chdir(tmp_path)
    assert main(["report", *history]) == 0
    single, ulysses, _ring = (figure.axes[0] for figure in figures)
    assert lines(single) == {"latency": [[night, 2 + night / 100] for night in range(5)]}
    assert lines(ulysses) == {"latency": [[0, 1], [2, 1], [3, 1], [4, 1.5]], "failed": [[1, 0.95]]}
    marks = {
        mark.get_label(): [line[0, 0] for line in mark.get_segments()] for mark in single.collections[1:]
    }
    assert marks == {"commit": [0.5], "versions": [1.5], "device": [3.5]}

    page = Page(tmp_path / "trends/trends.html")
    assert page.text.index("1 point regressed") < page.text.index("Each dot is a sweep")
    for change in ("commit: aaa → bbb", "torch: 2.11.0 → 2.12.0", "device: Card → <i>Other</i> card"):
        assert change in page.text
    assert "(charts/trend-3.png)" in (tmp_path / "trends/trends.md").read_text()


def test_unusable_folders_are_named_and_an_earlier_report_is_not_one(history, tmp_path, capsys):
    out = tmp_path / "sweeps/trends"
    (tmp_path / "sweeps/9/plan.json").write_text("")
    assert main(["report", *history, str(out), "--out", str(out)]) == 0
    for text in (capsys.readouterr().out, Page(out / "trends.html").text):
        assert "9/plan.json" in text and "7 is unfinished" in " ".join(text.split())
        assert "not a sweep folder" not in text
    assert main(["report", *history, "--out", history[0]]) == 2
    assert "is a sweep folder" in capsys.readouterr().err


def test_users_text_stays_text_and_set_up_lines_stay_hidden(tmp_path):
    swept = f"workload.prompt='{PROMPT}',plain", "launcher=slurm", "launcher.setup=['login private-word'],[]"
    sweep = MadeUp(tmp_path / "a", *swept)
    sweep.finish(sweep.points[0].id, 1)
    assert main(["report", str(sweep.path), "--out", str(tmp_path / "out")]) == 0
    page = Page(tmp_path / "out/trends.html")
    assert PROMPT in page.text and not page.tags["script"] and "private-word" not in page.text
    assert "<script>" not in (tmp_path / "out/trends.md").read_text()


def test_a_dry_run_does_not_hide_a_regression_and_equal_names_are_told_apart(tmp_path, capsys):
    for day, seconds in (("mon", 1), ("tue", 2)):
        MadeUp(tmp_path / day / "02-00", "parallel=ulysses", "degree=1").finish("single", seconds)
    dry_run = MadeUp(tmp_path / "wed/02-00", "parallel=ulysses", "degree=1").folder.plan_file
    dry_run.write_text(json.dumps(json.loads(dry_run.read_text()) | {"created": "2999-01-01T00:00:00+00:00"}))
    assert main(["report", *map(str, tmp_path.glob("*/02-00")), "--out", str(tmp_path / "out")]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "The newest sweep, tue/02-00," in text and "1 slower" in text and "wed/02-00 is unfinished" in text
