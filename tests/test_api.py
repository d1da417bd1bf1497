"""`import shardsweep`."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest

import shardsweep
from tests.launcher.harness import alive, faults, pids, statuses, wait_until
from tests.support import ROOT, launcher, long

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
        (lambda: shardsweep.sweep(["degree=2"]), "a separate string"),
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


@pytest.mark.parametrize("stop", [long(signal.SIGINT), signal.SIGKILL])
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


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs/python.md").read_text()
    for name in shardsweep.__all__:
        assert getattr(shardsweep, name) is not None and re.search(rf"`{name}[`(]", page), name


def test_the_docs_and_examples_import_only_from_shardsweep():
    for file in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.py")]:
        text = file.read_text()
        internal = r"\b(?:from|import) (?:launcher|parallel|results|workloads)(?:\.\w| import|$)"
        assert not re.findall(internal, text, re.M), file
        for names in re.findall(r"from shardsweep import (\w[\w, ]*)", text):
            assert set(names.split(", ")) <= set(shardsweep.__all__), file


def python(directory, *arguments, path=ROOT):
    env = os.environ | {"PYTHONPATH": str(path)}
    return subprocess.run(
        [sys.executable, *arguments], cwd=directory, env=env, capture_output=True, text=True
    )


def test_a_spec_loads_no_torch():
    script = (
        "import sys, my_workloads.spec; from shardsweep import Geometry; assert 'torch' not in sys.modules"
    )
    assert python(ROOT / "examples/own_workload", "-c", script).stderr == ""


@pytest.mark.parametrize(
    ("file", "script"),
    [
        ("results.py", "import shardsweep; shardsweep.load('a')"),
        ("results.py", "import results, shardsweep; shardsweep.pick('a')"),
        ("launcher.py", "import shardsweep; shardsweep.sweep()"),
        ("parallel/__init__.py", "import shardsweep; shardsweep.parallelize(None)"),
        ("workloads/__init__.py", "from shardsweep import Workload"),
    ],
)
def test_a_module_that_shadows_ours_is_named(tmp_path, file, script):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    message = f"{tmp_path}/{file.removesuffix('__init__.py')} shadows shardsweep's own package"
    assert message in python(tmp_path, "-c", script).stderr
    command = python(tmp_path, ROOT / "launcher/__main__.py", "--version", path=f"{tmp_path}:{ROOT}")
    assert command.returncode == 2 and message in command.stderr


def test_folders_of_data_and_modules_that_a_call_does_not_need_shadow_nothing(tmp_path):
    for file in ("results/a.csv", "conf/__init__.py", "parallel.py"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    assert python(tmp_path, "-c", "import shardsweep; shardsweep.sweep('dry_run=true')").stderr == ""


def test_a_workload_in_a_package_with_our_name_is_told_so(tmp_path):
    (tmp_path / "workloads").mkdir()
    (tmp_path / "workloads/mine.py").write_text("class Mine: ...")
    done = launcher("workload.target=workloads.mine.Mine", "dry_run=true", cwd=tmp_path)
    assert f"{tmp_path}/workloads/mine.py has the name of one of shardsweep's packages" in done.stderr
