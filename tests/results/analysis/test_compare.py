import pytest

from launcher.cli import main
from results.analysis.compare import Comparison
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
    return [(pair.a["point"], pair.b["point"]) for pair in Comparison(a.merge(), b.merge(), ignore).pairs]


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
    assert text.endswith(f": 1 {outcome}\n")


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
    assert status == 0 and "only in A: 01-ulysses2\nonly in B: 02-cfg2\n" in text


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
