"""`import shardsweep`."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest

import shardsweep
from tests.launcher.harness import alive, faults, pids, statuses, wait_until
from tests.support import ROOT, launcher

SMALL = "workload.height=32", "workload.steps=2", "repeats=1", "device=cpu"


def test_a_sweep_runs_from_a_thread_and_prints_nothing(tmp_path, capfd):
    out = tmp_path / "it's a, ${sweep}"
    with ThreadPoolExecutor() as pool:
        table = pool.submit(shardsweep.sweep, "degree=1,2", *SMALL, out=out).result()
    assert list(table["status"]) == ["ok", "ok"] and table["rel_error"][1] < 1e-4
    assert table.attrs["folder"] == str(out) and table.equals(shardsweep.load(out))
    assert capfd.readouterr() == ("", "")


def test_verbose_prints_to_the_stream_that_a_notebook_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = shardsweep.sweep("degree=2", "dry_run=true", verbose=True)
    assert "Plan: 2 points" in capsys.readouterr().out
    assert [str(path) for path in tmp_path.glob("sweeps/*")] == [table.attrs["folder"]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: shardsweep.sweep("degre=2"), "degre is not a key; did you mean degree"),
        (lambda: shardsweep.sweep("--help"), "'--help' is not KEY=VALUE"),
        (lambda: shardsweep.sweep(["degree=2"]), "a string of its own"),
        (lambda: shardsweep.load("/no/such/folder"), "is not a sweep folder"),
    ],
)
def test_bad_input_raises_our_error(call, message):
    with pytest.raises(shardsweep.ShardsweepError, match=message):
        call()


def test_it_imports_no_torch_and_changes_no_library(tmp_path):
    script = (
        "import sys, shardsweep; assert not {'pandas', 'hydra', 'torch'} & set(sys.modules); "
        f"shardsweep.sweep('dry_run=true', out={str(tmp_path / 'out')!r}); "
        "assert not {'hydra', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_the_ranks_end_with_the_caller(tmp_path, stop):
    words = list(map(str, faults(tmp_path, "gate")))
    directories, overrides = words[1:5:3], [word for word in words if "=" in word]
    script = "import shardsweep, signal; signal.signal(2, signal.default_int_handler); "
    script += f"shardsweep.sweep(*{overrides}, config_dir={directories})"
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=ROOT, stderr=subprocess.PIPE, text=True
    ) as caller:
        wait_until(lambda: pids(tmp_path, "gate"))
        caller.send_signal(stop)
        assert ("KeyboardInterrupt" in caller.stderr.read()) == (stop == signal.SIGINT)
    wait_until(lambda: not any(map(alive, pids(tmp_path, "gate"))), 60)
    wait_until(lambda: statuses(tmp_path / "sweep") == ["cancelled"], 60)


def test_the_version_is_the_packages():
    assert shardsweep.__version__ == metadata.version("shardsweep")
    assert launcher("--version").stdout == f"shardsweep {shardsweep.__version__}\n"
