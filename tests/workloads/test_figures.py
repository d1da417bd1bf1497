"""How a program's figures are read from its log and its metrics file, and combined into a row's cells."""

import codecs
import json
import tracemalloc

import pandas as pd
import pytest

from results.columns import COLUMNS
from tests.results.made_up import MadeUp
from workloads.base import Wrong
from workloads.script import log, metrics
from workloads.script.columns import metric_column
from workloads.script.errors import ScriptError
from workloads.script.figures import Runs
from workloads.script.quantities import Value
from workloads.script.spec import ScriptSpec

TIME, SIZE, RATE = "latency_s", "peak_memory_bytes", "tokens_per_s"


def spec(**keys):
    return ScriptSpec({"patterns": {}} | keys)


@pytest.fixture
def printed(tmp_path):
    """Returns the cells that patterns find in a run's output."""

    def read(text, patterns, **keys):
        (file := tmp_path / "log").write_text("took 77 s in an earlier run\n")
        run = log.Log(file)
        with file.open("a") as opened:
            opened.write(text)
        found = run.series(spec(patterns=patterns, **keys))
        return {column: series.value().cell for column, series in found.items()}

    return read


@pytest.fixture
def filed(tmp_path):
    """Returns the cells of a run that writes its metrics file, or appends to it."""

    def read(text, mode="w", **keys):
        file = metrics.MetricsFile(tmp_path / "m.json")
        if text is not None:
            with file.path.open(mode) as opened:
                opened.write(text)
        return Runs(spec(**keys)).add([*file.figures(spec(**keys)), {"wall_s": Value(100)}])

    return read


def lines(column, *values):
    return "".join(json.dumps({column: value}) + "\n" for value in values)


@pytest.mark.parametrize(
    ("column", "pattern", "line", "expected"),
    [
        (SIZE, r"peak: (\S+) GB", "peak: 21.50 GB", 21_500_000_000),
        (SIZE, r"peak: (.*)", "peak: 2MiB", 2 * 2**20),
        (SIZE, r"memory: (\S+)", "memory: 47.3GiB(59.81%)", round(47.3 * 2**30)),
        (SIZE, r"memory (\d+)", "memory 20/80 GB", 20e9),
        (SIZE, r"memory: ([\d.]+)", "memory: 47.5GiB(59.81%)", 47.5 * 2**30),
        (SIZE, r"max_mem: (\d+)", "lr: 0.02  max_mem: 5000M", 5000 * 2**20),
        (SIZE, r"size .*: (\d+)", "Maximum resident set size (kbytes): 2048", 2**21),
        (SIZE, r"max allocated: (\S+)", "memory (MB) | allocated: 12.5 | max allocated: 20.5 |", 20_500_000),
        (TIME, r"step (\d+)", "step 110 ms", 0.11),
        (TIME, r"step (.*)", "step 110 ms/step", 0.11),
        (TIME, r"step (\d+)", "step 110 ms: done", 0.11),
        (TIME, r", +([\d.]+)", "[00:04<00:00,  4.00it/s]", 0.25),
        (TIME, r", +([\d.]+)", "[00:04<00:00,  4.00s/it]", 4),
        (TIME, r"\[(\S+)<", "[01:04<00:00,  4.00s/it]", 64),
        (TIME, r"step (\S+)", "step 3 samples", 3),
        (TIME, r"step (\S+)", "step 3 min=2", 3),
        (TIME, r"step (\S+)", "step 3 (min 2, max 4)", 3),
        (TIME, r"step (.*)", "step 3 ages", "3 ages"),
        (TIME, r"\(ms\): (\S+)", "elapsed time per iteration (ms): 2.5 | loss: 3", 0.0025),
        (TIME, r"time \[ms\]=(\S+)", "time [ms]=2.5", 0.0025),
        (TIME, r"step_ms=(\S+)", "step_ms=2.5 loss=3", 0.0025),
        (TIME, r"in ms: (\S+)", "time in ms: 2.5", 0.0025),
        (TIME, r"ms/batch +(\S+)", "lr 5.00 | ms/batch  2.50 | loss 5.1", 0.0025),
        (TIME, r"step: (\S+)", "time (ms) per step: 2.5", 0.0025),
        (TIME, r"p50=(\S+)", "step 3 latency_ms_p50=2.5", 0.0025),
        (TIME, r"Ms=(\S+)", "timeMs=2.5", 0.0025),
        (TIME, r"max (\S+)", "latency (ms): mean 2, max 2.5", 0.0025),
        (TIME, r"total: (\S+)", "data (ms): 5 total: 2.5", 2.5),
        (TIME, r"total: (\S+)", "data_ms=5 total: 2.5", 2.5),
        (TIME, r"total: (\S+)", "data 5 ms/step total: 2.5", 2.5),
        (TIME, r"took (\S+)", "took 2.5 ± 0.1 ms", 0.0025),
        (TIME, r"took (\S+)", "took 1 250 ms", "1"),
        (TIME, r"took (\S+)", "took 5 samples/s", "5"),
        (RATE, r"at (\S+)", "at 1.5 M tokens/s", 1.5e6),
        (TIME, r"time_min=(\S+)", "time_min=2.5", 2.5),
        (TIME, r"total (\S+)", "data 5 ms total 0.3", 0.3),
        (TIME, r"\(s\): (\S+)", "time (s): 2.5 ms", "2.5"),
        (TIME, r"time (\S+)", "time 2.50ms, mfu 3%", 0.0025),
        (TIME, r"took (\S+)", "took 0.1 (ms)", 1e-4),
        (TIME, r"took (\S+)", "took 1 min 30 s", 90),
        (TIME, r"took (.*)", "took 1 minute and 30.5 seconds.", 90.5),
        (TIME, r"(\d+) s$", "took 1 h 1 min 30 s", 3690),
        (TIME, r"real\s+(\S+)", "real\t1m30.500s", 90.5),
        (TIME, r"= (\S+)", "train_runtime = 0:01:30.50", 90.5),
        (TIME, r"took (.*)", "took 1 day, 0:00:05", 86_405),
        (TIME, r"took (\d+)", "took 2 s, 20 ms of it for data", 2),
        (TIME, r"took (\d+)", "took 1 min 30", "1 min 30"),
        (TIME, r"took (\d+)", "took 0,5 s", "0,5"),
        (TIME, r"took ([\d.]+)", "took 1.5e-3 s", 0.0015),
        (TIME, r"took (\d+)", "took 1,250 ms", 1.25),
        (TIME, r"step \d+:(\S+)", "step 10:25.5", 25.5),
        (TIME, r"time: (\S+)", "time: 2.5 D(x): 0.3", 2.5),
        (TIME, r"time: (\S+)", "time: 2.5 H 512 W 512", 2.5),
        (TIME, r"took (\S+)", "MS MARCO eval took 2.5", 2.5),
        (TIME, r"elapsed: (\S+)", "model=ms-marco elapsed: 2.5", 2.5),
        (TIME, r"MS=(\S+)", "LATENCY_MS=2.5", 0.0025),
        (TIME, r"avg (\S+)", "avg 0.5 min 0.4 max 0.6", 0.5),
        (TIME, r"p99: (\S+)", "Latency (ms) p50: 2.5 p99: 3.5", 0.0035),
        (TIME, r"median=(\S+)", "latency_ms: mean=2.5, median=2.4", 0.0024),
        (RATE, r"at (\d+)", "at 120 images / min", 2),
        (RATE, r"at (\S+)", "at 12.5 ktok/s", 12_500),
        ("step_ms", r"step (\d+)", "step 110 ms", 110),
        ("step_ms", r"step (\S+)", "step 1.2 s", 1200),
        (RATE, r"rate (\d+)", "rate 110 ms 4", 110),
        (RATE, r"tps: (\S+)", "tps: 12,480  mfu: 3%", 12_480),
        (RATE, r"tps: (\d+),", "tps: 12,480, mfu: 3%", 12_480),
        (RATE, r"(\d+) tok/s", "at 12,480 tok/s", 12_480),
        (RATE, r"at (.*)", "at 12.5k tok/s", 12_500),
        (RATE, r"at (\d+)", "at 120 tokens/min", 2),
        (RATE, r", +([\d.]+)", "[00:04<00:00,  4.00s/it]", 0.25),
        ("tps", r"tps: (\d+)", "tps: 12,480", 12_480),
        ("tps", r"tps: (\d+)", "tps: 12,48", "12,48"),
        ("tps", r"^\d+,(\d+),\d+", "1,250,300", 250),
        ("size", r"(\d+)M parameters", "350M parameters", 350),
        ("loss", r"'loss': (\S+)", "{'loss': '0.5', 'epoch': '1'}", 0.5),
        ("mfu", r"mfu: (\S+)", "mfu: 41.2%", 41.2),
        ("card", r"on (\w+)", "on h100", "h100"),
        ("day", r"on (\S+)", "on 2024-01-02", "2024-01-02"),
    ],
)
def test_a_figure_is_read_whole_in_its_unit_or_stays_text(printed, column, pattern, line, expected):
    cell = printed(line, {column: pattern})[column]
    assert cell.startswith(expected) if isinstance(expected, str) else cell == pytest.approx(expected)


def test_a_given_unit_is_for_bare_numbers_only(printed, filed):
    units = {TIME: "ms", "train": {"memory": "KiB"}}
    assert printed("took 250", {TIME: r"took (\d+)"}, units=units) == {TIME: 0.25}
    assert printed("took 2 s", {TIME: r"took (\d+)"}, units=units) == {TIME: 2}
    cells = filed('{"latency_s": 250, "train": {"memory": 2}}', units=units)
    assert (cells[TIME], cells["train.memory"]) == (0.25, 2048)


def test_steps_give_their_last_value_or_their_median_and_their_largest_peak(printed):
    text = "\r".join(f"step {ms} ms, {ms} MB, on cpu" for ms in (900, 100, 110, 500)) + "\ntotal 7"
    patterns = {TIME: r"^step (\d+)", SIZE: r"(\d+) MB", "on": r"on (\w+)", "total": r"total (\d+)"}
    assert list(printed(text, patterns).values()) == [0.5, 900e6, "cpu", 7]
    assert list(printed(text, patterns, reduce="median").values()) == [0.11, 900e6, "cpu", 7]
    assert printed(text, patterns, reduce="median", skip_steps=2)[TIME] == pytest.approx(0.305)
    with pytest.raises(ScriptError, match="skip_steps=4 leaves none of latency_s's 4 values"):
        printed(text, patterns, reduce="median", skip_steps=4)


def test_a_long_log_is_streamed_and_each_match_counts_once(tmp_path):
    (file := tmp_path / "log").touch()
    run = log.Log(file)
    file.write_text("".join(f"result\n{'x' * 9000}\ntook {step} s\n" for step in range(3001)))
    keys = spec(patterns={TIME: r"^result\n.*\ntook (\d+)"}, reduce="median", skip_steps=0)
    tracemalloc.start()
    series = run.series(keys)[TIME]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (series.count, series.value().cell) == (3001, 1500)
    assert peak < file.stat().st_size / 3 and run.tail().endswith("took 3000 s\n")


@pytest.mark.parametrize(
    "text",
    [
        '{\n "a": [9, 1, 3],\n "b": {"c": true}, "speedup": 5, "latency_s": "2 ms", "none": null\n}',
        '{"a": 9}\n{"a": 1, "b": {"c": true}}\n{"a": 3, "speedup": 5, "latency_s": 0.002}\n',
        '[{"a": 9}, {"a": 1}, {"a": null}, {"a": 3, "b": {"c": true}, "speedup": 5, "latency_s": 2e-3}]',
    ],
)
@pytest.mark.parametrize("mark", ["", codecs.BOM_UTF8.decode()])
def test_a_metrics_file_is_json_or_json_lines(filed, text, mark):
    expected = {"a": 2, "b.c": True, "program_speedup": 5, TIME: 0.002, "wall_s": 100}
    assert filed(mark + text, reduce="median") == expected


def test_a_list_of_objects_holds_one_for_each_step(filed):
    history = [{"loss": 2.0, "step": 1}, {"loss": 0.5, "step": 2}, {"train_runtime": 3.5, "step": 2}]
    cells = filed(json.dumps({"best_metric": None, "log_history": history}))
    assert (cells["log_history.loss"], cells["log_history.train_runtime"]) == (0.5, 3.5)


def test_the_ranks_that_a_metrics_file_names_each_count(filed):
    records = [{"rank": 1, TIME: 9}, {"rank": 1, TIME: 0.9, "loss": 2}, {"rank": 0, TIME: 0.3, "loss": 1}]
    cells = filed(json.dumps(records))
    assert (cells[TIME], cells["loss"]) == (0.9, 1)


def test_a_metrics_file_gives_plain_text(filed):
    assert filed(r'{"\u001b[2Ja": "b\u0007\ud800"}')["a"] == "b?"


@pytest.mark.parametrize("reduce", ["last", "median"])
def test_last_losses_of_null_are_as_nan(filed, reduce):
    text = pd.DataFrame({"loss": [2, 0.5, float("nan"), float("nan")]}).to_json(orient="records", lines=True)
    with pytest.raises(ScriptError, match="names loss, which is 'nan'"):
        filed(text, objective="loss:min", reduce=reduce)
    with pytest.raises(Wrong, match="loss=nan"):
        filed(text, reduce=reduce)


def test_only_what_a_run_wrote_is_read(filed, tmp_path):
    median = {"reduce": "median", "skip_steps": 0}
    six = lines("a", *[50] * 6)
    assert filed(six, **median)["a"] == 50
    with pytest.raises(ScriptError, match="left from an earlier run"):
        filed(None)
    assert filed(six, **median)["a"] == 50
    assert filed(six + lines("a", 20, 20), **median)["a"] == 50
    assert filed(lines("a", 1, 3), "a", **median)["a"] == 2
    assert len(pd.read_json(tmp_path / "m.json", lines=True)) == 10


def test_two_runs_at_once_cannot_share_a_metrics_file(tmp_path):
    with metrics.claimed(tmp_path / "m"), pytest.raises(ScriptError, match="in use by another sweep"):
        metrics.claimed(tmp_path / "m").__enter__()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (None, "was not written"),
        ('{"a": 1}\n{"a', "cut short"),
        ("", "no figures"),
        ("3", "must hold objects"),
    ],
)
def test_a_bad_metrics_file_is_named(filed, text, reason):
    with pytest.raises(ScriptError, match=rf"m\.json .*{reason}"):
        filed(text)


def test_every_column_of_ours_is_kept_from_a_metrics_file(tmp_path):
    sweep = MadeUp(tmp_path / "sweep", "workload=script", "workload.module=app", "degree=2")
    sweep.finish("single", 1)
    ours = {*sweep.merge().results().columns, *COLUMNS}
    kept = {name for name in ours if metric_column(name) != f"program_{name}"}
    assert kept == {TIME, SIZE, "samples_per_s", "tflops"}


@pytest.mark.parametrize("reduce", ["last", "median"])
def test_ordinary_metrics_do_not_make_a_run_wrong(filed, reduce):
    assert filed(lines("val_loss", *[0.5, None, None, None] * 2, 0.5, None), reduce=reduce)["val_loss"] == 0.5
    assert filed(lines("val_loss", *[float("inf")] * 3, 0.5), reduce=reduce)["val_loss"] == 0.5
    settings = {"is_success": False, "correct": False, "config": {"max_loss": float("inf")}}
    assert filed(json.dumps(settings), reduce=reduce)["correct"] is False


@pytest.mark.parametrize("reduce", ["last", "median"])
def test_one_failed_check_or_a_loss_that_stops_coming_makes_it_wrong(filed, reduce):
    for text in (lines("passed", True, False, True), lines("val_loss", 0.5, None, 0.4, None, None, None)):
        with pytest.raises(Wrong):
            filed(text, reduce=reduce)


def repeated(column, *cells):
    runs = Runs(spec())
    for cell in cells:
        runs.add([{"wall_s": Value(1)}, {} if cell is None else {column: Value(cell)}])
    return runs.over_repeats(len(cells)).get(column), runs.withheld.get(column)


@pytest.mark.parametrize(
    ("column", "cells"), [("train.loss", (0.5, "nan", 0.5)), ("passed", (True, False, True))]
)
def test_one_repeat_that_diverges_or_fails_its_check_makes_the_row_wrong(column, cells):
    with pytest.raises(Wrong, match=f"{column}={cells[1]} in run 2"):
        repeated(column, *cells)


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        ("norm", (1, 9, 2), (2, None)),
        ("best_loss", ("inf", "inf"), ("inf", None)),
        ("date", ("May", "June"), ("June", None)),
        ("norm", (1, "inf", 1), (None, "its repeats gave 1, inf, 1")),
        ("fits", (True, False, True), (None, "its repeats gave True, False, True")),
        ("norm", (1, None, 1), (None, "only 2 of 3 repeats gave it")),
        (
            "step_s",
            ("0,5",),
            (None, "workload.metrics gives step_s as '0,5', which is not a number in a known unit"),
        ),
    ],
)
def test_a_figure_covers_all_repeats_or_is_withheld(column, cells, expected):
    assert repeated(column, *cells) == expected


def test_wall_time_does_not_stand_in_for_one_repeats_latency():
    with pytest.raises(ScriptError, match="only 2 of 3 repeats gave it"):
        repeated(TIME, 0.1, None, 0.1)
