"""What a user sees for good input and bad."""

import re
import subprocess

import pandas as pd
import pytest
import yaml

from launcher import verbs
from launcher.cli import main
from results.keys import flatten
from results.store.folder import SweepFolder


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        (["quality=dino"], ["quality=dino", "square brackets"]),
        (["degree=0"], ["degree=0", "1 or more"]),
        (["degree=two"], ["degree=two", "Integer"]),
        (["degree=100000"], ["100000 ranks"]),
        (["launcher.name=slurm"], ["use launcher=slurm"]),
        (["workload.name=attention"], ["use workload=attention"]),
        (["paralel=ring"], ["paralel is not a key", "did you mean parallel?"]),
        (["workload.hieght=64"], ["did you mean workload.height?"]),
        (["steps=3"], ["did you mean workload.steps?"]),
        (["+paralel=ring"], ["paralel is not a key"]),
        (["+workload.step=3"], ["did you mean workload.steps?"]),
        (["~seed"], ["seed"]),
        (["parallel=Ulysses"], ["did you mean parallel=ulysses?"]),
        (["parallel=all"], ["n_gpus"]),
        (["parallel.warmup_steps=0"], ["parallel.warmup_steps=0"]),
        (["parallel.sync_mode=async"], ["parallel.sync_mode=async", "full_sync"]),
        (["-cn", "confg"], ["--config-name confg", "did you mean config?"]),
        (["degree=1,2"], ["degree=1,2", "add -m"]),
        (["-m", "degree=range(4,1)"], ["has no values"]),
        (["-m", "degree=interval(1,4)"], ["list them"]),
        (["-m", "out=a,b"], ["out", "one value"]),
        (["dtype=fp16"], ["dtype=fp16", "float16"]),
        (["workload.height=100"], ["workload.height=100", "96 or 112"]),
        (["workload.prompt=a cat, sitting"], ["add -m", "\"workload.prompt='a cat, sitting'\""]),
        (["workload.prompt=a cat's hat"], ["workload.prompt", "quote"]),
        (["workload.prompt=a [red] cat"], ["workload.prompt", "quote"]),
        (["workload.prompt=a", "cat"], ["'cat' is not KEY=VALUE"]),
        (["workload.prompt='costs ${price}'"], ["workload.prompt", "interpolation"]),
        (["model.checkpoint=./nowhere"], ["./nowhere"]),
        (["model.checkpoint=./x", "model.transformer.num_layers=1"], ["num_layers cannot be changed"]),
        (["model.checkpoint=./x", "+model.vae={shift_factor:1}"], ["vae.shift_factor cannot be changed"]),
        (["model.checkpoint=./x", "~model.scheduler.algorithm_type"], ["algorithm_type cannot be removed"]),
        (["model.scheduler._class_name=ddim"], ["_class_name=ddim", "did you mean DDIMScheduler?"]),
        (["+model.scheduler.solver_ordr=3"], ["solver_ordr", "did you mean solver_order?"]),
        (["+model.scheduler.shift=3.0"], ["shift is not an argument of DPMSolverMultistepScheduler"]),
        (["+model.scheduler.beta_schedule=steep"], ["model.scheduler", "steep"]),
        (["model.transformer.sample_size=abc"], ["sample_size=abc", "whole number"]),
        (["model.vae.block_out_channels=5"], ["block_out_channels=5", "list"]),
        (["experiment=xdit"], ["experiment=xdit", "xdit_pixart"]),
        (["--config-dir", "nowhere"], ["nowhere is not a folder"]),
        (["frobnicate", "a"], ["frobnicate is neither a verb", "resume, status"]),
        (["statsu", "a"], ["did you mean status?"]),
        (["launcher=slurm", "launcher.python='apptainer exec a.sif python'"], ["launcher.wrapper"]),
        (["seed =1"], ["'seed ' is not a key"]),
        (["+env.A=" + "[" * 500 + "]" * 500], ["env.A is nested too deeply"]),
        (["-m", "seed=1,1.5"], ["seed", "1.5", "Integer"]),
        (["-m", "model=range(1000000000000)"], ["is not a choice"]),
        (["--multi"], ["--multi"]),
        (["n_gpus=2", "parallel.ulysses=2", "parallel.cfg=2"], ["no point can run", "2 × 2 = 4"]),
        (["-m", "seed=range(1000)", "workload.steps=range(1,1001)"], ["1,000,000", "10,000", "max_points="]),
        (["-m", "seed=range(1000000000000)"], ["max_points="]),
    ],
    ids=lambda value: " ".join(value),
)
def test_bad_input_gets_one_line_and_leaves_nothing_behind(argv, said, capsys, tmp_path):
    assert main([*argv, "dry_run=true"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    for part in said:
        assert part in line
    assert not any(tmp_path.iterdir())


def test_a_dry_run_prints_the_plan_and_writes_pending_rows(capsys, tmp_path):
    assert main(["-m", "degree=2,3", "dry_run=true"]) == 0
    (csv,) = tmp_path.glob("sweeps/*/summary.csv")
    assert list(pd.read_csv(csv)["status"]) == ["pending", "pending", "skipped"]
    out = capsys.readouterr().out
    for part in ("3 points", "baseline (added)", "3 does not divide 8", "GPU-hours", str(csv)):
        assert part in out
    assert "\x1b" not in out


def test_a_dry_run_says_what_would_stop_a_real_one(capsys):
    assert main(["launcher.python=/nowhere/python", "dry_run=true"]) == 0
    assert "a real run would be refused here: launcher.python" in capsys.readouterr().out


def test_a_prompt_split_at_its_comma_is_shown_with_how_to_quote_it(capsys):
    assert main(["-m", "workload.prompt=a cat, sitting", "dry_run=true"]) == 0
    plan, note = capsys.readouterr().out.split("note: workload.prompt")
    assert "'a cat'" in plan
    assert "sitting" in plan
    assert "\"workload.prompt='a cat, sitting'\"" in note


def test_the_quoting_that_is_advised_works(capsys):
    assert main(["-m", "workload.prompt='a cat\\'s [hat], é'", "--cfg", "job"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["workload"]["prompt"] == "a cat's [hat], é"


@pytest.mark.parametrize("first", ["sweep", "other files"])
def test_out_never_overwrites(first, capsys, tmp_path):
    if first == "sweep":
        assert main(["dry_run=true", "out=taken"]) == 0
    else:
        (tmp_path / "taken").mkdir()
        (tmp_path / "taken/results.csv").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert main(["degree=2", "out=taken"]) == 2
    assert "out=taken" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_help_is_short_and_describes_every_verb(capsys):
    assert main(["--help"]) == 0
    out = capsys.readouterr().out
    assert len(out.splitlines()) <= 70 and max(map(len, out.splitlines())) <= 100
    assert out.index("Examples:") < out.index("Verbs:")
    for verb in verbs.NAMES:
        assert re.search(rf"^  {verb} +[A-Z]\w+ \w+", out, re.M)


def test_keys_lists_the_choices_and_the_keys_of_the_chosen_launcher(capsys):
    assert main(["--keys", "launcher=slurm"]) == 0
    out = capsys.readouterr().out
    for part in ("pipefusion", "xdit_pixart_mini", "warmup_runs", "launcher.partition", "workload.steps"):
        assert part in out
    assert re.search(r"max_points +The most points in a sweep. Default: 10000", out)
    assert "launcher.max_ranks" not in out


SCRIPT = ["workload=script", f"workload.path={__file__}"]


def planned(tmp_path, *argv):
    assert main([*argv, "dry_run=true", "out=planned"]) == 0
    return flatten(SweepFolder(tmp_path / "planned").plan.points[0].config)


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("workload.prompt", "a cat, sitting"),
        ("workload.prompt", 'Ada\'s "$5" [hat]!'),
        ("workload.prompt", "[red] cat"),
        ("+env.OPTIONS", "a=b,c=d"),
    ],
)
def test_the_hint_for_text_can_be_pasted_into_a_shell(key, text, capsys, tmp_path):
    assert main([f"{key}={text}"]) == 2
    hint = capsys.readouterr().err.rpartition("and Hydra: ")[2].strip()
    word = subprocess.run(["sh", "-c", f"printf %s {hint}"], capture_output=True, text=True).stdout
    assert planned(tmp_path, word)[key.lstrip("+")] == text


def test_arguments_need_no_quotes_for_an_equals_sign(tmp_path):
    args = planned(tmp_path, *SCRIPT, "workload.args=[--lr=0.10, --n=${n_gpus},'a,b',f(x)]")["workload.args"]
    assert args == ["--lr=0.10", "--n=1", "a,b", "f(x)"]


def test_the_hint_for_a_list_works(capsys, tmp_path):
    assert main([*SCRIPT, "workload.args=[--name,Ada's]"]) == 2
    hint = re.search(r'each item: "(.*?)"', capsys.readouterr().err)[1]
    assert planned(tmp_path, *SCRIPT, hint)["workload.args"] == ["--name", "Ada's"]


@pytest.mark.parametrize(
    "overrides",
    [
        "workload.height=1000000",
        "workload.steps=1000000000",
        "model.steps=1000000000",
        "repeats=1000000000",
        "workload=attention workload.batch_size=1000000000",
    ],
)
def test_a_size_over_its_limit_is_refused_until_the_limit_is_raised(overrides, capsys, tmp_path):
    assert main([*overrides.split(), "dry_run=true"]) == 2
    hint = re.search(r"over the limit of [\d,]+; raise it with (\S+)", capsys.readouterr().err)[1]
    assert planned(tmp_path, *overrides.split(), hint)


@pytest.mark.parametrize(
    ("argv", "unused"),
    [
        (["workload=attention", "compile=true"], ["compile"]),
        (["workload=attention", "compile=true", "workload.backend=auto,flex"], []),
        (["workload=audio_train", "model=flux,wan", "seed=1"], ["model"]),
        (["workload=audio_train,diffusion", "model=flux"], []),
        (
            ["workload.frames=9", "parallel.num_patches=4", "degree=2"],
            ["workload.frames", "parallel.num_patches"],
        ),
        ([*SCRIPT, "dtype=float16", "seed=1", "workload.args=[${seed}]"], ["dtype"]),
    ],
)
def test_a_key_with_no_effect_on_any_point_is_named(argv, unused, capsys):
    assert main(["-m", *argv, "dry_run=true"]) == 0
    assert re.findall(r"note: (\S+) has no effect", capsys.readouterr().out) == unused


def test_a_key_that_is_given_twice_is_named(capsys, tmp_path):
    assert planned(tmp_path, "seed=1", "seed=2")["seed"] == 2
    assert "seed is given more than once" in capsys.readouterr().out
