"""Modules, commands, metrics and objectives. The points that need ranks are in test_script.py's sweep."""

import os
import shutil
import sys

import pytest
import torch
from safetensors.torch import save_file

from results.report.page import write_report
from tests.results.made_up import MadeUp
from tests.results.ranking.test_verdict import contest, printed
from tests.support import ROOT, plan, run_grids
from workloads.base import Wrong
from workloads.runtime import machine
from workloads.script import environment, output
from workloads.script.errors import ScriptError, failure
from workloads.script.inputs import Inputs
from workloads.script.sources import Sources
from workloads.script.spec import ScriptSpec
from workloads.spec import BadInput

PROGRAM = "workload=script", "workload.module=app"


def test_a_saved_output_is_judged_by_its_dtypes_and_must_be_whole_and_finite(tmp_path):
    file = tmp_path / "output.safetensors"
    assert output.tolerances(file, None) == {}
    save_file({"a": torch.ones(2), "b": torch.ones(2).bfloat16()}, file)
    assert output.tolerances(file, None) == {"a": 1e-4, "b": 0.1}
    assert output.tolerances(file, 0) == {"a": 0, "b": 0}
    save_file({"ids": torch.arange(3), "mask": torch.ones(2).bool(), "a": torch.ones(2)}, file)
    assert output.tolerances(file, 0.01) == {"ids": 0, "mask": 0, "a": 0.01}
    save_file({}, file)
    with pytest.raises(Wrong, match="holds no tensors"):
        output.tolerances(file, None)
    save_file({"a": torch.tensor([torch.nan])}, file)
    with pytest.raises(Wrong, match="not finite"):
        output.tolerances(file, None)
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ScriptError, match="cut short"):
        output.tolerances(file, None)


@pytest.mark.parametrize(
    ("baseline", "ours", "status", "said"),
    [
        ({"a": 2, "b": 2}, {"a": 2, "b": 2.125}, "ok", None),
        ({"a": 2, "b": 2}, {"a": 2, "b": 3}, "wrong", "b differs from one rank's by 5.0e-01"),
        ({"a": 2, "b": 2}, {"a": 2}, "wrong", "has the tensor 'b'"),
        ({}, {"a": 2}, "ok", "unchecked: 00-single saved no output"),
        ({"a": 2}, {}, "ok", "unchecked: this workload saves no output"),
    ],
)
def test_what_a_program_saved_is_checked_against_one_rank(tmp_path, baseline, ours, status, said):
    sweep = MadeUp(tmp_path / "sweep", *PROGRAM, "degree=2")
    for slug, values in (("single", baseline), ("data2", ours)):
        point = sweep.finish(slug, 1, tolerances=dict.fromkeys(values, 0.1))
        (file := sweep.folder.output(point)).unlink()
        if values:
            save_file({name: torch.full((2, 3), value).bfloat16() for name, value in values.items()}, file)
    row = sweep.merge().rows[point]
    assert row["status"] == status
    assert said in row["reason"] if said else (row["checked"], row["rel_error"]) == (True, 0.0625)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"module": "app"}, {"app/__init__.py", "app/__main__.py", "app/util.py"}),
        ({"command": ["bash", "bin/run.sh", "data.txt"]}, {"run.sh", "train.py", "helper.py", "bench"}),
        ({"command": ["sh", "-c", "python -m app.util"]}, {"app/__init__.py", "app/util.py"}),
        ({"command": ["bench"]}, {"bench"}),
    ],
)
def test_fingerprints_cover_modules_and_commands(tmp_path, keys, expected):
    files = {
        "app/__init__.py": "",
        "app/__main__.py": "from . import util",
        "app/util.py": "",
        "data.txt": "",
    }
    files |= {"bin/run.sh": '# not app/util.py\npython "$(dirname "$0")/train.py" && bin/bench'}
    for name, text in (files | {"bin/train.py": "import helper", "bin/helper.py": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    shutil.copy(shutil.which("true"), tmp_path / "bin/bench")
    spec, env = ScriptSpec(keys, directory=str(tmp_path)), {"PATH": f"{os.defpath}:{tmp_path}/bin"}
    before = Sources(spec, env).code
    for file in [*tmp_path.glob("*/*")]:
        file.write_bytes(file.read_bytes() + b"\n")
    after = Sources(spec, env).code
    assert set(before) == {name for name in before if before[name] != after[name]} == expected


def test_a_launchers_own_error_does_not_hide_its_ranks():
    log = (
        "[rank1]: torch.OutOfMemoryError: CUDA out of memory\n"
        + "  frame\n" * 60
        + "errors.ChildFailedError: "
    )
    assert isinstance(failure(1, log), MemoryError)


HYDRA_ADVICE = "\n\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n"
MISTYPED = "Could not override 'lrr'.\nTo append to your config use +lrr=1\nKey 'lrr' is not in struct"
TORCHRUN = (
    "E0102 torch/distributed/elastic/multiprocessing/api.py:984] failed (exitcode: 1) local_rank: 0\n"
    "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n"
    "app.py FAILED\n  error_file: <N/A>\n===="
)


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        (MISTYPED + HYDRA_ADVICE, "1: Could not override 'lrr'. To append to your config use +lrr=1"),
        (MISTYPED + HYDRA_ADVICE + TORCHRUN, "1: Could not override 'lrr'."),
        ("In 'c': Could not find 'db/x'\n\nConfig search path:\n\tprovider=schema" + HYDRA_ADVICE, "'db/x'"),
        ("Error executing job with overrides: []\nKeyError: 'a'" + HYDRA_ADVICE, "1: KeyError: 'a'"),
        ("DistNetworkError: The client socket has timed out after 9ms", "USE_AGENT_STORE=False"),
        ("loading\ntoo few samples", "1: too few samples"),
    ],
)
def test_the_reason_is_the_programs_complaint_and_not_its_advice(log, reason):
    assert reason in str(failure(1, log))


def test_the_files_that_a_program_is_given_are_inputs_unless_it_writes_them(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "run.sh").write_text("bench --table table.csv")
    files = [tmp_path / name for name in ("my config.yaml", "model/weights", "table.csv", "out.txt")]
    args = ["--config=my config.yaml", "model", "out=out.txt", "new.txt", ".", "/dev/null"]
    spec = ScriptSpec(command=["bash", "run.sh"], args=args, directory=str(tmp_path))

    def point(text):
        for file in files:
            file.write_text(text)
        inputs = Inputs(tmp_path / "sweep", reads=True)
        for run in ("first run", "second run"):
            inputs.before_run(Sources(spec, {}).data)
            (tmp_path / "out.txt").write_text(run)
            (tmp_path / "new.txt").write_text(text + run)
            inputs.exclude(inputs.changed())
        return inputs.digests()

    before, after = point("old"), point("new")
    assert set(before) == set(after) == {"my config.yaml", "model", "table.csv"}
    assert all(before[name] != after[name] for name in before) and point("old") == before


def test_the_configs_that_a_script_names_are_inputs_and_may_hold_its_address(tmp_path):
    (tmp_path / "conf/net").mkdir(parents=True)
    (tmp_path / "app.py").write_text('@hydra.main(config_path="conf")\ndef main(_): open("sizes.toml")')
    for name in ("conf/app.yaml", "conf/net/lan.yaml", "sizes.toml", "other.yaml"):
        (tmp_path / name).write_text("url: tcp://head:1" if "lan" in name else "")
    sources = Sources(ScriptSpec(path=str(tmp_path / "app.py"), directory=str(tmp_path)), {})
    assert set(sources.data) == {"conf/app.yaml", "conf/net/lan.yaml", "sizes.toml"}
    assert "tcp://head:1" in sources.text


@pytest.mark.parametrize(
    "lines",
    [
        ["workload.command=[torchrun,--nproc_per_node,${n_gpus},w.py]", "workload.per_rank=false"],
        ["workload.command=[python,w.py,torchrun,--nproc_per_node=2]"],
        ["workload.command=[train,--strategy,deepspeed]"],
        ["workload.command=[torchrun,w.py,--num_processes=3]", "workload.per_rank=false"],
        [
            "workload.module=app",
            "workload.metrics=m.json",
            "launcher=slurm",
            "launcher.max_jobs=1",
            "seed=0,1",
        ],
        ["workload.module=app", "workload.metrics=${point_dir}/m.json", "launcher=slurm", "degree=1,2"],
        ["workload.module=app", "workload.metrics=m_${n_gpus}.json", "launcher=slurm", "degree=1,2"],
    ],
)
def test_a_program_with_the_rows_ranks_and_its_own_file_is_planned(lines):
    assert not any(point.skipped for point in plan("workload=script", *lines, "degree=1,2").points)


@pytest.mark.parametrize(
    ("code", "asked", "expected"),
    [
        ("env['RANK']", {}, ("True", None)),
        ("env.get('SLURM_PROCID', 0)", {}, ("True", "3")),
        ("'SLURM_PROCID' in env and env['SLURM_JOB_NODELIST']", {}, ("True", None)),
        ("env.get('SLURM_PROCID') or env['RANK']", {}, ("True", None)),
        ("os.environ['MASTER_PORT'] = '12355'", {}, ("False", None)),
        ("port = os.environ['MASTER_PORT']", {}, ("True", None)),
        ("", {environment.AGENT_STORE: "False"}, ("False", None)),
    ],
)
def test_a_local_program_gets_the_store_and_the_rank_that_its_code_needs(monkeypatch, code, asked, expected):
    monkeypatch.setattr(environment, "INHERITED", {})
    place = {"RANK": 3, "LOCAL_RANK": 3, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4, "GROUP_RANK": 0}
    for name, value in (place | {"GROUP_WORLD_SIZE": 1}).items():
        monkeypatch.setenv(name, str(value))
    env = environment.of_rank(asked, code)
    assert (env[environment.AGENT_STORE], env.get("SLURM_PROCID")) == expected


def test_a_python_that_the_set_up_did_not_choose_is_not_used(monkeypatch, tmp_path):
    (tmp_path / "python3").touch(0o755)
    inherited = {"PATH": f"/opt/cuda/bin:{tmp_path}", environment.PATH_BEFORE_SETUP: str(tmp_path)}
    monkeypatch.setattr(environment, "INHERITED", inherited)
    assert environment.python({"setup": ["module load cuda"]}) == sys.executable
    assert environment.python({"setup": ["conda activate base"]}) == str(tmp_path / "python3")


def test_points_that_name_themselves_still_merge():
    points = plan(
        *PROGRAM, "workload.args=[${point},${point_dir}/a]", "parallel=data,fsdp", "degree=1,2"
    ).points
    assert [point.id for point in points] == ["00-single", "01-data2", "02-fsdp2"]


@pytest.mark.parametrize(
    ("lines", "run"),
    [
        (["parallel=ulysses,tensor,data"], ["ulysses", "tensor", "data"]),
        (["parallel=all", "workload.args=[${n_gpus}]"], ["data"]),
        (["parallel=all", "workload.args=[${parallel.ring}]"], ["ring", "data"]),
        (["parallel=all", "+env.TP=${parallel.tensor}", "workload.implied_axes=[fsdp]"], ["tensor", "fsdp"]),
        (["parallel=ring,tensor", "workload.args=[${parallel.preset},${parallel.cfg}]"], ["ring", "tensor"]),
    ],
)
def test_only_layouts_that_reach_the_program_run(lines, run):
    points = plan(*PROGRAM, *lines, "degree=2").points
    assert [point.labels["parallel"] for point in points if not (point.skipped or point.added)] == run


def test_the_xdit_example_skips_the_axes_that_it_has_no_flag_for(monkeypatch):
    monkeypatch.chdir(ROOT)
    points = plan("workload=xdit", "parallel=all", "n_gpus=2", config_dir=ROOT / "examples/xdit/conf").points
    skipped = {point.labels["parallel"]: point.skipped for point in points if point.skipped}
    assert list(skipped) == ["tensor", "patch", "data", "fsdp"]
    assert "workload.axis_args.tensor" in skipped["tensor"]


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (["workload.command=[true]"], "workload.module and workload.command each name a program"),
        (["workload.module=app/train.py"], "must be a name as for python -m"),
        (["workload.module=null", "workload.path=run.sh"], r"use workload.command=\[bash,run.sh\]"),
        (["workload.objective=rate:max"], "names no column; there are: wall_s"),
        (["workload.objective=wall_s"], "COLUMN:max or COLUMN:min"),
        (["workload.objective=wall_s:min,wall_s:max"], "one value in a sweep"),
        (["workload.reduce=mean"], "last, median"),
        (["workload.skip_steps=-1"], "0 or more"),
        (["workload.implied_axes=[rings]"], "rings"),
        (["workload.module=torch.distributed.run"], "add workload.per_rank=false"),
        (["workload.module=null", "workload.command=[torchrun,w.py]"], "add workload.per_rank=false"),
        (["workload.module=null", "workload.command=[sh,-c,'accelerate launch w.py']"], "per_rank=false"),
        (
            [
                "workload.module=torch.distributed.run",
                "workload.args=[--nproc-per-node,2,w.py]",
                "workload.per_rank=false",
            ],
            "would start 2 ranks in a row or baseline of 1 rank",
        ),
        (["workload.metrics=m.json", "seed=0,1", "launcher=slurm"], "one file for jobs that may run at once"),
        (["workload.metrics=m.json", "seed=0,1", "launcher.side_by_side=true"], "one file for jobs"),
        (["+workload.units.step_s=ms"], "names no column"),
        (["workload.metrics=m.json", "+workload.units.step_s=GB"], "is not a unit of time"),
        (["+workload.patterns.worst_psnr_db=a"], "already use"),
        (["point=a"], "cannot be set"),
        (["+workload.patterns.a=${point}"], "workload.patterns.a: .* resolve only in"),
    ],
)
def test_bad_keys_are_named(lines, said):
    with pytest.raises(BadInput, match=said):
        plan(*PROGRAM[: 1 if "module=" in lines[0] else 2], *lines)


def scored(tmp_path, direction, **rates):
    """A sweep whose rows all take one second."""
    keys = "workload.metrics=m.json", f"workload.objective=rate:{direction}", "parallel=data,fsdp,ring,cfg"
    sweep = MadeUp(tmp_path / "sweep", *PROGRAM, *keys, "degree=2")
    for slug, rate in rates.items():
        own = {"rate": rate, "objective_low": rate - 10, "objective_high": rate + 10} if rate else {}
        sweep.finish(slug, 1, columns={"a": 1, "b": 1, "c": 1} | own)
    return sweep


def test_doubled_throughput_is_not_a_tie(tmp_path):
    sweep = scored(tmp_path, "max", single=1000, data2=1500, fsdp2=2000, ring2=1990, cfg2=None)
    [choice] = (found := contest(sweep, 2)).choices
    assert [row["point"] for row in (choice.row, *choice.ties)] == ["02-fsdp2", "03-ring2"]
    assert not choice.remarks and found.absent == "1 other point cannot win (1 without rate)."
    write_report(sweep.merge())
    pages = [(sweep.path / name).read_text() for name in ("report.html", "report.md")]
    for text in (printed(sweep), *pages):
        assert "rate 2,000 (2.00× one rank" in text and "rate (max)" in text and "ties with one" not in text


def test_a_baseline_without_the_objective_is_no_rival(tmp_path):
    [choice] = contest(scored(tmp_path, "max", single=None, data2=1500), 2).choices
    assert (choice.score, choice.remarks) == ("rate 1,500", [])


def test_an_objective_may_be_minimised(tmp_path):
    [choice] = contest(scored(tmp_path, "min", single=1000, data2=1500, fsdp2=2000), 2).choices
    assert (choice.row["point"], choice.ties, choice.remarks) == (
        "01-data2",
        [],
        ["It is worse than one rank."],
    )


def test_a_programs_rank_learns_of_its_gpu_from_another_process(monkeypatch):
    asked = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: asked.append("here") or True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    monkeypatch.setattr(machine, "bus_id", lambda _: "bus")
    monkeypatch.setattr(machine, "environment", lambda _: {})
    assert machine._survey_in_a_fork("auto", 3) == machine.Hardware(2, "cuda:1", "bus") and not asked


@pytest.mark.gpu
def test_the_process_that_starts_a_program_holds_no_cuda_context(tmp_path):
    (tmp_path / "use.py").write_text("import torch; print('sum', int(torch.ones(3, device='cuda').sum()))")
    grid = {
        "workload": "script",
        "workload.target": "tests.workloads.watched_script.Watched",
        "workload.path": str(tmp_path / "use.py"),
        "+workload.patterns.total": r"sum (\d+)",
        "degree": 2,
    }
    table = run_grids(tmp_path, [grid], {"device": "cuda"}).table
    assert list(table["status"]) == ["ok", "ok"], list(table["reason"])
    assert table[["total", "contexts", "contexts_after_use"]].to_numpy().tolist() == [[3, 0, 1]] * 2
    assert set(table["device"]) == {torch.cuda.get_device_name()} and table["bus_ids"].notna().all()
