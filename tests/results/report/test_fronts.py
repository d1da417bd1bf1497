import re

import numpy as np
from PIL import Image

from results.report import gallery
from results.report.page import write_report
from tests.results.made_up import MadeUp

GREY = np.full((8, 8, 3), 100)


def page_of(sweep):
    return write_report(sweep.merge())[0].read_text()


def test_the_page_has_its_verdict_then_both_fronts_and_shows_the_worst_picture(tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a fox\na <b>hen</b>\n")
    swept = "workload.steps=8,4,2", "degree=1,2", "+reference.workload.steps=8", f"workload.prompts={prompts}"
    sweep = MadeUp(tmp_path / "sweep", *swept)
    # The time of each row, and how far its second picture is from the reference's.
    rows = [(8, 0), (5, 0), (4, 20), (4.5, 20), (2, 40), (0.1, 40)]
    for point, (seconds, offset) in zip(sweep.points, rows, strict=True):
        sweep.finish(point.id, seconds, picture=GREY, shared=seconds < 1)
        Image.fromarray(np.uint8(GREY + 1 + offset)).save(sweep.folder.point_dir(point.id) / "image-1.png")
    page = page_of(sweep)

    assert re.findall(r'<section id="(\w+)"', page)[:3] == ["verdict", "fronts", "charts"]
    assert re.findall("^## (.*?) ", (sweep.path / "report.md").read_text(), re.M)[0] == "Verdict"
    fronts = re.search(r'<section id="fronts">(.*?)</section>', page, re.S)[1]
    named = [re.findall(r'href="#point-(\d+)', table) for table in fronts.split("<details>")[1:]]
    assert named == [["04", "01", "00"], ["04", "02", "01"]]
    assert {"1-cost.png", "1-quality.png"} <= {path.name for path in sweep.path.glob("charts/*")}

    assert "The worst of 2: “a &lt;b&gt;hen&lt;/b&gt;”" in page
    reference, worst = (gallery._inline(Image.fromarray(np.uint8(GREY + n))) for n in (1, 41))
    assert page.count(f'url("{reference}")') == 1 and f'<img src="{worst}"' in page


def test_random_weights_have_no_front_of_quality(tmp_path):
    sweep = MadeUp(tmp_path, "parallel=patch", "degree=2", weights="random")
    sweep.finish("single", 2.0, picture=GREY)
    sweep.finish("patch2-w1", 1.5, picture=GREY + 3)
    assert re.findall(r"The (\w+) front", page_of(sweep)) == ["cost"]
