import base64
import io
import re
from collections import defaultdict
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from launcher.cli import main
from results.ranking.tasks import task_groups
from results.report import check_charts, drawing, layout_charts, sweep_charts
from results.report.drawing import styled
from tests.results.made_up import MadeUp
from workloads.probe.findings import finding

PROMPT = "<script>alert(1)</script> $x^{ | *猫*"
ERROR = 'rank 1: <img src="x"> & more'
LOG = "\x1b[31m</pre><b>the last line</b>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = defaultdict(list), ""
        self.source = path.read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags[tag].append(dict(attributes))

    def handle_data(self, data):
        self.text += data

    def pictures(self, alt):
        found = [image["src"].partition(",")[2] for image in self.tags["img"] if alt in image["alt"]]
        return [np.asarray(Image.open(io.BytesIO(base64.b64decode(data))), float) for data in found]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    overrides = "parallel=ulysses,patch", "degree=2,3,4", f"workload.prompt='{PROMPT}',plain"
    made = MadeUp(tmp_path_factory.mktemp("report") / "sweep", *overrides, weights="random")
    ours, grey = {"workload.prompt": PROMPT}, np.full((16, 16, 3), 100)
    made.finish("single", 1.0, ours, picture=grey)
    made.finish("ulysses2", 0.625, ours, picture=grey)
    made.finish("patch2-w1", 0.5, ours, error=0.02, picture=grey + 10)
    made.finish("ulysses4", 0.01, ours, shared=True)
    made.finish("patch3-w1", 0.01, ours, finite=False)
    made.fail("patch4-w1", "failed", ERROR, ours, log="early\n" * 9999 + LOG)
    made.finish("single", 2.0, {"workload.prompt": "plain"}, tables={"texts": [{"text": "<i>said</i>"}]})
    (made.path / "charts").mkdir()
    (made.path / "charts/9-scaling.png").write_bytes(drawing.finish(Figure(), "scaling", "").png)
    Figure().savefig(made.path / "charts/3-mine.png")
    assert main(["report", str(made.path)]) == 0
    return made


@pytest.fixture(scope="module")
def page(sweep):
    return Page(sweep.path / "report.html")


@pytest.fixture
def figures(monkeypatch):
    """The figures that charts are made of, by name, unrendered."""
    drawn = {}
    for module in (layout_charts, check_charts, sweep_charts):
        monkeypatch.setattr(module, "finish", lambda figure, name, caption: drawn.update({name: figure}))
    with styled():
        yield drawn


def lines(axes):
    return {line.get_label(): line.get_xydata().round(6).tolist() for line in axes.lines}


def test_the_page_needs_no_other_file_and_its_links_lead_somewhere(page):
    everything = [tag for tags in page.tags.values() for tag in tags]
    targets = [tag[name] for tag in everything for name in ("src", "href") if name in tag]
    targets += re.findall(r'url\("?([^)]*)', page.source)
    places = {f"#{tag['id']}" for tag in everything if "id" in tag}
    assert len(targets) > 15
    assert [target for target in targets if not target.startswith("data:") and target not in places] == []


def test_users_text_stays_text(sweep, page):
    assert PROMPT in page.text and ERROR in page.text and "<i>said</i>" in page.text
    assert len(page.tags["script"]) == 1 and {"src": "x"} not in page.tags["img"]
    markdown = (sweep.path / "report.md").read_text(encoding="utf-8")
    assert r"\<script\>" in markdown and "<script>" not in markdown
    rows = [line for line in markdown.splitlines() if line.startswith("|")]
    assert len(rows) == 2 + len(sweep.points)
    assert len({len(re.findall(r"(?<!\\)\|", row)) for row in rows}) == 1


def test_faults_come_with_reasons_and_the_ends_of_their_logs(sweep, page):
    assert "early\n</pre><b>the last line</b>" in page.text and page.text.count("early") < 2000
    assert "the output is not finite" in page.text
    assert next(point.skipped for point in sweep.points if point.skipped) in page.text


def test_the_page_has_the_verdict_the_environment_and_numbers_to_sort_by(page):
    assert "parallel.patch=2 parallel.sync_mode=corrected_async_gn parallel.warmup_steps=1" in page.text
    assert "error 2.0e-02, PSNR 28.1 dB" in page.text
    assert "† random weights: quality figures are not meaningful" in page.text
    assert "torch2.11.0" in page.text
    assert {"0.625", "Infinity"} <= {cell.get("data-order") for cell in page.tags["td"]}


def test_pictures_come_with_their_amplified_difference(page):
    assert [picture.mean() for picture in page.pictures("-patch2-w1")] == pytest.approx([110], abs=1)
    assert [picture.mean() for picture in page.pictures("difference")] == pytest.approx([0, 80], abs=1)


def test_charts_are_saved_and_only_our_own_old_ones_removed(sweep, page):
    names = ["1-sweep.png", "2-cost.png", "2-error.png", "2-layouts.png", "2-scaling.png"]
    assert sorted(path.name for path in (sweep.path / "charts").iterdir()) == [*names, "3-mine.png"]
    for name in names:
        assert base64.b64encode((sweep.path / "charts" / name).read_bytes()).decode() in page.source
        assert f"(charts/{name})" in (sweep.path / "report.md").read_text(encoding="utf-8")


def test_charts_show_the_rows_figures_and_only_sound_ones_scale(sweep, figures):
    merge = sweep.merge()
    layout_charts.layout_charts(merge, task_groups(merge)[0])
    assert lines(figures["scaling"].axes[0]) == {
        "ideal": [[1, 1], [2, 2]],
        "ulysses": [[1, 1], [2, 1.6]],
        "patch\n(lossy)": [[1, 1], [2, 2]],
    }
    assert figures["error"].axes[0].lines[0].get_xydata()[0] == pytest.approx([0.5, 0.02], rel=1e-4)
    latency, memory, sent = figures["layouts"].axes
    assert [bar.get_width() for bar in latency.patches] == pytest.approx([1, 0.5, 0.625, 0.01, 0.01])
    assert [bar.get_width() for bar in sent.patches] == [0, 1e6, 1e6, 2e6, 3e6]
    assert len(memory.lines[0].get_xdata()) == 1 + 2 + 2 + 3 + 4  # a tick a rank


def test_work_too_large_for_one_rank_scales_from_the_fewest_that_fit(tmp_path, figures):
    sweep = MadeUp(tmp_path / "sweep", "degree=2,4")
    sweep.fail("single", "oom", "rank 0: out of memory")
    sweep.finish("ulysses2", 3)
    sweep.finish("ulysses4", 2)
    merge = sweep.merge()
    layout_charts.layout_charts(merge, *task_groups(merge))
    [axes] = figures["scaling"].axes
    assert axes.get_ylabel() == "speedup over 2 ranks"
    assert lines(axes) == {"ideal": [[2, 1], [4, 2]], "ulysses": [[2, 1], [4, 1.5]]}


def test_a_swept_number_goes_along_the_x_axis(tmp_path, figures):
    sweep = MadeUp(tmp_path / "sweep", "workload.guidance=2,3", "workload.height=128,64")
    for point in sweep.points:
        sweep.finish(point.id, point.labels["workload.height"] * point.labels["workload.guidance"])
    sweep_charts.sweep_charts(task_groups(sweep.merge()))
    assert lines(figures["sweep"].axes[0]) == {
        "guidance=2.0": [[64, 128], [128, 256]],
        "guidance=3.0": [[64, 192], [128, 384]],
    }


def test_a_probe_charts_what_it_could_measure(tmp_path, figures):
    sweep = MadeUp(tmp_path / "sweep", "workload=probe")
    found = [
        finding("speed", "matmul bfloat16", tflops=700.0),
        finding("links", "all_reduce", message_bytes=4096, latency_s=0.002, bytes_per_s=2e6),
        finding("links", "all_reduce", message_bytes=1024, latency_s=0.001, bytes_per_s=1e6),
        finding("links", "all_gather", message_bytes=1024, status="fail"),
    ]
    point = sweep.finish("single", 1, tables={"probe": found})
    check_charts.check_charts(sweep.merge().states[point], "probe")
    assert [bar.get_height() for bar in figures["matmul"].axes[0].patches] == [700]
    assert lines(figures["links"].axes[1]) == {"all_reduce": [[1024, 1e6], [4096, 2e6]]}


def test_a_sweep_that_has_not_run_has_a_report_too(tmp_path):
    sweep = MadeUp(tmp_path / "sweep", "degree=1,2")
    assert main(["report", str(sweep.path)]) == 0
    assert "No point can win (1 pending)." in Page(sweep.path / "report.html").text


def test_a_folder_that_cannot_be_used_gets_one_message(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "is not a sweep folder" in capsys.readouterr().err
    sweep = MadeUp(tmp_path / "sweep")
    (sweep.path / "report.html").mkdir()
    assert main(["report", str(sweep.path)]) == 2
    assert "cannot be written" in capsys.readouterr().err
