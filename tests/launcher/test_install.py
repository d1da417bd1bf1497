"""The wheel, away from this checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd

from tests.support import ROOT, launcher


def test_the_wheel_runs_a_sweep_from_a_folder_of_look_alike_modules(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("shardsweep-*.whl")
    site, home = tmp_path / "site", tmp_path / "my project's"
    zipfile.ZipFile(wheel).extractall(site)
    shipped = {path.relative_to(site) for path in site.glob("conf/**/*.yaml")}
    assert shipped == {path.relative_to(ROOT) for path in ROOT.glob("conf/**/*.yaml")}

    for name in ("parallel.py", "workloads.py", "conf/__init__.py", "results/__init__.py"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("raise SystemExit('this is the user, not shardsweep')")
    with Path(site, "workloads/rank.py").open("a") as rank:
        rank.write(f"\nopen({str(tmp_path / 'from the wheel')!r}, 'w').close()\n")

    small = ["workload.height=32", "workload.steps=2", "repeats=1", "device=cpu"]
    done = launcher("-m", "degree=1,2", *small, cwd=home, env=os.environ | {"PYTHONPATH": str(site)})
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "from the wheel").exists()
    (csv,) = home.glob("sweeps/*/results.csv")
    assert list(pd.read_csv(csv)["status"]) == ["ok", "ok"]
    assert f"Results: {csv}" in done.stdout
