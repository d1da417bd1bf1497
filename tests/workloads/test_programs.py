"""Modules, commands, metrics and objectives. The points that need ranks are in test_script.py's sweep."""

import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from results.report.page import write_report
from tests.results.analysis.test_verdict import contest, printed
from tests.results.made_up import MadeUp
from tests.support import ROOT, plan, run_grids
from workloads.base import Wrong
from workloads.runtime import machine
from workloads.script import figures, output, sources
from workloads.script.errors import ScriptError, failure
from workloads.script.spec import ScriptSpec
from workloads.spec import BadInput

PROGRAM = "workload=script", "workload.module=app"


def kept(series, **keys):
    return {name: value.cell for name, value in figures.reduced(series, ScriptSpec(keys)).items()}


@pytest.mark.parametrize(
    ("column", "pattern", "log", "expected"),
    [
        ("peak_memory_bytes", r"peak: (\S+) GB", "peak: 21.50 GB", 21_500_000_000),
        ("peak_memory_bytes", r"peak: (.*)", "peak: 2MiB", 2 * 2**20),
        ("latency_s", r"step (\d+)", "step 110 ms", 0.11),
        ("latency_s", r"step (.*)", "step 110 ms/step", 0.11),
        ("latency_s", r", +([\d.]+)", "[00:04<00:00,  4.00it/s]", 0.25),
        ("latency_s", r", +([\d.]+)", "[00:04<00:00,  4.00s/it]", 4),
        ("latency_s", r"step (\S+)", "step 3 samples", 3),
        ("latency_s", r"step (\S+)", "step 3 min=2", 3),
        ("latency_s", r"step (.*)", "step 3 weeks", "3 weeks"),
        ("step_ms", r"step (\d+)", "step 110 ms", 110),
        ("tokens_per_s", r"rate (\d+)", "rate 110 ms 4", 110),
    ],
)
def test_units_are_read(column, pattern, log, expected):
    assert kept(figures.in_log({column: pattern}, log)) == {column: pytest.approx(expected)}


def test_steps_give_their_last_value_or_their_median():
    log = "\n".join(f"step {ms} ms, {ms} MB, on cpu" for ms in (900, 100, 110, 500)) + "\ntotal 7"
    patterns = {"latency_s": r"step (\d+)", "peak_memory_bytes": r"(\d+) MB", "on": r"on (\w+)"}
    series = figures.in_log(patterns | {"total": r"total (\d+)"}, log)
    assert list(kept(series).values()) == [0.5, 500e6, "cpu", 7]
    assert list(kept(series, reduce="median").values()) == [0.11, 900e6, "cpu", 7]
    assert kept(series, reduce="median", skip_steps=2)["latency_s"] == pytest.approx(0.305)
    with pytest.raises(ScriptError, match="skip_steps=4 leaves none of latency_s's 4 values"):
        kept(series, reduce="median", skip_steps=4)


@pytest.mark.parametrize(
    "text",
    [
        '{\n "a": [9, 1, 3],\n "b": {"c": true}, "speedup": 5, "latency_s": "2 ms", "none": null\n}',
        '{"a": 9}\n{"a": 1, "b": {"c": true}}\n{"a": 3, "speedup": 5, "latency_s": 0.002}\n',
        '[{"a": 9}, {"a": 1}, {"a": 3, "b": {"c": true}, "speedup": 5, "latency_s": 2e-3}]',
    ],
)
def test_a_metrics_file_is_json_or_json_lines(tmp_path, text):
    metrics = figures.MetricsFile(tmp_path / "m")
    metrics.path.write_text(text)
    expected = {"a": 2, "b.c": True, "program_speedup": 5, "latency_s": 0.002}
    assert kept(metrics.series(), reduce="median") == expected


def test_a_metrics_file_gives_plain_text(tmp_path):
    metrics = figures.MetricsFile(tmp_path / "m")
    metrics.path.write_text(r'{"\u001b[2Ja": "b\u0007\ud800"}')
    assert kept(metrics.series()) == {"a": "b?"}


def test_only_what_a_run_wrote_is_read(tmp_path):
    (file := tmp_path / "m").write_text('{"a": 1, "old": 1}\n')
    os.utime(file, (0, 0))
    metrics = figures.MetricsFile(file)
    with pytest.raises(ScriptError, match="left from an earlier run"):
        metrics.series()
    file.write_text('{"a": 1, "old": 1}\n')
    assert kept(metrics.series()) == {"a": 1, "old": 1}
    file.write_text('{"a": 1, "old": 1}\n{"a": 2}\n')
    assert kept(metrics.series()) == {"a": 2}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "was not written"),
        ('{"a": 1}\n{"a', "cut short"),
        ("", "no figures"),
        ("3", "must hold objects"),
    ],
)
def test_a_bad_metrics_file_is_named(tmp_path, text, said):
    metrics = figures.MetricsFile(tmp_path / "m.json")
    if text is not None:
        metrics.path.write_text(text)
    with pytest.raises(ScriptError, match=rf"m\.json .*{said}"):
        metrics.series()


def test_a_saved_output_is_judged_by_its_dtypes_and_must_be_whole_and_finite(tmp_path):
    file = tmp_path / "output.safetensors"
    assert output.tolerances(file, None) == {}
    save_file({"a": torch.ones(2), "b": torch.ones(2).bfloat16()}, file)
    assert output.tolerances(file, None) == {"a": 1e-4, "b": 0.1}
    assert output.tolerances(file, 0) == {"a": 0, "b": 0}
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
    for slug, values in (("single", baseline), ("ulysses2", ours)):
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
    before = sources.of_program(spec, env)
    for file in [*tmp_path.glob("*/*")]:
        file.write_bytes(file.read_bytes() + b"\n")
    after = sources.of_program(spec, env)
    assert set(before) == {name for name in before if before[name] != after[name]} == expected


def test_a_launchers_own_error_does_not_hide_its_ranks():
    log = (
        "[rank1]: torch.OutOfMemoryError: CUDA out of memory\n"
        + "  frame\n" * 60
        + "errors.ChildFailedError: "
    )
    assert isinstance(failure(1, log), MemoryError)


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
    assert not choice.remarks and found.absent == "left out: 1 without rate"
    write_report(sweep.merge())
    pages = [(sweep.path / name).read_text() for name in ("report.html", "report.md")]
    for text in (printed(sweep), *pages):
        assert "rate 2,000 (2.00× one rank" in text and "rate (max)" in text and "tie with one" not in text


def test_a_baseline_without_the_objective_is_no_rival(tmp_path):
    [choice] = contest(scored(tmp_path, "max", single=None, data2=1500), 2).choices
    assert (choice.score, choice.remarks) == ("rate 1,500", [])


def test_an_objective_may_be_minimised(tmp_path):
    [choice] = contest(scored(tmp_path, "min", single=1000, data2=1500, fsdp2=2000), 2).choices
    assert (choice.row["point"], choice.ties, choice.remarks) == ("01-data2", [], ["worse than one rank"])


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
