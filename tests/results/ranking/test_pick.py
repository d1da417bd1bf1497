import json
import math
import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardsweep
from launcher.cli import main
from results.ranking.ranker import pareto_front
from tests.results.made_up import MadeUp
from tests.support import ROOT

GREY = np.full((8, 8, 3), 100)
FEW, MANY = {"workload.steps": 4}, {"workload.steps": 8}
SWEEP = "workload.steps=8,4", "degree=1,2,4,8", "+reference.workload.steps=8"


def measured(path, weights="trained"):
    """Exact rows take 8, 4.4, 2.5 and 1.6 s. With fewer steps, at 28.1 dB, one rank takes 4 s and two 2.2."""
    sweep = MadeUp(path, *SWEEP, weights=weights)
    for slug, seconds, gb in [
        ("single", 8, 60),
        ("ulysses2", 4.4, 35),
        ("ulysses4", 2.5, 20),
        ("ulysses8", 1.6, 12),
    ]:
        sweep.finish(slug, seconds, MANY, picture=GREY, peak_memory_bytes=gb * 10**9)
    for slug, seconds in [("single", 4), ("ulysses2", 2.2)]:
        sweep.finish(slug, seconds, FEW, picture=GREY + 10, error=0.1, peak_memory_bytes=60 * 10**9)
    sweep.finish("ulysses4", 0.1, FEW, picture=GREY, error=0.5)  # wrong
    sweep.finish("ulysses8", 0.1, FEW, picture=GREY, error=0.1, shared=True)
    return sweep


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return measured(tmp_path_factory.mktemp("pick") / "a").path


def unwrapped(text):
    """Join each line that does not end a sentence to the next."""
    return re.sub(r"(?<![.:\n\]])\n +(?![A-Z][a-z])", " ", text)


@pytest.fixture
def pick(capsys):
    def run(*argv):
        status = main(["pick", *map(str, argv)])
        out, error = capsys.readouterr()
        assert "--json" in argv or max(map(len, out.split("\n"))) <= 100
        return status, unwrapped(out), error

    return run


@pytest.mark.parametrize(
    ("limits", "point"),
    [
        ({}, "03-ulysses8"),
        ({"by": "cost"}, "00-single"),
        ({"max_latency": 3}, "02-ulysses4"),
        ({"max_latency": "3000 ms", "by": "latency"}, "03-ulysses8"),
        ({"max_gpus": 2}, "01-ulysses2"),
        ({"max_memory": "40GB", "by": "cost"}, "01-ulysses2"),
        ({"max_memory": "33GiB", "by": "cost"}, "01-ulysses2"),
        ({"max_memory": 33e9, "by": "cost"}, "02-ulysses4"),
        ({"max_latency": 3, "min_psnr": 28}, "05-ulysses2"),
        ({"max_latency": 3, "min_psnr": 29}, "02-ulysses4"),
        ({"min_psnr": 0}, "03-ulysses8"),
    ],
)
def test_the_best_within_the_limits(folder, limits, point):
    assert list(shardsweep.pick(folder, **limits)["point"]) == [point]


def test_json_has_the_row_and_its_price(folder, pick):
    status, out, _ = pick(folder, "--max-latency=3s", "--price=3.6", "--json")
    [row] = json.loads(out, parse_constant=pytest.fail)
    assert (status, row["point"], row["folder"], row["reason"]) == (0, "02-ulysses4", str(folder), None)
    assert [row["gpu_seconds_per_sample"], row["cost_per_sample"]] == pytest.approx([10, 0.01])
    assert row["worst_psnr_db"] == math.inf and row["forecast"] is False


def test_it_says_what_a_quality_limit_would_gain(folder, pick):
    out = pick(folder, "--max-latency=3s", "--price=3.6")[1]
    assert "It takes 2.50 s on 4 ranks, with 20.0 GB of memory a rank." in out
    assert "It costs 10.0 GPU-seconds a sample, or 10.0 per 1,000 samples. It is exact." in out
    assert (
        "05-ulysses2 workload.steps=4: it is lossy (worst PSNR 28.1 dB), and no limit on quality was given"
        in out
    )
    assert "cannot win: 1 wrong, 1 shared" in out


def test_where_nothing_fits_the_nearest_misses_name_their_limits(folder, pick):
    limits = "--max-latency=2.3s", "--max-gpus=4", "--min-psnr=30"
    status, out, _ = pick(folder, *limits)
    assert status == 1 and [line.strip(" .") for line in out.splitlines()[2:5]] == [
        "02-ulysses4 workload.steps=8: latency 2.50 s is over the limit of 2.30 s",
        "05-ulysses2 workload.steps=4: worst PSNR 28.1 dB is under the limit of 30.0 dB",
        "01-ulysses2 workload.steps=8: latency 4.40 s is over the limit of 2.30 s",
    ]
    status, rows, error = pick(folder, *limits, "--json")
    assert (status, rows, unwrapped(error)) == (1, "[]\n", out)
    table = shardsweep.pick(folder, max_latency=1)
    assert table.empty and "latency_s" in table
    assert "03-ulysses8" in table.attrs["misses"]["diffusion, pixart_mini"][0]


def test_a_lossy_row_never_wins_on_random_weights(tmp_path, pick):
    out = pick(measured(tmp_path, "random").path, "--max-latency=3", "--min-psnr=0")[1]
    assert "Pick 02-ulysses4" in out and "random weights say nothing of quality" in out


def test_ties_noise_and_a_limit_within_the_interval_are_said(tmp_path):
    sweep = MadeUp(tmp_path, "parallel=ulysses,ring,tensor", "degree=2")
    for slug, seconds, spread in [
        ("single", 9, 0),
        ("ulysses2", 2, 0.1),
        ("ring2", 2.1, 0),
        ("tensor2", 2.3, 0),
    ]:
        sweep.finish(slug, seconds, spread=spread)
    best = shardsweep.pick(tmp_path, max_latency=2.15).iloc[0]
    assert (best["point"], best["ties"]) == ("01-ulysses2", ["02-ring2"])
    noise, interval = best["remarks"]
    assert "noisy" in noise and "Its interval reaches 2.20 s" in interval


def test_an_unchecked_row_wins_only_where_no_checked_one_fits(tmp_path):
    unchecked = MadeUp(tmp_path / "a", "degree=4", "baseline=false")
    unchecked.finish("ulysses4", 1.0)
    MadeUp(tmp_path / "b", "degree=1").finish("single", 3.0)
    folders = [tmp_path / "a", tmp_path / "b"]
    assert list(shardsweep.pick(folders)["point"]) == ["00-single"]
    [remarks] = shardsweep.pick(*folders, max_latency=2)["remarks"]
    assert remarks[0].startswith("It is unchecked")


def test_folders_are_joined_by_their_work_and_each_work_has_an_answer(folder, tmp_path, pick):
    other = MadeUp(tmp_path / "b", "workload.steps=8", "seed=0,1", "threads=2")
    other.finish("00-single", 2.9, device="Faster card")
    other.finish("01-single", 5.0)
    status, out, _ = pick(folder, other.path, "--max-latency=3")
    first, second = out.split("\n\n")
    assert (
        "seed=0" in first and "/b.\n  It takes 2.90 s on 1 rank" in first and "Card and Faster card" in first
    )
    assert status == 1 and "seed=1" in second and "No row is within the limits" in second


def test_a_forecast_is_labelled_and_gives_way_to_the_measurement(tmp_path, pick):
    keys = "workload.steps=8", "degree=1,2,4"
    forecast = MadeUp(tmp_path / "f", *keys, "launcher=forecast")
    for slug, seconds, peak in [("single", 3.0, 90e9), ("ulysses2", 2.0, 50e9), ("ulysses4", 1.5, 30e9)]:
        forecast.predict(slug, seconds, peak=int(peak))
    assert "Pick 01-ulysses2 (forecast).\n  It would take 2.00 s" in pick(forecast.path, "--max-latency=3")[1]
    assert list(shardsweep.pick(forecast.path, max_latency=3, max_memory="141GB")["point"]) == ["00-single"]

    real = MadeUp(tmp_path / "r", *keys)
    real.finish("single", 6.0)
    real.finish("ulysses2", 3.5)
    best = shardsweep.pick(forecast.path, real.path, max_latency=3).iloc[0]
    assert (best["point"], best["forecast"], best["gpu_seconds_per_sample"]) == ("02-ulysses4", True, 6)
    assert "The best measured row is 01-ulysses2" in pick(forecast.path, real.path)[1]


def test_a_folder_of_the_first_release_is_the_same_work_as_todays(tmp_path):
    old = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "old")
    [work] = shardsweep.pick(old)["work"]
    config = json.loads((old / "plan.json").read_text())["points"][0]["config"]
    sizes = (f"workload.{key}={config['workload'][key]}" for key in ("height", "steps", "guidance"))
    untrained = {"trained": False, "scheduler": config["model"]["scheduler"]}  # as the mini model then was
    new = MadeUp(tmp_path / "new", *sizes, edit=lambda ours: ours["model"].update(untrained))
    new.finish("single", 1e-4)
    best = shardsweep.pick(old, new.path)
    assert (list(best["work"]), list(best["folder"])) == ([work], [str(new.path)])


@pytest.mark.parametrize(
    "option",
    [
        "--max-latency=fast",
        "--max-latency=0",
        "--max-memory=40",
        "--max-memory=40XB",
        "--max-gpus=1.5",
        "--price=nan",
        "--price=h100=2,H100=3",
        "--min=worst_ssim",
        "--max=latency_s=soon",
        "--across=workload.stesp",
    ],
)
def test_a_limit_that_is_no_figure_gets_one_line(folder, pick, option):
    status, out, error = pick(folder, option)
    assert (status, out, error.count("\n")) == (2, "", 1) and option.partition("=")[2] in error


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5))))
def test_a_front_is_what_nothing_beats(spots):
    beaten = {a for a in spots for b in spots if b != a and b[0] <= a[0] and b[1] <= a[1]}
    assert pareto_front(spots, lambda spot: spot) == sorted(set(spots) - beaten)


SCRIPT = "workload=script", "+workload.patterns.fid='fid (.+)'"


@pytest.mark.parametrize(
    ("common", "key", "values"),
    [
        (SCRIPT, "workload.path", ["{}/a.py", "{}/b.py"]),
        ((*SCRIPT, "workload.path={}/a.py"), "workload.objective", ["fid:min", "fid:max"]),
        ((), "model.cfg", ["true", "false"]),
        ((), "workload.prompts", ["{}/a.py", "{}/b.py"]),
    ],
)
def test_folders_of_other_work_do_not_compete(tmp_path, common, key, values):
    for name, value in zip("ab", values, strict=True):
        (tmp_path / f"{name}.py").write_text("# the same\n" * 99 + f"# {name}")
        overrides = (line.format(tmp_path) for line in (*common, f"{key}={value}"))
        MadeUp(tmp_path / name, *overrides).finish("single", 1.0, columns={"fid": 3.0})
    titles = set(shardsweep.pick(tmp_path / "a", tmp_path / "b")["work"])
    assert len(titles) == 2 and max(map(len, titles)) < 150


def test_a_row_without_the_objective_cannot_win_and_each_version_is_judged_apart(tmp_path, pick):
    (tmp_path / "a.py").touch()
    for name in "ab":
        sweep = MadeUp(
            tmp_path / name, *SCRIPT, f"workload.path={tmp_path}/a.py", "workload.objective=fid:min"
        )
        sweep.finish("single", 1.0, code={"a.py": name})
    status, out, _ = pick(tmp_path / "a", tmp_path / "b")
    assert status == 1 and "it has no fid" in out and "a.py=a: by fid" in out and "a.py=b: by fid" in out


def test_a_lossy_row_needs_a_reference_that_ran_on_real_weights(tmp_path, pick):
    sweep = MadeUp(tmp_path / "a", "workload.steps=4", "+reference.workload.steps=8")
    sweep.finish("single", 1.0, FEW, picture=GREY)
    sweep.fail("single", "oom", "rank 0: out of memory", MANY)
    assert "its reference 00-single is oom" in pick(sweep.path, "--min-psnr=0")[1]

    sweep = MadeUp(tmp_path / "b", "+reference.model.trained=false", weights=None)
    sweep.finish("00-single", 2.0, picture=GREY)
    sweep.finish("01-single", 1.0, picture=GREY)
    assert list(shardsweep.pick(sweep.path, min_psnr=0)["point"]) == ["00-single"]


def test_no_line_claims_a_psnr_limit_that_the_winner_is_under(tmp_path, pick):
    sweep = MadeUp(tmp_path / "a", "parallel=ring", "degree=2", "dtype=bfloat16")
    sweep.finish("single", 2.0, picture=GREY)
    sweep.finish("ring2", 1.0, picture=GREY + 1, error=1e-2)
    status, out, _ = pick(sweep.path, "--min-psnr", 70)
    assert status == 0 and "≥" not in out and "Pick 01-ring2" in out
    assert "48.1 dB is under the limit of 70.0 dB" in out and "own rounding in bfloat16" in out
    assert "worst PSNR ≥ 40.0 dB" in pick(sweep.path, "--min-psnr", 40)[1]


def test_the_memory_limit_is_on_what_the_card_must_hold(tmp_path, pick):
    sweep = MadeUp(tmp_path / "a")
    sweep.finish("single", 3.4, peak_memory_bytes=24_200_000_000, device_memory_bytes=27_100_000_000)
    status, out, _ = pick(sweep.path, "--max-memory", "25GB")
    assert status == 1 and "memory 27.1 GB is over the limit of 25.0 GB" in out

    guess = MadeUp(tmp_path / "b", "launcher=forecast")
    guess.predict("single", 3.4, peak=24_200_000_000, overhead_bytes=10**9)
    assert "memory 25.2 GB is over the limit" in pick(guess.path, "--max-memory", "25GB")[1]


def test_the_verdict_pick_and_compare_give_the_same_warnings(tmp_path, pick, capsys):
    sweep = MadeUp(tmp_path / "a", "degree=4")
    sweep.finish("single", 4.0)
    sweep.finish("ulysses4", 1.0, lag={2: 1.5}, transports=["NET/Socket"], neighbours=True)
    said = [pick(sweep.path)[1]]
    for command in (["status", sweep.path], ["compare", sweep.path, sweep.path]):
        main(list(map(str, command)))
        said.append(capsys.readouterr().out)
    for words in ("NCCL went over sockets", "rank 2 ", "ran beside other jobs"):
        assert [words in " ".join(text.split()) for text in said] == [True] * 3, words


@pytest.mark.parametrize(
    ("script", "code", "tasks"),
    [
        ("train.py", {"train.py": "1"}, 1),
        ("train.py", {"train.py": "1", "shardsweep": "later"}, 1),
        ("train.py", {"train.py": "edited"}, 2),
        ("other.py", {"other.py": "1"}, 2),
    ],
)
def test_merging_changes_no_pick(tmp_path, capsys, script, code, tasks):
    runs = [("a", "train.py", {"train.py": "1", "shardsweep": "first"}, 2.0), ("b", script, code, 1.0)]
    for name, file, digests, seconds in runs:
        (project := tmp_path / f"project-{name}").mkdir()
        (project / file).touch()
        where = f"workload.path={project / file}", f"workload.directory={project}"
        MadeUp(tmp_path / name, *SCRIPT, *where).finish("single", seconds, code=digests)
    assert main(["merge", *(str(tmp_path / name) for name in ("both", "a", "b"))]) == 0
    apart, merged = shardsweep.pick(tmp_path / "a", tmp_path / "b"), shardsweep.pick(tmp_path / "both")
    assert len(apart) == tasks and apart["latency_s"].min() == 1.0
    assert merged[["work", "latency_s"]].equals(apart[["work", "latency_s"]])


def test_a_path_that_the_user_sweeps_divides_tasks_after_a_merge_too(tmp_path):
    for name in "xy":
        (tmp_path / name).mkdir()
    (tmp_path / "train.py").touch()
    keys = f"workload.path={tmp_path}/train.py", f"workload.directory={tmp_path}/x,{tmp_path}/y"
    for name, seed in (("a", 0), ("b", 1)):
        sweep = MadeUp(tmp_path / name, *SCRIPT, *keys, f"seed={seed}")
        for point in sweep.points:
            sweep.finish(point.id, 1.0)
    assert main(["merge", *(str(tmp_path / name) for name in ("both", "a", "b"))]) == 0
    assert (
        len(shardsweep.pick(tmp_path / "both")) == len(shardsweep.pick(tmp_path / "a", tmp_path / "b")) == 4
    )


def test_across_lets_batch_sizes_compete_by_their_cost(tmp_path):
    sweep = MadeUp(tmp_path, "workload.batch_size=1,4,8", "seed=0,1")
    for seed in (0, 1):
        for size, seconds in [(1, 1.0), (4, 2.0), (8, 3.5)]:
            sweep.finish("single", seconds, {"workload.batch_size": size, "seed": seed})
    assert len(shardsweep.pick(tmp_path)) == 6
    best = shardsweep.pick(tmp_path, across="workload.batch_size")
    assert list(zip(best["workload.batch_size"], best["seed"], strict=True)) == [(8, 0), (8, 1)]
    limited = shardsweep.pick(tmp_path, across="workload.batch_size", max_latency=3)
    assert set(limited["workload.batch_size"]) == {4}
    bounded = shardsweep.pick(tmp_path, across="workload.batch_size", max={"workload.batch_size": 2})
    assert set(bounded["workload.batch_size"]) == {1}


def test_across_a_scripts_flag_covers_the_arguments_that_follow_from_it(tmp_path, pick):
    (tmp_path / "a.py").touch()
    flags = "+workload.vars.batch=1,2", "+workload.vars.size=s,l"
    arguments = "workload.args=[${workload.vars.batch},${workload.vars.size}]"
    program = f"workload.path={tmp_path}/a.py", "workload.objective=fid:min"
    sweep = MadeUp(tmp_path / "a", *SCRIPT, *program, *flags, arguments)
    for point, fid in zip(sweep.points, [4.0, 1.0, 3.0, 2.0], strict=True):
        sweep.finish(point.id, 1.0, columns={"fid": fid})
    assert list(shardsweep.pick(sweep.path, across="workload.vars.batch")["fid"]) == [3, 1]
    out = pick(sweep.path, "--across", "workload.vars")[1]
    assert out.count("Pick") == 1 and "01-single workload.vars.batch=1 workload.vars.size=l" in out


def test_a_dearer_card_wins_only_where_it_is_cheaper(tmp_path, pick):
    MadeUp(tmp_path / "h", "launcher.price=3").finish("single", 1.0, device="NVIDIA H100 80GB HBM3")
    MadeUp(tmp_path / "a").finish("single", 2.0, device="NVIDIA A100-SXM4-40GB")
    folders = tmp_path / "h", tmp_path / "a"

    def winner(price):
        [best] = shardsweep.pick(*folders, by="cost", price=price).to_dict("records")
        return best["device"].split()[1][:4], round(best["cost_per_sample"] * 3600, 2)

    assert winner("h100=2.5,a100=1.2") == ("A100", 2.4)
    assert winner({"H100": 2.3, "A100": 1.2}) == ("H100", 2.3)
    assert winner("a100=1.4") == ("A100", 2.8), "launcher.price prices the other"
    assert winner("a100=1.6") == ("H100", 3)
    status, _, error = pick(*folders, "--by=cost", "--price=a10=1")
    assert status == 2 and "A100-SXM4-40GB has no price" in error


def test_any_column_can_have_a_limit(folder, pick):
    assert list(shardsweep.pick(folder, min={"efficiency": 0.75})["point"]) == ["02-ulysses4"]
    assert list(shardsweep.pick(folder, max={"sent_bytes": "1.5MB"})["point"]) == ["01-ulysses2"]
    # A limit on another measure of quality admits a lossy row, as a limit on PSNR does.
    assert list(shardsweep.pick(folder, max_latency=3, min={"worst_ssim": 0.99})["point"]) == ["05-ulysses2"]
    out = pick(folder, "--max-latency=3", "--min=worst_ssim=0.999")[1]
    assert "Pick 02-ulysses4" in out and "worst_ssim 0.9955 is under the limit of 0.999" in out
    status, _, error = pick(folder, "--min=worst_sim=0.9")
    assert status == 2 and "did you mean worst_ssim?" in error


def test_a_latency_limit_covers_the_end_to_end_time_where_it_is_known(tmp_path, pick):
    sweep = MadeUp(tmp_path, "degree=1,2")
    sweep.finish("single", 1.8, columns={"end_to_end_s": 2.4})
    sweep.finish("ulysses2", 1.0, columns={"end_to_end_s": 1.6})
    out = pick(tmp_path, "--max-latency=2")[1]
    assert "Pick 01-ulysses2" in out and "end-to-end latency 2.40 s is over the limit of 2.00 s" in out


def test_for_keeps_to_the_rows_that_an_engine_can_run(tmp_path, pick):
    sweep = MadeUp(tmp_path / "a", "model=flux", "parallel=data,ulysses", "degree=2", "workload.batch_size=2")
    for slug, seconds in [("single", 4.0), ("data2", 2.0), ("ulysses2", 2.2)]:
        sweep.finish(slug, seconds)
    out = pick(sweep.path)[1]
    assert "Pick 01-data2" in out and "It can be exported to xdit or sglang" in out
    out = pick(sweep.path, "--for=python")[1]
    assert (
        "Pick 02-ulysses2" in out and "01-data2: shardsweep.parallelize cannot run it: it lacks data=2" in out
    )

    cached = MadeUp(tmp_path / "b", "model=flux", "cache=none,taylor")
    cached.finish("00-single", 2.0, picture=GREY)
    cached.finish("01-single", 1.0, picture=GREY)
    assert list(shardsweep.pick(cached.path, min_psnr=30, target="python")["point"]) == ["01-single"]
    assert "would run it without its cache" in pick(cached.path, "--min-psnr=30", "--for=sglang")[1]
