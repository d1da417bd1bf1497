"""`learn`, from made-up traces, and real times that are worked out on paper for a slower link."""

import re
from dataclasses import asdict, replace
from pathlib import Path

import pytest

import shardsweep
from launcher.cli import main
from parallel.layout import Layout
from results.store.files import write_json
from results.store.folder import SweepFolder
from tests.results.made_up import MadeUp
from tests.support import launcher
from tests.workloads.forecast.test_simulation import start, trace, wait
from workloads.forecast.learning import Example, fit
from workloads.forecast.links import Cluster, Profile, site_key
from workloads.forecast.pricing import latency_columns
from workloads.forecast.trace import Traced
from workloads.registry import config_of

LAYOUTS = "parallel=ulysses,ring,tensor,patch,cfg", "degree=2"
LINK = Profile("assumed", bytes_per_s=10, hop_s=0, start_s=0)
BLOCKING, OVERLAPPED = {"cfg2": 1, "ulysses2": 5, "tensor2": 12}, {"ring2": 4, "patch2-w1": 2}  # bytes
# Beside 1 s of computing: the link has half that rate, and a background transfer costs 0.7 of its time.
REAL = {slug: 1 + sent / 5 for slug, sent in BLOCKING.items()}
REAL |= {slug: 1 + 0.7 * sent / 5 for slug, sent in OVERLAPPED.items()}
GIVEN = "cfg2", "ulysses2", "ring2"


@pytest.fixture
def forecast(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = MadeUp("guess", "launcher=forecast", *LAYOUTS)
    made.predict("single", 2.0)
    for slug, sent in (BLOCKING | OVERLAPPED).items():
        config = config_of(made.point(slug))
        [axis] = config.layout.degrees
        step = [start(axis, sent), wait(axis), 1] if slug in BLOCKING else [start(axis, sent), 1, wait(axis)]
        traced = Traced(config.layout, [replace(trace(step), jitter_s=[0] * 4)] * 2, False)
        columns = latency_columns(traced, Cluster(LINK, LINK, 2))
        traced.write(made.folder, made.predict(slug, columns["forecast_latency_s"]))
    site = {"link": asdict(LINK), "network": asdict(LINK), "gpus_per_node": 8}
    write_json(made.folder.links_file, {"sites": {site_key(config): site}})
    return made


def ran(path, slugs, *overrides, **fields):
    made = MadeUp(path, *LAYOUTS, *overrides)
    for slug in slugs:
        made.finish(slug, REAL.get(slug, 2.0), **fields)


def test_it_learns_from_a_few_says_so_and_is_judged_on_the_others(forecast, capsys):
    ran("few", ["single", *GIVEN])
    ran("all", ["single", *REAL])
    before = shardsweep.load("guess")
    assert main(["learn", "better", "guess", "few"]) == 0
    assert "Learned from 3 real points, for 2 ranks on assumed: link " in capsys.readouterr().out
    assert shardsweep.load("guess").equals(before)

    was, now = (table.set_index(table["point"].str[3:]) for table in (before, shardsweep.load("better")))
    for slug in REAL.keys() - GIVEN:
        misses = [abs(table["forecast_latency_s"][slug] / REAL[slug] - 1) for table in (was, now)]
        assert misses[0] > 0.15 and misses[1] < 0.7 * misses[0]
    assert set(now.index[now["forecast_given"].fillna(False)]) == set(GIVEN)

    assert main(["compare", "better", "all"]) == 0
    said = capsys.readouterr().out
    assert "over 2 points of several ranks" in said and "the forecast learned from this point" in said
    others = (
        ["compare", "guess", "better"],
        ["pick", "better"],
        ["-m", *LAYOUTS, "forecast=better", "dry_run=true"],
    )
    for command in (["compare", "better", "all"], *others):
        assert main(command) == 0 and "Learned from 3 real points" in "".join(capsys.readouterr()), command


def test_what_no_factor_explains_is_said_and_widens_the_ranges(forecast, capsys):
    made = MadeUp("odd", *LAYOUTS)
    for slug, seconds in (("ulysses2", 3.0), ("tensor2", 1.5)):  # the one that sends more ran faster
        made.finish(slug, seconds)
    assert main(["learn", "better", "guess", "odd"]) == 0
    rows = shardsweep.load("better").query("n_gpus == 2")
    given = rows[rows["forecast_given"].astype(bool)]
    assert (given["forecast_latency_low_s"] <= [3.0 + 1e-9, 1.5 + 1e-9]).all()
    assert (given["forecast_latency_high_s"] >= [3.0 - 1e-9, 1.5 - 1e-9]).all()
    assert int(re.search(r"still missed by up to (\d+)%", capsys.readouterr().out)[1]) > 40


def test_each_size_learns_mostly_from_its_own():
    def example(ranks, measured_s):
        one = trace([start("ulysses", 10), wait("ulysses")])
        return Example(Traced(Layout(ulysses=ranks), [one] * ranks, True), Cluster(LINK, LINK, 8), measured_s)

    examples = [example(2, 2.0), example(8, 4.0)] * 2
    assert [fit(examples, ranks).link for ranks in (2, 8)] == pytest.approx([2, 4], rel=0.03)


@pytest.mark.parametrize("odd", GIVEN)
def test_one_layout_that_ran_slowly_corrects_no_other(forecast, odd):
    before, made = shardsweep.load("guess"), MadeUp("odd", *LAYOUTS)
    forecasts = before.set_index(before["point"].str[3:])["forecast_latency_s"]
    for slug in GIVEN:
        made.finish(slug, forecasts[slug] * (1.4 if slug == odd else 1))
    assert main(["learn", "same", "guess", "odd"]) == 0
    assert list(shardsweep.load("same")["forecast_latency_s"]) == list(forecasts)


def test_a_factor_that_two_layouts_confirm_is_corrected(forecast):
    ran("all", REAL)
    assert main(["learn", "better", "guess", "all"]) == 0
    table = shardsweep.load("better")
    forecasts = dict(zip(table["point"].str[3:], table["forecast_latency_s"], strict=True))
    assert {slug: forecasts[slug] for slug in REAL} == pytest.approx(REAL, rel=0.04)


@pytest.mark.long
def test_a_point_that_is_appended_gets_the_same_correction(forecast):
    ran("few", GIVEN)
    assert main(["learn", "better", "guess", "few"]) == 0
    keys = "launcher=forecast", "parallel=ulysses", "degree=4", "append=true", "out=better"
    done = launcher(*keys, cwd=Path.cwd())
    assert done.returncode == 0, done.stdout + done.stderr
    table = shardsweep.load("better")
    new, factor = table.iloc[-1], re.search(r"link ([\d.]+)×", table["forecast_learned"][1])[1]
    assert f"for 4 ranks on assumed: link {factor}×" in new["forecast_learned"]
    assert new["forecast_comm_s"] == pytest.approx(float(factor) * new["forecast_sent_bytes"] / 10, rel=0.01)


def test_a_point_that_missed_the_correction_is_not_ranked_with_the_others(forecast, capsys):
    ran("few", GIVEN)
    assert main(["learn", "better", "guess", "few"]) == 0
    cfg = forecast.point("cfg2").id  # the fastest, as an earlier release would have appended it
    SweepFolder("better").write_record(cfg, forecast.folder.record(cfg, 0))
    assert main(["pick", "better"]) == 0
    said = capsys.readouterr().out.rpartition(": by latency")[2]
    assert "Pick 02-ring2" in said and "cannot win: 1 not corrected" in said


def test_a_miss_within_the_noise_corrects_nothing(forecast, capsys):
    before, made = shardsweep.load("guess"), MadeUp("near", *LAYOUTS)
    for slug in GIVEN:
        made.finish(slug, 1.02 * before.set_index(before["point"].str[3:])["forecast_latency_s"][slug])
    assert main(["learn", "same", "guess", "near"]) == 0
    assert "nothing to correct" in capsys.readouterr().out
    assert list(shardsweep.load("same")["forecast_latency_s"]) == list(before["forecast_latency_s"])


@pytest.mark.parametrize(("spread", "corrects"), [(0.01, True), (0.5, False)])
def test_unsteady_repeats_explain_a_miss_that_steady_ones_do_not(forecast, spread, corrects, capsys):
    ran("few", GIVEN, spread=spread)
    assert main(["learn", "out", "guess", "few"]) == 0
    assert ("nothing to correct" not in capsys.readouterr().out) == corrects


@pytest.mark.parametrize(
    ("folders", "said"),
    [
        ("out few guess", "few is a real sweep; name the forecast first"),
        ("out guess guess", "only a real sweep can correct"),
        ("out guess shared", "has no point that can correct"),
        ("out guess other", "they differ in workload.steps"),
        ("few guess few", "is not an empty folder"),
    ],
)
def test_bad_input(forecast, folders, said, capsys, tmp_path):
    ran("few", GIVEN)
    ran("shared", GIVEN, shared=True)
    ran("other", GIVEN, "workload.steps=3")
    assert main(["learn", *folders.split()]) == 2
    assert said in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(("text", "said"), [(None, "kept no traces"), ('{"format": 1}', "is damaged")])
def test_traces_that_are_gone_or_damaged_leave_no_folder(forecast, text, said, capsys, tmp_path):
    ran("few", GIVEN)
    file = forecast.folder.traces(forecast.point("tensor2").id)
    file.write_text(text) if text else file.unlink()
    assert main(["learn", "out", "guess", "few"]) == 2 and said in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["few", "guess"]
