"""A sweep is judged against the median and the spread of several earlier ones."""

import json
import os
import re
import shlex
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt

from launcher.cli import main
from results.ranking import compare as comparing
from results.ranking import spread
from tests.results.made_up import MadeUp
from tests.support import ROOT

STEADY = [1.0, 1.01, 0.99, 1.0, 1.02, 0.98]
ERRATIC = [1.0, 1.2, 0.85, 1.1, 0.9, 1.0]
TEXT = "<b>&amp; `` @team | a\\|b ]]> 猫"


@pytest.fixture
def nights(tmp_path):
    """Make a sweep for each night. A night is a latency, or a dict of it and the record's fields."""

    def make(*history, overrides=()):
        made = []
        for night in history:
            sweep = MadeUp(tmp_path / f"night{len(list(tmp_path.iterdir())):02}", *overrides)
            fields = dict(night) if isinstance(night, dict) else {"seconds": night}
            for point in sweep.points if night else ():
                if "reason" in fields:
                    sweep.fail(point.id, "failed", fields["reason"])
                else:
                    sweep.finish(point.id, **fields)
            made.append(sweep.path)
        return made

    return make


@pytest.fixture
def compare(capsys):
    def run(folders, *options):
        status = main(["compare", *map(str, folders), *options])
        return status, "".join(capsys.readouterr())

    return run


def once(seconds):
    return {"seconds": seconds, "latencies_s": [seconds]}


@pytest.mark.parametrize(
    "history, outcome, old_latency",
    [
        ([*STEADY, 1.15], "slower", 1),
        ([*STEADY, 0.85], "faster", 1),
        ([*STEADY, 1.04], "same", 1),
        ([*ERRATIC, 1.15], "unsure", 1),
        ([*ERRATIC, 3], "slower", 1),
        ([*STEADY, 3, 1.15], "slower", 1),  # one bad night hides nothing
        ([*STEADY, {"seconds": 1.15, "spread": 0.2}], "unsure", 1),
        ([*map(once, STEADY), once(1.15)], "slower", 1),
        ([1, 1.2, 1, 1.15], "unsure", 1),  # too few for a spread, and within their range
        ([1, 1.2, 1, 1.3], "slower", 1),
        ([1, *[{"seconds": 2, "device": "Old card"}] * 3, 1.3], "slower", 1),
        ([1, *[{"seconds": 2, "shared": True}] * 3, 1.3], "slower", 1),
        ([1, {"reason": "boom"}, {"reason": "boom"}], "broken", 1),
    ],
)
def test_outcomes(nights, compare, history, outcome, old_latency):
    status, text = compare(nights(*history), "--format", "json")
    [point] = json.loads(text)["points"]
    assert (point["outcome"], point["old_latency_s"]) == (outcome, pytest.approx(old_latency))
    assert status == point["regressed"] == (outcome in ("slower", "broken"))
    if outcome != "broken":
        assert (point["ratio_low"] > 1) == (outcome == "slower") or outcome == "same"


def test_a_folder_that_cannot_be_used_is_named_and_costs_only_its_rows(nights, compare, tmp_path):
    *old, damaged, unfinished, new = nights(*STEADY, 9, None, 1.15)
    (damaged / "plan.json").write_text("{")
    forecast = MadeUp(tmp_path / "forecast", "launcher=forecast").path
    status, text = compare([*old, damaged, unfinished, forecast, new, new], "--format", "json")
    result = json.loads(text)
    assert status == 1 and result["points"][0]["old_sweeps"] == len(STEADY) and not result["differences"]
    for folder in (damaged, unfinished, forecast):
        assert any(str(folder) in note for note in result["notes"])
    # With nothing else to go by, the new sweep must not pass against itself.
    assert compare([damaged, new, new])[0] == 2
    assert compare([*old, damaged])[0] == compare([*old, forecast])[0] == 2
    assert compare([new, forecast], "--format", "json")[0] == 2


def test_gates_use_the_median_and_the_latest_output(nights, compare):
    peaks = [{"seconds": 1, "peak_memory_bytes": peak} for peak in (100, 100, 900)]
    last = {"seconds": 1, "error": 0.01}
    *old, new = nights(*peaks[:2], peaks[2] | last, last | {"peak_memory_bytes": 150})
    status, text = compare([*old, new], "--gate", "peak_memory_bytes:+10%", "--gate", "output")
    assert status == 1 and "rose from 100 to 150" in text and "The gate output passed" in text


def test_users_text_stays_text_in_every_format(nights, compare):
    overrides = [f"workload.prompt='{TEXT}',plain"]
    folders = nights(1, {"reason": f"\x1b[31m{TEXT}\x0c\n# ```"}, overrides=overrides)

    result = json.loads(compare(folders, "--format", "json")[1])
    assert result["points"][0]["settings"] == {"workload.prompt": TEXT}

    suite = ElementTree.fromstring(compare(folders, "--format", "junit", "--gate", "missing")[1])[0]
    assert (suite.get("tests"), suite.get("failures")) == ("4", "2")
    assert repr(TEXT) in suite[0].get("name") and TEXT in suite[0].find("failure").get("message")

    tokens = MarkdownIt().enable("table").parse(compare(folders, "--format", "markdown")[1])
    inline = [child for token in tokens for child in token.children or ()]
    assert repr(TEXT) in [child.content for child in inline if child.type == "code_inline"]
    assert not any("team" in child.content for child in inline if child.type != "code_inline")
    assert tokens[-1].type == "code_block" and TEXT in tokens[-1].content and "```" in tokens[-1].content


@pytest.mark.parametrize("name", ["json", "markdown", "junit"])
def test_formats_that_are_passed_on_hide_what_a_report_hides(nights, compare, name):
    folders = nights(1, overrides=["+env.STORE=first-private-place"])
    folders += nights({"reason": "no second-private-place"}, overrides=["+env.STORE=second-private-place"])
    assert "first-private-place" in compare(folders)[1]
    status, text = compare(folders, "--format", name)
    assert status == 1 and "env.STORE" in text and "private-place" not in text


def test_the_text_fits_100_columns(nights, compare):
    overrides = [
        f"workload.prompt='{'long words ' * 20}',b",
        "workload.guidance=2,3",
        "parallel=ring",
        "degree=2",
    ]
    folders = nights(1, 1, {"seconds": 1.3, "spread": 0.1, "device": "Wide " * 30}, overrides=overrides)
    status, text = compare(folders, "--gate", "latency_s:+1%")
    assert status == 1 and "against a median of 1.00 s in 2 sweeps before (+30.0%)" in text
    assert [line for line in text.splitlines() if len(line) > 100 and "night" not in line] == []


def test_the_t_quantile_is_that_of_the_tables():
    found = spread._t_quantile(0.9995, np.array([4.0, 9, 30, 120]))
    assert found == pytest.approx([8.610, 4.781, 3.646, 3.373], rel=0.05)


def simulated_rates(trials, deviations, shared=0.0, tails=None):
    """Return the share of nights with a false alarm, and the share of 15% slowdowns that are caught.

    Each trial has ten nights of history and one to judge, with new noise for each point and each night.
    """
    random = np.random.default_rng(0)
    shape = len(deviations), 11
    false_alarms = caught = 0
    for trial in range(trials):
        noise = (
            random.standard_t(tails, shape) * (1 - 2 / tails) ** 0.5 if tails else random.normal(size=shape)
        )
        factors = 1 + noise * np.array(deviations)[:, None] + shared * random.normal(size=11)
        latencies = (factors * random.uniform(0.01, 10, (shape[0], 1))).tolist()
        pairs = [comparing.Pair(list(map(row, old)), row(new), SimpleNamespace()) for *old, new in latencies]
        pairs = comparing._with_margins(pairs)
        false_alarms += any(pair.outcome(comparing.THRESHOLD) == "slower" for pair in pairs)
        slowed = pairs[trial % 10]
        slowed = comparing.Pair(slowed.earlier, row(1.15 * slowed.b["latency_s"]), None, True, slowed.margin)
        caught += slowed.outcome(comparing.THRESHOLD) == "slower"
    print(f"\n{trials} trials: false alarms {false_alarms / trials:.2%}, caught {caught / trials:.2%}")
    return false_alarms / trials, caught / trials


def row(seconds):
    """A row whose repeats agree closely, so that its own interval is no help against the night's noise."""
    interval = {"latency_low_s": 0.998 * seconds, "latency_high_s": 1.002 * seconds}
    return {"status": "ok", "repeats": 5, "latency_s": seconds, **interval}


def test_error_rates_with_two_percent_noise():
    # With 3,000 trials, these bounds are over three standard errors better than 1% and 95%.
    false_alarms, caught = simulated_rates(3000, [0.02] * 20)
    assert false_alarms <= 0.0045 and caught >= 0.97


@pytest.mark.long
@pytest.mark.parametrize(
    "noise, most_false_alarms, least_caught",
    [
        ({"deviations": [0.005] * 20, "shared": 0.02}, 0.01, 0.95),
        ({"deviations": [0.02] * 19 + [0.1]}, 0.01, 0.85),
        ({"deviations": [0.02] * 20, "tails": 5}, 0.05, 0.95),
    ],
    ids=["whole nights are slow", "one noisy point", "heavy tails"],
)
def test_error_rates_with_other_noise(noise, most_false_alarms, least_caught):
    false_alarms, caught = simulated_rates(3000, **noise)
    assert false_alarms <= most_false_alarms and caught >= least_caught


@pytest.mark.long
def test_the_documented_nightly_job(tmp_path):
    [job] = re.findall(r"^```bash\n(.*?)^```", (ROOT / "docs/nightly.md").read_text(), re.M | re.S)
    command = f'shardsweep() {{ {shlex.quote(sys.executable)} -m launcher "$@"; }}\n'
    env = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}

    def git(*words):
        identity = ["-c", "user.name=Nightly", "-c", "user.email=nightly@example.org"]
        return subprocess.check_output(["git", *identity, *words], cwd=tmp_path, text=True).strip()

    def night(milliseconds):
        (tmp_path / "train.py").write_text(f"print('step took {milliseconds} ms')")
        git("add", "train.py")
        git("commit", "-m", "Change the step")
        done = subprocess.run(["bash", "-c", command + job], cwd=tmp_path, env=env, capture_output=True)
        assert b"Traceback" not in done.stderr and b"error:" not in done.stderr, done.stderr.decode()
        return done.returncode

    git("init")
    assert [night(100), night(102), night(130)] == [0, 0, 1]
    failure = ElementTree.parse(tmp_path / "compare.xml").find(".//failure")
    assert "takes 130.0 ms, against a median of 101.0 ms in 2 sweeps" in failure.get("message")
    page = (tmp_path / "trends/trends.html").read_text()
    assert "Trends over 3 sweeps" in page and f"→ {git('rev-parse', 'HEAD')[:7]}" in page
