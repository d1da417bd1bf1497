"""A large sweep is summed up, and says what is left out. The limits are lowered to fit a small one."""

import numpy as np
import pytest
from PIL import Image

from launcher.cli import main
from results.display import overview
from results.report import page
from results.tables import pictures
from tests.results.made_up import MadeUp


@pytest.fixture
def sweep(tmp_path):
    sweep = MadeUp(tmp_path / "sweep", "parallel=ulysses,ring", "degree=2", "seed=0,1")
    for seed in (0, 1):
        for slug in ("single", "ulysses2"):
            sweep.finish(slug, 1, {"seed": seed}, picture=np.zeros((8, 8, 3)))
        sweep.fail("ring2", "failed", "rank 1: boom", {"seed": seed})
    return sweep


def test_status_is_a_summary_unless_all_is_asked_for(sweep, monkeypatch, capsys):
    monkeypatch.setattr(overview, "MOST_POINTS", 5)
    monkeypatch.setattr(overview, "MOST_TASKS", 1)
    assert main(["status", str(sweep.path)]) == 1
    out = capsys.readouterr().out
    assert "2 failed (04-ring2, 05-ring2): rank 1: boom" in out and "1 more task" in out
    assert "03-ulysses2" not in out
    main(["status", "--all", str(sweep.path)])
    assert "03-ulysses2" in capsys.readouterr().out


def test_the_report_says_what_it_leaves_out(sweep, monkeypatch):
    for name, value in {
        "_MOST_POINTS": 2,
        "_MOST_LISTED": 1,
        "_MOST_CHARTED": 0,
        "_PICTURE_BYTES": 4000,
    }.items():
        monkeypatch.setattr(page, name, value)
    html, markdown = (file.read_text() for file in page.write_report(sweep.merge())[:2])
    for note in ("2 of 6 rows", "1 of 2 verdicts", "1 of 2 failed points", "1 of 4 pictures"):
        assert note in html and note in markdown
    assert "03-ulysses2" not in html


def test_a_picture_is_read_again_only_once_it_has_changed(sweep, monkeypatch):
    sweep.merge().write()
    with monkeypatch.context() as patch:
        patch.delattr(pictures, "read")
        assert sweep.merge().rows["01-ulysses2"]["baseline_psnr_db"] == np.inf
    Image.new("RGB", (8, 8), "white").save(sweep.folder.point_dir("01-ulysses2") / "image.png")
    assert sweep.merge().rows["01-ulysses2"]["baseline_psnr_db"] == 0
