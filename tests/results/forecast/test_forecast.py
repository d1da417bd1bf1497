"""What a forecast's folder shows, in the terminal and in its report."""

import shlex
from dataclasses import replace

import pytest

import shardsweep
from launcher.cli import main
from launcher.monitor.progress import Monitor
from launcher.monitor.terminal import Terminal
from results.display import terminal
from results.ranking.tasks import task_groups
from results.report import forecast_charts
from results.report.drawing import styled
from tests.results.made_up import CARD, MadeUp
from tests.results.report.test_report import Page

LAYOUTS = ("launcher=forecast", "parallel=ulysses,ring,tensor,patch,cfg", "degree=2")
LINK = "/probes/<b>*mine*</b>"


def predicted(path, *overrides):
    made = MadeUp(path, *LAYOUTS, *overrides)
    made.predict("single", 2.0)
    made.predict("ulysses2", 1.25, comm=0.25)
    made.predict("ring2", 1.1, peak=79 * 10**9)  # fast, but with no headroom
    made.predict("patch2-w1", 1.0, comm=0.1, bubble=0.3)
    made.overflow("tensor2")
    made.overflow("cfg2", fits=None)
    return made


@pytest.fixture
def status(capsys):
    def run(made):
        assert main(["status", str(made.path)]) == 0
        _command, _, results = capsys.readouterr().out.partition("\n\n")
        return [" ".join(line.split()) for line in results.splitlines()]

    return run


def test_the_table_says_that_it_is_a_forecast_and_of_what(tmp_path, status):
    lines = status(predicted(tmp_path / "f"))
    assert lines[:4] == [
        "This is a forecast: these layouts were not measured, and no output was checked.",
        "It was made on Card. A GPU is taken to have 80.0 GB. The link is nvlink.",
        "",
        "point status lossy forecast compute bubble comm speedup peak memory fits",
    ]
    assert "02-ring2 ok 1.10 s 1.10 s 1.82× 79.0 GB no" in lines
    assert "04-patch2-w1 ok parallel 1.00 s 900.0 ms 300.0 ms 100.0 ms 2.00× 1.0 GB yes" in lines
    assert "2 of 5 points would be too large for the GPU, less its headroom." in lines
    assert "1 point did not fit the device that made the forecast (oom), but may fit the GPU." in lines


def test_the_first_choice_fits_and_is_of_its_kind(tmp_path, status):
    assert (
        "2 ranks, exact: 01-ulysses2 would take 1.25 s (a speedup of 1.60×) and peak at 1.0 GB. "
        "2 ranks, lossy: 04-patch2-w1 would take 1.00 s (a speedup of 2.00×) and peak at 1.0 GB. "
        "How much quality it loses is unknown. 2 ranks: 3 other points cannot win (2 too large, 1 oom)."
    ) in " ".join(status(predicted(tmp_path / "f")))


def test_ranges_that_overlap_are_a_tie(tmp_path, status):
    made = MadeUp(tmp_path / "f", *LAYOUTS)
    made.predict("single", 2.0)
    ranges = {
        "ulysses2": (1.0, 0.9, 1.2),
        "ring2": (1.3, 1.1, 1.5),
        "tensor2": (1.4, 1.3, 1.5),
        "patch2-w1": (1.5, 1.1, 2.1),
    }
    for slug, (seconds, low, high) in ranges.items():
        made.predict(slug, seconds, latency_low_s=low, latency_high_s=high)
    lines = status(made)
    assert any(line.startswith("01-ulysses2 ok 1.00 s -10% +20% ") for line in lines)
    assert (
        "2 ranks, exact: 01-ulysses2 is the fastest of 3. It would take 1.00 s (900.0 ms–1.20 s, a speedup "
        "of 2.00×) and peak at 1.0 GB. It ties with 02-ring2. 2 ranks, lossy: 04-patch2-w1 would take 1.50 s "
        "(1.10–2.10 s, a speedup of 1.33×) and peak at 1.0 GB. How much quality it loses is unknown. "
        "It ties with the best exact point. It ties with one rank."
    ) in " ".join(lines)
    assert main(["report", str(made.path)]) == 0
    text = Page(made.path / "report.html").text
    assert "900.0 ms–1.20 s" in text and "It ties with 02-ring2." in text

    [best] = shardsweep.pick(made.path, max_latency=1.1).to_dict("records")
    assert "Its worst case is 1.20 s" in str(best["remarks"])


def test_points_that_learning_left_alone_are_counted(tmp_path, status):
    made = MadeUp(tmp_path / "f", *LAYOUTS)
    made.predict("ulysses2", 1.0)
    made.predict("ring2", 1.1)
    assert "correction misses" not in "".join(status(made))
    made.predict("tensor2", 1.2, learned="from 2 real points")
    assert status(made)[2:4] == [
        "Learned from 2 real points.",
        "The correction misses 2 points, added since or on another link.",
    ]


def test_each_link_has_its_own_verdict(tmp_path, status):
    made = MadeUp(tmp_path / "f", "launcher=forecast", "degree=2", "launcher.link=nvlink,pcie")
    for link, seconds in (("nvlink", 1.0), ("pcie", 3.0)):
        made.predict("single", 2.0, {"launcher.link": link})
        made.predict("ulysses2", seconds, {"launcher.link": link})
    nvlink, pcie = " ".join(status(made)).split("Forecast verdict for diffusion, pixart_mini, ")[1:]
    assert nvlink.startswith("launcher.link=nvlink") and "slower than one rank" not in nvlink
    assert pcie.startswith("launcher.link=pcie") and "would be slower than one rank" in pcie


def test_the_command_drops_only_the_keys_of_the_forecast(tmp_path, status):
    own = "launcher.link=pcie", "++launcher.card_gib=80", "out=f", "dry_run=true"
    made = predicted(tmp_path / "f", *own, "workload.prompt='out=a cat'")
    lines = status(made)
    assert shlex.split(lines[lines.index("To run the best 3 for real:") + 1]) == [
        *("shardsweep", "-m", *LAYOUTS[1:], "workload.prompt='out=a cat'"),
        *(f"forecast={made.path}", "best=3"),
    ]


def test_the_command_asks_slurm_for_the_nodes_that_the_forecast_assumed(tmp_path, status):
    made = MadeUp(tmp_path / "f", "launcher=forecast", "parallel=ring", "n_gpus=8,12", "baseline=false")
    made.predict("ring8", 1.0, nodes=1)
    made.predict("ring12", 1.0, nodes=2)
    assert " baseline=false launcher=slurm launcher.gpus_per_node=8 forecast=" in "\n".join(status(made))


def test_a_forecast_that_shared_its_gpu_says_so_wherever_it_is_used(tmp_path, capsys):
    made = predicted(tmp_path / "f")
    point = made.point("ulysses2").id
    made.folder.write_record(point, replace(made.folder.record(point, 0), strangers=True))
    real = ["-m", *LAYOUTS[1:], f"forecast={made.path}", "dry_run=true"]
    for command in (["status", str(made.path)], ["pick", str(made.path)], real):
        main(command)
        assert "Another process used" in "".join(capsys.readouterr()), command


def test_no_command_is_offered_that_would_be_refused(tmp_path, status):
    made = MadeUp(tmp_path / "f", "launcher=forecast", "parallel=ulysses,ring", "degree=2")
    made.predict("ulysses2", 1.0)
    assert "To run the best 3 for real:" not in status(made)  # not finished

    made = MadeUp(tmp_path / "g", "launcher=forecast", "degree=2")
    made.predict("single", 1.0)
    made.overflow("ulysses2")
    assert "To run the best 3 for real:" not in status(made)  # nothing fits


def test_a_forecast_has_a_latency_when_it_is_ranked_and_none_in_its_table(tmp_path):
    forecast = predicted(tmp_path / "f")
    row, table = forecast.merge().rows["00-single"], shardsweep.load(forecast.path)
    assert row["latency_s"] == table["forecast_latency_s"][0] > 0
    assert (
        table[["latency_s", "latency_low_s", "speedup", "peak_memory_bytes", "gpu_seconds_per_sample"]]
        .isna()
        .all(axis=None)
    )


def test_progress_labels_a_forecast(tmp_path, capsys):
    made = MadeUp(tmp_path / "f", "launcher=forecast", "degree=2")
    with Monitor(made.folder, Terminal(terminal.make_console())) as monitor:
        monitor.watch([made.predict("single", 2.0, peak=CARD), made.predict("ulysses2", 1.25)])
        monitor.poll()
    assert capsys.readouterr().out.splitlines() == [
        "[1/2] 00-single  ok  forecast 2.00 s, would not fit",
        "[2/2] 01-ulysses2  ok  forecast 1.25 s",
    ]


def test_the_report_is_labelled_and_keeps_text_as_text(tmp_path):
    made = predicted(tmp_path / "f", f"launcher.link='{LINK}'")
    assert main(["report", str(made.path)]) == 0
    page, markdown = Page(made.path / "report.html"), (made.path / "report.md").read_text()
    assert "<title>Forecast f</title>" in page.source and markdown.startswith("# Forecast f\n")
    for text in (page.text, markdown):
        for said in ("were not measured", "Forecast verdict", f"forecast={made.path}"):
            assert said in text
        assert "confidence" not in text and "unchecked" not in text.rpartition("@media")[2]
    assert LINK in page.text and LINK not in page.source and LINK not in markdown
    assert 'data-order="1.25"' in page.source
    assert len(page.pictures("forecast chart")) == 1 and "(charts/1-forecast.png)" in markdown


def test_a_forecast_that_has_not_started_has_a_report(tmp_path):
    assert main(["report", str(MadeUp(tmp_path / "f", *LAYOUTS).path)]) == 0


def test_the_parts_of_a_bar_add_up_to_the_latency(tmp_path, monkeypatch):
    monkeypatch.setattr(forecast_charts, "finish", lambda figure, name, caption: figure)
    merge = predicted(tmp_path / "f").merge()
    with styled():
        [figure] = forecast_charts.forecast_charts(merge, *task_groups(merge))
    latency, memory = figure.axes
    names = [name.get_text() for name in latency.get_yticklabels()]
    assert names == ["00-single", "(lossy) 04-patch2-w1", "02-ring2", "01-ulysses2"]
    spans = [end for part in latency.containers for end in part[1].get_bbox().intervalx]
    assert spans == pytest.approx([0, 0.6, 0.6, 0.9, 0.9, 1.0])
    assert [bar.get_width() for bar in memory.containers[0]] == [1e9, 1e9, 79e9, 1e9]
    assert memory.lines[0].get_xdata()[0] == CARD < memory.get_xlim()[1]


def test_one_rank_does_not_dwarf_the_other_bars(tmp_path, monkeypatch):
    monkeypatch.setattr(forecast_charts, "finish", lambda figure, name, caption: (figure, caption))
    made = MadeUp(tmp_path / "f", "launcher=forecast", "degree=8")
    made.predict("single", 7.0)
    made.predict("ulysses8", 1.0)
    [(figure, caption)] = forecast_charts.forecast_charts(made.merge(), *task_groups(made.merge()))
    assert figure.axes[0].get_xlim()[1] < 2 and "One rank would take 7.00 s," in caption
