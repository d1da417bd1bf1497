"""A forecast against a real sweep, and against another forecast."""

import math

import pytest

from launcher.cli import main
from results.forecast.accuracy import Accuracy, score
from tests.results.made_up import CARD, MadeUp

LAYOUTS = ("parallel=ulysses,ring,tensor,patch", "degree=2")
FORECAST = {"single": 3.0, "ulysses2": 0.9, "ring2": 1.02, "tensor2": 1.3, "patch2-w1": 1.0}
MEASURED = {"single": 2.0, "ulysses2": 1.2, "ring2": 1.0, "tensor2": 1.25, "patch2-w1": 0.8}


def predicted(path, *overrides, **changes):
    made = MadeUp(path, "launcher=forecast", *LAYOUTS, *overrides)
    for slug, seconds in FORECAST.items():
        made.predict(slug, **{"seconds": seconds} | changes.get(slug, {}))
    return made


def measured(path, oom=(), **fields):
    made = MadeUp(path, *LAYOUTS)
    for slug, seconds in MEASURED.items():
        made.fail(slug, "oom", "rank 0: out of memory") if slug in oom else made.finish(
            slug, seconds, **fields
        )
    return made


@pytest.fixture
def compare(capsys):
    def run(a, b, *options, status=0):
        assert main(["compare", str(a.path), str(b.path), *options]) == status
        return "\n".join(" ".join(line.split()) for line in "".join(capsys.readouterr()).splitlines())

    return run


def test_the_figures(tmp_path):
    forecast = predicted(tmp_path / "f", ring2={"peak": 930_000_000, "sent_bytes": 10**6 + 1})
    accuracy = Accuracy(forecast.merge(), measured(tmp_path / "m").merge())
    assert [trial.latency_error for trial in accuracy.trials] == pytest.approx([0.5, -0.25, 0.02, 0.04, 0.25])
    assert score(accuracy.trials).median_error == pytest.approx((0.04 + 0.25) / 2)
    assert accuracy.largest_memory_error == pytest.approx(0.07)
    assert [trial.same_bytes for trial in accuracy.trials] == [True, True, False, True, True]
    slowdowns = {choice.kind: choice.slowdown for choice in accuracy.first_choices()}
    assert slowdowns == pytest.approx({"all": 0.5, "exact": 0.2})  # one lossy layout is no contest


def test_a_miss_is_shown_in_either_order_and_is_no_regression(tmp_path, compare):
    forecast = predicted(tmp_path / "f", "compile=true", ring2={"peak": 930_000_000, "sent_bytes": 10**6 + 1})
    real = measured(tmp_path / "m")
    text = compare(forecast, real)
    assert text == compare(real, forecast)
    assert "02-ring2 1.02 s 1.00 s +2.0%\n" in text  # memory is in a second table, to fit 100 columns
    assert "02-ring2 930.0 MB 1.0 GB -7.0% 1,000,001 ≠ 1,000,000 yes" in text
    assert "What differs:\ncompile: forecast with true, measured with false\n\n" in text
    assert (
        "median absolute error in latency is 14.5%, over 4 points" in text
        and "bytes sent are equal for 4 of 5" in text
    )
    assert "2 ranks, exact: 01-ulysses2 ran 20.0% slower than 02-ring2, the best of 3" in text


def test_real_times_are_counted_inside_their_ranges(tmp_path, compare):
    ranges = {
        "single": (2.9, 3.1),
        "ulysses2": (0.81, 0.99),
        "ring2": (0.918, 1.326),
        "tensor2": (0.91, 1.69),
    }
    changes = {slug: {"latency_low_s": low, "latency_high_s": high} for slug, (low, high) in ranges.items()}
    text = compare(predicted(tmp_path / "f", **changes), measured(tmp_path / "m"))
    assert "01-ulysses2 900.0 ms -10% +10% 1.20 s -25.0% no" in text
    assert "67% of those points ran inside their ranges. The median range is ±20.0%" in text


@pytest.mark.parametrize("fields, why", [({"shared": True}, "shared"), ({"device": "Other"}, "other device")])
def test_some_times_say_nothing_of_the_forecast(tmp_path, compare, fields, why):
    forecast, real = predicted(tmp_path / "f"), measured(tmp_path / "m", **fields)
    accuracy = Accuracy(forecast.merge(), real.merge())
    assert score(accuracy.trials) is None and accuracy.largest_memory_error == 0
    assert bool(accuracy.first_choices()) == (why != "shared")
    text = compare(forecast, real)
    assert f"1.00 s {why}" in text and "1.0 GB 1.0 GB +0.0% equal" in text
    assert f"marked {why} has no latency error" in text


def test_a_run_on_one_node_says_nothing_of_a_forecast_for_two(tmp_path, compare):
    forecast = predicted(tmp_path / "f", ring2={"nodes": 2}, tensor2={"nodes": 1})
    text = compare(forecast, measured(tmp_path / "m"))
    assert "02-ring2 1.02 s 1.00 s other nodes" in text and "over 3 points of several ranks" in text


def test_fits_is_set_against_running_out_of_memory(tmp_path, compare):
    forecast = predicted(tmp_path / "f", ring2={"peak": CARD}, tensor2={"peak": CARD})
    real = measured(tmp_path / "m", oom=("ulysses2", "tensor2"))
    accuracy = Accuracy(forecast.merge(), real.merge())
    assert [trial.fit_held for trial in accuracy.trials] == [True, False, False, True, True]
    assert accuracy.first_choices()[0].slowdown == math.inf
    text = compare(forecast, real)
    assert "yes, but oom" in text and "no, but ok" in text and "01-ulysses2 ended as oom" in text


def test_a_layout_forecast_not_to_fit_is_no_first_choice(tmp_path):
    forecast = predicted(tmp_path / "f", ulysses2={"peak": CARD})
    choice = Accuracy(forecast.merge(), measured(tmp_path / "m").merge()).first_choices()[0]
    assert choice.chosen.measured["point"] == "04-patch2-w1"


def test_each_link_is_set_against_the_one_measurement(tmp_path):
    forecast = MadeUp(tmp_path / "f", "launcher=forecast", *LAYOUTS, "launcher.link=nvlink,pcie")
    for link, fast, slow in (("nvlink", "ulysses2", "ring2"), ("pcie", "ring2", "ulysses2")):
        forecast.predict(fast, 1.0, {"launcher.link": link})
        forecast.predict(slow, 2.0, {"launcher.link": link})
    choices = Accuracy(forecast.merge(), measured(tmp_path / "m").merge()).first_choices()
    assert {choice.task: choice.slowdown for choice in choices} == {
        "diffusion, pixart_mini, launcher.link=nvlink": pytest.approx(0.2),
        "diffusion, pixart_mini, launcher.link=pcie": 0,
    }


def test_what_cannot_be_compared_is_refused(tmp_path, compare):
    forecast, real = predicted(tmp_path / "f", "dtype=bfloat16"), measured(tmp_path / "m")
    assert "they differ in dtype;" in compare(forecast, real, status=2)
    assert "median absolute error" in compare(forecast, real, "--ignore", "dtype")
    assert "has finished in both" in compare(predicted(tmp_path / "g"), MadeUp(tmp_path / "dry"), status=2)


def test_two_forecasts_stand_side_by_side(tmp_path, compare):
    a = predicted(tmp_path / "a", "launcher.link=nvlink")
    b = predicted(tmp_path / "b", "launcher.link=pcie", ring2={"seconds": 2.04, "peak": CARD})
    text = compare(a, b)
    assert text.startswith("Two forecasts") and "regression" not in text
    assert "02-ring2 1.02 s 2.04 s 2.00× 1.0 GB 80.0 GB 80.00× yes → no" in text
    assert "launcher.link: nvlink → pcie" in text
