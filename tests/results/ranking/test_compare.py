import pytest

from launcher.cli import main
from results.ranking.compare import Comparison
from results.tables.history import read_sweeps
from tests.results.made_up import MadeUp

LAYOUTS = ("parallel=ulysses,ring", "degree=2")


@pytest.fixture
def made(tmp_path):
    def make(name, *overrides, edit=None, seconds=1.0, **fields):
        sweep = MadeUp(tmp_path / name, *overrides, edit=edit)
        for point in sweep.points if seconds else ():
            sweep.finish(point.id, seconds, **fields)
        return sweep

    return make


@pytest.fixture
def compare(capsys):
    def run(a, b, *options):
        status = main(["compare", str(a.path), str(b.path), *options])
        return status, "".join(capsys.readouterr())

    return run


def matches(a, b, ignore=()):
    (old, new), _ = read_sweeps([a.path, b.path])
    return [(pair.a["point"], pair.b["point"]) for pair in Comparison([old], new, ignore).pairs]


@pytest.mark.parametrize(
    "b, options, status, outcome",
    [
        ({"seconds": 1.03}, [], 0, "same"),
        ({"seconds": 1.2}, [], 1, "slower"),
        ({"seconds": 1.2}, ["--threshold", "25"], 0, "same"),
        ({"seconds": 1.03}, ["--threshold=2%"], 1, "slower"),
        ({"seconds": 1.2, "spread": 0.3}, [], 0, "unsure"),
        ({"seconds": 0.5}, [], 0, "faster"),
        ({"seconds": 3, "shared": True}, [], 0, "shared"),
        ({"seconds": 0.5, "finite": False}, [], 1, "broken"),
        ({"seconds": None}, [], 1, "broken"),  # never ran
    ],
)
def test_exit_status(made, compare, b, options, status, outcome):
    found, text = compare(made("a"), made("b", **b), *options)
    assert found == status
    assert text.endswith(f": 1 {outcome}.\n")


def test_ratios_intervals_and_what_differs_are_shown(made, compare):
    a = made("a", spread=0.1)
    b = made("b", "repeats=7", seconds=2, spread=0.1, device="Other card", environment={"torch": "2.13.0"})
    _, text = compare(a, b)
    assert "00-single 1.00 s 2.00 s 2.00× 1.64–2.44× 1.00× slower" in " ".join(text.split())
    assert "  device name: Card → Other card\n  torch: 2.11.0 → 2.13.0\n  repeats: 5 → 7\n\n" in text


def test_points_match_by_config_and_not_by_place(made, compare):
    a, b = made("a", *LAYOUTS), made("b", "parallel=ring,cfg", "degree=2")
    assert matches(a, b) == [("00-single", "00-single"), ("02-ring2", "01-ring2")]
    status, text = compare(a, b)
    assert status == 0 and "Only the old sweep has 01-ulysses2.\nOnly the new sweep has 02-cfg2.\n" in text


def test_another_launcher_device_or_release_still_matches(made):
    def later(config):
        config |= {"launcher": {"name": "slurm", "partition": "gpu"}, "new_switch": True}
        config["workload"] |= {"new_key": 3, "target": "moved.Elsewhere"}
        config["parallel"]["new_axis"] = 1

    a = made("a", *LAYOUTS)
    b = made("b", *LAYOUTS, "device=cuda", "compile=true", "seed=1", "+env.NCCL_ALGO=Tree", edit=later)
    assert matches(a, b) == matches(b, a) == [(point.id, point.id) for point in a.points]


def test_a_swept_setting_must_agree(made):
    a, b = made("a", "+env.ALGO=x,y"), made("b", "+env.ALGO=y,z")
    assert matches(a, b) == [("01-single", "00-single")]
    assert matches(made("c", "compile=true,false"), made("d", "compile=false")) == [
        ("01-single", "00-single")
    ]


def test_different_work_is_refused_unless_ignored(made, compare):
    a, b = made("a", "dtype=float32"), made("b", "dtype=bfloat16", "repeats=9")
    status, text = compare(a, b)
    assert status == 2 and "they differ in dtype;" in text
    status, text = compare(a, b, "--ignore", "dtype")
    assert status == 0 and "dtype: float32 → bfloat16" in text


def test_bad_input_is_not_a_pass(made, compare, tmp_path, capsys):
    good = made("good")
    status, text = compare(made("dry", seconds=None), good)
    assert status == 2 and "nothing to measure against" in text
    for threshold in ("nan", "-1", "much"):
        status, text = compare(good, good, f"--threshold={threshold}")
        assert status == 2 and "is not a percentage" in text
    assert main(["compare", str(good.path), str(tmp_path)]) == 2
    assert "is not a sweep folder" in capsys.readouterr().err


def test_one_repeat_is_unsure_and_a_gate_still_judges_it(made, compare):
    a, b = made("a", latencies_s=[1.0]), made("b", latencies_s=[1.3])
    for sides in ((a, b), (b, a)):
        status, text = compare(*sides)
        assert status == 0 and text.endswith(": 1 unsure.\n")
    assert compare(a, b, "--gate", "latency_s:+20%")[0] == 1


@pytest.mark.parametrize(
    "gate, b, status, expected",
    [
        (
            "peak_memory_bytes:+10%",
            {"peak_memory_bytes": 9 * 10**9},
            1,
            "1,000,000,000 to 9,000,000,000 (+800.0%)",
        ),
        ("peak_memory_bytes:+10%", {"peak_memory_bytes": 11 * 10**8}, 0, "passed for 1 point"),
        ("peak_memory_bytes:+10%", {"peak_memory_bytes": None}, 1, "new sweep has no number for it"),
        ("score:-5%", {"columns": {"score": -11}}, 1, "fell from -10 to -11 (-10.0%)"),
        ("score:-5%", {"columns": {"score": 50}}, 0, "passed for 1 point"),
        ("score:+5%", {"columns": {"score": float("nan")}}, 1, "cannot be judged"),
        ("scor:+5%", {}, 2, "has scor; did you mean score?"),
        ("score:5%", {}, 2, "is not output, missing, or a column"),
        ("output", {"error": 1e-6}, 0, "passed for 1 point"),
        ("output", {"error": 0.01}, 1, "output differs from the old sweep's by 1.0e-02"),
        ("output", {"seconds": None}, 1, "cannot be judged, as its new status is pending"),
        ("missing", {"seconds": None}, 1, "00-single: it is pending in the new sweep"),
    ],
)
def test_gates(made, compare, gate, b, status, expected):
    found, text = compare(made("a", columns={"score": -10}), made("b", **b), "--gate", gate)
    assert found == status and expected in text


def test_only_what_b_lacks_is_missing(made, compare):
    a, b = made("a", *LAYOUTS), made("b", "degree=2")
    status, text = compare(a, b, "--gate", "missing")
    assert status == 1 and "02-ring2: the new sweep has no such point" in text
    assert compare(b, a, "--gate", "missing")[0] == 0


def test_a_gate_with_nothing_to_judge_is_no_pass(made, compare):
    forecast = made("forecast", "launcher=forecast", seconds=None)
    assert compare(made("a"), forecast, "--gate", "output")[0] == 2
    script = made("script", "workload=script", f"workload.path={__file__}")
    status, text = compare(script, script, "--gate", "output")
    assert status == 2 and "saves an output" in text


@pytest.mark.parametrize("method", ["quantize=fp8,none", "cache=taylor,none"])
def test_a_point_from_before_a_method_matches_the_one_without_it(made, method):
    def as_first_released(config):
        del config["quantize"], config["cache"]

    old = made("old", "degree=1", edit=as_first_released)
    assert matches(old, made("new", method)) == [("00-single", "01-single")]


@pytest.mark.parametrize(
    ("seconds", "status", "outcome"), [(1.9, 0, "unsure"), (10, 1, "slower"), (0.1, 0, "faster")]
)
def test_one_timing_cannot_excuse_a_factor_of_two(made, compare, seconds, status, outcome):
    code, expected = compare(made("a", latencies_s=[1.0]), made("b", latencies_s=[seconds]))
    assert code == status and f"1 {outcome}" in expected
