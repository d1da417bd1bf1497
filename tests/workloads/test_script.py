import json
import os
import shutil
import socket
import subprocess
import sys

import pandas as pd
import psutil
import pytest

from launcher.cli import main
from results.display import columns
from results.store.folder import SweepFolder
from results.tables.merge import Merge
from tests.support import ROOT, launcher, long, plan, run_grids
from workloads.spec import BadInput

CASE = "workload.vars.case"
TEXT = "a b; $(touch x) 'é' *"

# It does what its first argument says. Only `sum` imports torch, which takes seconds.
SCRIPT = """
import json, os, struct, subprocess, sys, time
import neighbour

mode, rank, size = sys.argv[1], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
if mode == "sum":
    import torch, torch.distributed as dist
    dist.init_process_group("gloo", os.environ.get("ADDRESS"), rank=rank, world_size=size)
    total = torch.tensor(rank + 1)
    time.sleep(0.3 * rank)
    print("took", (0.9, 0.3)[rank], "s, peak", (70, 20)[rank], "GB")
    dist.all_reduce(total)
    if rank == size - 1:
        print("norm nan")
        print("total", int(total), "of", sys.argv[2], file=sys.stderr)
    dist.destroy_process_group()  # or gloo's threads may abort the process as it exits
elif mode == "env":
    with open(f"{sys.argv[2]}-{size}-{rank}.json", "w") as file:
        json.dump({"env": dict(os.environ), "argv": sys.argv[3:]}, file)
elif mode == "time":
    print("took 99 s, warming up")
    print(f"took \\x1b[1m{(8 + rank) / size}\\x1b[0m s on cpu, peak {1000 + rank} MB")
elif mode == "hang":
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    print("pids", os.getpid(), child.pid)
    time.sleep(600)
elif mode == "daemon":
    if os.fork() == 0:
        os.setsid()
        with open(sys.argv[2], "w") as file:
            print(subprocess.Popen(["sleep", "600"]).pid, file=file)
        os._exit(0)
    os.wait()
elif mode == "save":
    subprocess.Popen(["sh", "-c", 'sleep 1; echo saved > "$0"', sys.argv[2]])
elif mode == "ids":
    header = json.dumps({"ids": {"dtype": "I64", "shape": [4096], "data_offsets": [0, 32768]}}).encode()
    ids = [50_000 + 300 * (size - 1), *[50_000] * 4095]
    with open(sys.argv[2], "wb") if rank == 0 else open(os.devnull, "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header + struct.pack("<4096q", *ids))
elif mode == "edit":
    print("took", open(sys.argv[2]).read(), "s")
    subprocess.run(["cp", sys.argv[2], sys.argv[3]])
elif mode == "peers":
    for step in ("9", "0.9") if rank == 0 else ("0.3",):
        time.sleep(0.3 + rank)
        print("took", step, "s, peak", 70 - 50 * rank, "GB, rank", rank)
elif mode == "look":
    print("daemon", "alive" if os.path.exists(f"/proc/{int(open(sys.argv[2]).read())}") else "gone")
elif mode == "stop" and not os.path.exists(sys.argv[2]):
    open(sys.argv[2], "w").close()
    subprocess.run(f"kill -s STOP {os.getpid()}; sleep 1.5; kill -s CONT {os.getpid()}", shell=True)
    print("run frozen")
elif mode == "stop":
    print("run free")
elif mode == "noise":
    sys.exit("ValueError: \\x1b[2J\\x1b]0;title\\x07a\\x00b\\x1b\\x9b")
elif mode == "signal":
    os.kill(os.getpid(), 40)
elif mode == "full":
    raise MemoryError
elif mode == "raise" and size > 1:
    time.sleep(600 * (1 - rank))
    raise ValueError("no such shard")
"""

# Twice the ranks are twice as fast. It saves two bfloat16 ones by hand, which needs no torch.
MODULE = """
import json, os, struct, sys
from .rate import RATE

size, (folder, point) = int(os.environ["WORLD_SIZE"]), sys.argv[1:]
if os.environ["RANK"] == "0":
    with open(f"{folder}/metrics.jsonl", "a") as file:
        for rate in (1, RATE * size - 1, RATE * size + 1):
            print(json.dumps({"tokens_per_s": rate, "seen": point, "peak_memory_bytes": 21.5}), file=file)
    header = json.dumps({"x": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}).encode()
    with open(f"{folder}/output.safetensors", "xb") as file:
        file.write(struct.pack("<Q", len(header)) + header + struct.pack("<2H", 0x3F80, 0x3F80))
"""
WRAPPER = 'echo "step 110 of $WORLD_SIZE in $OUT: $1"'
# Whatever the row, it starts two workers.
TWO = "for RANK in 0 1; do RANK=$RANK WORLD_SIZE=2 python train.py peers & done; wait"


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my scripts")
    (folder / "neighbour.py").touch()
    (folder / "train.py").write_text(SCRIPT)
    (folder / "app").mkdir()
    files = {"app/train.py": MODULE, "app/rate.py": "RATE = 1000", "run.sh": WRAPPER, "two.sh": TWO}
    files["nested.sh"] = "exec -a torchrun sleep 1"  # the real one takes seconds to import torch
    for name, text in (files | {"tee.sh": "bash two.sh | tee tee.log", "size.txt": "2"}).items():
        (folder / name).write_text(text)
    return folder / "train.py"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, script, long_run):
    def grid(case, *args, degree=1, **patterns):
        keys = {f"+workload.patterns.{name}": pattern for name, pattern in patterns.items()}
        return {f"+{CASE}": case, "workload.args": [list(args)], "degree": degree} | keys

    timed = {"latency_s": r"took (\S+) s", "place": r"on (\w+)", "peak_memory_bytes": r"peak (\d+)"}
    summed = {"total": r"total (\d+)", "degree_seen": r"of (\d+)$", "norm": r"norm (\S+)"}
    elsewhere = {"workload.path": [None], "workload.directory": str(script.parent)}
    torchrun = {"workload.command": [["torchrun", "train.py"]], "workload.per_rank": False}
    wrapper = {"workload.command": [["bash", "run.sh"]], "+env.OUT": "${point_dir}"}
    peers = {"latency_s": r"^took (\S+)", "peak_memory_bytes": r"peak (\d+)"}
    two = elsewhere | {"workload.command": [["bash", "two.sh"]]}
    tee = elsewhere | {"workload.command": [["bash", "tee.sh"]], "workload.per_rank": False}
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"+env.ADDRESS": f"tcp://127.0.0.1:{free.getsockname()[1]}"}
    in_ms = {"+workload.units.latency_s": "ms"}
    ids = grid("ids", "ids", "${point_dir}/output.safetensors", degree=2) | {"workload.tolerance": 0.01}
    grids = [
        grid("sum", "sum", "${parallel.ulysses}", degree=2, **summed) | address,  # first, to be shown
        grid("bash", TEXT, latency_s=r"step (\d+)", out=r"of 1 in (.*)") | elsewhere | wrapper | in_ms,
        grid("no unit", TEXT, latency_s=r"step (\d+)") | elsewhere | wrapper,
        grid("two", degree=2, rank=r"rank (\d)", **peers) | two | {"workload.per_rank": False},
        grid("save", "save", str(script.parent / "saved")),
        ids,
        grid("absent") | elsewhere | {"workload.command": [["./absent"]]},
        grid("env", "env", str(script.parent / "ours"), TEXT, 3, "True", "1.10", "${profile}", degree=2),
        grid("time", "time", degree=2, **timed) | {"repeats": 2},
        grid("daemon", "daemon", str(script.parent / "daemon")) | {"workload.background_timeout": 0.2},
        grid("look", "look", str(script.parent / "daemon"), daemon=r"daemon (\w+)"),
        grid("stop", "stop", str(script.parent / "stopped"), run=r"run (\w+)"),
        grid("hang", "hang") | {"timeout": 5},  # after a sound point, so that no ranks start meanwhile
        grid("noise", "noise"),
        grid("signal", "signal"),
        grid("unmatched", "time", loss=r"loss (\S+)"),
        grid("not a number", "time", latency_s=r"on (\w+)"),
        grid("full", "full"),
        grid("raise", "raise", degree=2),
    ]
    if long_run:
        grids += [
            grid("torchrun", "sum", "${n_gpus}", degree=2, **summed, **peers) | elsewhere | torchrun,
            grid("two each", degree=2) | two,
            grid("nested", degree=2) | elsewhere | {"workload.command": [["bash", "nested.sh"]]},
            grid("tee", degree=2, **peers) | tee,
        ]
    common = {"workload": "script", "workload.path": str(script), "device": "cpu", "+env.MINE": "yes"}
    return run_grids(tmp_path_factory.mktemp("script"), grids, common, env=os.environ)


def test_the_script_meets_at_its_own_tcp_address_and_gives_the_baseline_its_own_arguments(sweep):
    rows = sweep.rows({CASE: "sum"})
    assert list(rows["status"]) == ["ok", "ok"], list(rows["reason"])
    assert rows[["n_gpus", "degree_seen", "total"]].to_numpy().tolist() == [[1, 1, 1], [2, 2, 3]]


@pytest.mark.long
def test_torchrun_is_started_once_and_starts_the_ranks(sweep):
    rows = sweep.rows({CASE: "torchrun"})
    assert list(rows["status"]) == ["ok", "ok"], list(rows["reason"])
    assert list(rows["total"]) == [1, 3]
    assert rows[["latency_s", "peak_memory_bytes"]].to_numpy().tolist() == [[0.9, 70e9]] * 2
    assert "total" not in (sweep.path / "points" / rows["point"].iloc[1] / "rank1.log").read_text()


def test_ranks_that_share_a_log_each_give_their_own_last_figures(sweep):
    row = sweep.row({CASE: "two"}, n_gpus=2)
    assert row[["status", "latency_s", "peak_memory_bytes", "rank"]].tolist() == ["ok", 0.9, 70e9, 0]


def test_a_bash_wrapper_runs_and_its_bare_number_takes_the_given_unit(sweep):
    row = sweep.row({CASE: "bash"})
    assert row["out"] == f"{sweep.path}/points/{row['point']}: {TEXT}"
    assert row["status"] == "ok" and row["latency_s"] == pytest.approx(0.11)


def test_a_checkpoint_that_is_written_in_the_background_is_waited_for_untimed(sweep, script):
    row = sweep.row({CASE: "save"})
    assert (script.parent / "saved").exists() and row["wall_s"] < 1 and "killed" not in row["reason"]
    assert "after the program had ended: sleep 600" in sweep.row({CASE: "daemon"})["reason"]


@pytest.mark.long
def test_no_speedup_is_given_across_an_edit_of_an_input(script, tmp_path):
    size, copy = script.parent / "size.txt", tmp_path / "copy.txt"
    lines = ["workload=script", f"workload.path='{script}'", f"workload.args=[edit,'{size}',{copy}]"]
    lines += ["+workload.patterns.latency_s='took (.*)'", "device=cpu", f"out={tmp_path}/sweep"]
    copy.touch()
    assert main([*lines, "degree=1"]) == 0
    size.write_text("0.1")
    assert main([*lines, "degree=2", "append=true"]) == 0
    row = Merge(SweepFolder(tmp_path / "sweep")).rows["01-data2"]
    assert row.get("speedup") is None and row["reason"].endswith(f"another version of {size}")


def test_a_module_is_checked_and_ranked_by_its_metrics_in_a_folder_that_has_moved(script, tmp_path):
    keys = [
        "module=app.train",
        f"directory='{script.parent}'",
        "args=[${point_dir},${point}]",
        "reduce=median",
    ]
    keys += ["metrics=${point_dir}/metrics.jsonl", "objective=tokens_per_s:max"]
    lines = ["workload=script", *(f"workload.{key}" for key in keys), "device=cpu", "degree=2", "repeats=2"]
    assert main([*lines, f"out={tmp_path}/planned", "dry_run=true"]) == 0
    moved = shutil.move(tmp_path / "planned", tmp_path / "moved")
    assert "00-single has tokens_per_s 1,000" in launcher("resume", moved).stdout
    merge = Merge(SweepFolder(moved))
    row = merge.rows["01-data2"]
    assert (row["tokens_per_s"], row["objective_low"], row["seen"]) == (2000, 2000, "01-data2")
    assert row["checked"] and row["rel_error"] == 0
    assert row["peak_memory_bytes"] is None and "peak_memory_bytes is withheld" in row["reason"]
    assert "app/rate.py" in merge.states["01-data2"].code


def test_the_environment_is_torchruns(sweep, script):
    assert sweep.row({CASE: "env"}, n_gpus=2)["status"] == "ok"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--standalone"]
    command = [*torchrun, "--local-addr=127.0.0.1", script, "env", script.parent / "theirs"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"MINE": "yes"}, check=True, capture_output=True)
    ours, theirs = (json.loads((script.parent / f"{who}-2-1.json").read_text()) for who in ("ours", "theirs"))
    assert ours["argv"] == [TEXT, "3", "True", "1.10", "false"]
    differ = {name for name, _ in ours["env"].items() ^ theirs["env"].items()}
    a_runs_own = {"MASTER_PORT", "ROLE_NAME", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}
    assert differ <= a_runs_own | {"PYTEST_CURRENT_TEST", "TORCHELASTIC_SIGNALS_TO_HANDLE"}  # not for scripts
    assert a_runs_own <= ours["env"].keys()


def test_patterns_fill_columns_and_the_latency(sweep):
    row = sweep.row({CASE: "time"}, n_gpus=2)
    assert (row["latency_s"], row["latency_source"], row["repeats"]) == (4.5, "pattern", 2)
    assert (row["place"], row["peak_memory_bytes"]) == ("cpu", 1001e6)
    assert row["shared"] or row["speedup"] == pytest.approx(8 / 4.5)


def test_arguments_reach_the_script_as_they_were_typed(script):
    typed = "workload.args=[True,1.10, 1e3,1_000,'a,1.0,b',-n${n_gpus}],[2.50]"
    points = plan("workload=script", f"workload.path='{script}'", typed).points
    arguments = [point.config["workload"]["args"] for point in points]
    assert arguments == [["True", "1.10", "1e3", "1_000", "a,1.0,b", "-n1"], ["2.50"]]


def test_a_captured_nan_is_shown(sweep):
    shown = [row["norm"] for row in columns.table(Merge(SweepFolder(sweep.path))) if row[CASE] == "sum"]
    assert shown == ["nan", "nan"]


def test_without_a_pattern_the_latency_is_wall_time_and_nothing_else_is_claimed(sweep):
    row = sweep.row({CASE: "env"}, n_gpus=2)
    assert row["latency_source"] == "wall time" and row["latency_s"] == row["wall_s"]
    assert not row["checked"] and "unchecked" in row["reason"]
    assert pd.isna(row["sent_bytes"]) and pd.isna(row["peak_memory_bytes"])


@pytest.mark.parametrize(
    ("case", "n_gpus", "status", "said"),
    [
        ("unmatched", 1, "failed", "workload.patterns.loss matched no"),
        ("not a number", 1, "failed", "'cpu', which is not a number"),
        ("no unit", 1, "failed", "matched 110 with no unit, and the whole run took"),
        ("two", 1, "failed", "the program ran 2 ranks, but this row has 1"),
        long(
            "two each",
            1,
            "failed",
            "the program ran 2 ranks, but this row has 1; set workload.per_rank=false",
        ),
        long("two each", 2, "failed", "the program ran 4 ranks, but this row has 2"),
        long("nested", 2, "failed", "the program ran torchrun on every rank"),
        long("tee", 2, "failed", "passes through another process, such as tee"),
        ("ids", 2, "wrong", "ids"),
        ("absent", 1, "failed", "./absent cannot be started: No such file"),
        ("full", 1, "oom", "MemoryError"),
        ("noise", 1, "failed", "ValueError: ab"),
        ("signal", 1, "failed", "the script was killed by signal 40"),
        (
            "raise",
            2,
            "failed",
            "rank 1: ScriptError: the script exited with code 1: ValueError: no such shard",
        ),
    ],
)
def test_failures_name_their_cause(sweep, case, n_gpus, status, said):
    row = sweep.row({CASE: case}, n_gpus=n_gpus)
    assert row["status"] == status and said in row["reason"]


def test_a_script_that_hangs_is_ended_with_its_children(sweep):
    row = sweep.row({CASE: "hang"})
    assert row["status"] == "timeout"
    log = (sweep.path / "points" / row["point"] / "rank0.log").read_text()
    for pid in map(int, log.partition("pids ")[2].split()[:2]):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    assert "pids " in log


def test_a_daemon_has_ended_before_the_next_point(sweep):
    assert sweep.row({CASE: "look"})["daemon"] == "gone"


def test_a_script_that_was_stopped_is_run_again(sweep):
    assert sweep.row({CASE: "stop"})["run"] == "free"


def test_control_characters_stay_in_the_log(sweep):
    assert main(["report", str(sweep.path)]) == 0
    files = [(sweep.path / name).read_text() for name in ("results.csv", "report.html", "report.md")]
    for text in (sweep.process.stdout, *files):
        assert "ValueError: ab" in text and not set(text) & set("\0\a\x1b\x9b")
    assert "a\0b" in (sweep.path / "points" / sweep.row({CASE: "noise"})["point"] / "rank0.log").read_text()


def test_the_xdit_example_gives_each_layout_its_flags(monkeypatch):
    monkeypatch.chdir(ROOT)
    points = plan("experiment=xdit_flags", config_dir=ROOT / "examples/xdit/conf").points
    flags = {point.id.partition("-")[2]: point.config["workload"]["args"][-6:] for point in points}
    assert len(points) == 10 and {point.baseline for point in points} == {points[0].id}
    assert flags["single"][3:] == ["--ulysses_degree=1", "--ring_degree=1", "--pipefusion_parallel_degree=1"]
    assert flags["ulysses2-ring4"][3:5] == ["--ulysses_degree=2", "--ring_degree=4"]
    assert " ".join(flags["pipefusion4-cfg2-m8-w2"][2:]) == (
        "--pipefusion_parallel_degree=4 --num_pipeline_patch=8 --warmup_steps=2 --use_cfg_parallel"
    )
    assert [point.exact for point in points] == [True] * 6 + [False] * 4


@pytest.mark.parametrize("line", ["workload.patterns={loss:a}", "+workload.patterns={loss:a}"])
def test_patterns_may_be_given_whole(script, line):
    (point,) = plan("workload=script", f"workload.path='{script}'", line, "+workload.patterns.step=b").points
    assert point.config["workload"]["patterns"] == {"loss": "a", "step": "b"}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("workload.path=null", "needs workload.path"),
        ("workload.path=gone.py", "gone.py is not a file"),
        ("workload.args=[a,null]", "holds null"),
        ("workload.args=[[a]]", "no argument"),
        ("workload.patterns=loss", "must be a mapping"),
        ("+workload.axis_args.rings=[a]", "rings"),
        ("+workload.patterns.loss='(a'", "not a regular expression"),
        ("+workload.patterns.loss='(a)(b)'", "2 groups"),
        ("+workload.patterns.status=a", "already use"),
    ],
)
def test_bad_keys_are_named(script, line, said):
    with pytest.raises(BadInput, match=said):
        plan("workload=script", f"workload.path='{script}'", line)
