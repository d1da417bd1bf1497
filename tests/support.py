"""This module drives shardsweep from a test.

Starting ranks costs seconds, so a test module puts its points in one module-scoped `run_grids`, and its
tests read the rows. Points that only long tests read are added if the `long_run` fixture is true.
"""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import results
from launcher.config.compose import Composer
from launcher.config.grids import read_request
from launcher.planning.plan import make_plan

ROOT = Path(__file__).resolve().parent.parent
ONCE = {"warmup_runs": 0, "repeats": 1, "device": "cpu"}
_MOVED = {
    "parallel.opaque import Opaque": "parallel.uncompiled import Uncompiled as Opaque",
    "results.records": "results.store.records",
    "workloads.tuning": "workloads.runtime.tuning",
}


def long(*values):
    """Return a test's parameters, marked so that only `make test-long` runs them."""
    return pytest.param(*values, marks=pytest.mark.long)


def long_except(values, *quick):
    """Return values for a test's one parameter, of which `make test` runs only those in `quick`."""
    return [value if value in quick else long(value) for value in values]


def plan(*overrides, config_dir=None):
    """Return the plan of a `-m` sweep, made in this process."""
    composer = Composer([str(config_dir)] if config_dir else [])
    return make_plan(composer, read_request(composer, overrides, multirun=True))


def launcher(*args, cwd=ROOT, env=None, timeout=900):
    command = [sys.executable, "-m", "launcher", *map(str, args)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout)


@dataclass
class Sweep:
    path: Path
    process: subprocess.CompletedProcess

    @cached_property
    def table(self):
        assert (self.path / "plan.json").exists(), self.process.stderr
        return results.load(self.path)

    def rows(self, where=None, **columns):
        """Return the rows with these cells. Columns with a dot in their name go in `where`."""
        table = self.table
        for name, value in ((where or {}) | columns).items():
            table = table[(table[name] == value).fillna(False)]
        return table

    def row(self, where=None, **columns):
        rows = self.rows(where, **columns)
        assert len(rows) == 1, f"{len(rows)} rows match {where} {columns}"
        return rows.iloc[0]

    def tensors(self, row):
        assert row["status"] in ("ok", "wrong"), row["reason"]
        return load_file(self.path / row["output"])


def run_sweep(folder, *args, **options):
    return Sweep(folder / "sweep", launcher(*args, f"out='{folder / 'sweep'}'", **options))


def write_experiment(config_dir, grids, common=None, name="test"):
    path = config_dir / "experiment" / f"{name}.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump({"common": common or {}, "grids": grids}, sort_keys=False))


def run_grids(folder, grids, common=ONCE, *args, **options):
    """Run one sweep of several grids. A test may put more config files in `folder / "conf"`."""
    write_experiment(folder / "conf", grids, common)
    return run_sweep(folder, "--config-dir", folder / "conf", "experiment=test", *args, **options)


def rel_error(out, reference):
    assert out.shape == reference.shape
    return float(torch.linalg.norm(out.double() - reference) / torch.linalg.norm(reference.double()))


def source_files():
    packages = ("launcher", "parallel", "results", "workloads", "shardsweep", "benchmarks")
    return [file for package in packages for file in sorted((ROOT / package).rglob("*.py"))]


def released_project(folder):
    """Return a copy of a user's folder, with the sweeps that the first release planned in it."""
    project = shutil.copytree(ROOT / "tests/fixtures/release-0.1", folder / "project")
    here = {"/home/user/project": project, "/opt/venv/bin/python": sys.executable, "/opt/shardsweep": ROOT}
    for file in [*project.glob("*/plan.json"), *project.glob("*/jobs/*/sbatch.sh")]:
        for theirs, ours in here.items():
            file.write_text(file.read_text().replace(theirs, str(ours)))
    # Its code imports three modules that no user doc shows, and which have moved since.
    code = (project / "my_code.py").read_text()
    for old, new in _MOVED.items():
        code = code.replace(old, new)
    (project / "my_code.py").write_text(code)
    return project
