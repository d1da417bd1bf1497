import os
import sys
from types import SimpleNamespace

import pytest

from results.display import columns
from results.ranking.tasks import task_groups
from tests.results.made_up import MadeUp
from tests.support import ROOT, plan, run_sweep
from workloads.base import Workload
from workloads.spec import BadInput

EXAMPLE = ROOT / "examples" / "own_workload"


def test_the_example_runs_as_documented(tmp_path):
    command = "--config-dir conf -m workload=mlp parallel=tensor degree=1,3"
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
    sweep = run_sweep(tmp_path, *command.split(), "workload.width=48", "device=cpu", cwd=EXAMPLE, env=env)
    assert sweep.process.returncode == 0, sweep.process.stdout + sweep.process.stderr
    row = sweep.row(tensor=3)
    assert row["status"] == "ok" and row["checked"] and 0 < row["rel_error"] < 1e-5
    assert row["workload"] == "SplitMLP" and row["rows_per_s"] > 0
    assert row["sent_bytes"] == 2 * 48 * 48 * 4 * 2 // 3

    page = (ROOT / "docs" / "extending.md").read_text()
    assert command in page
    for file in ("my_workloads/mlp.py", "conf/workload/mlp.yaml"):
        assert (EXAMPLE / file).read_text() in page


@pytest.mark.parametrize(("ranks", "counted", "reported"), [(1, 0, 0), (2, 0, None), (2, 64, 64)])
def test_no_bytes_are_claimed_for_collectives_that_were_not_counted(ranks, counted, reported):
    class Mine(Workload):
        def run(self): ...

    assert Mine({}, SimpleNamespace(world_size=ranks)).sent_bytes(counted) == reported


def test_a_layout_that_it_does_not_name_is_skipped():
    (point,) = plan("workload=mlp", "parallel=ring", "degree=2", config_dir=EXAMPLE / "conf").points
    assert "no ring axis" in point.skipped


def test_the_baseline_does_the_same_work_when_a_key_grows_with_the_ranks():
    lines = "workload=mlp", "parallel=tensor", "degree=4", "workload.width='${mul:8,${n_gpus}}'"
    points = plan(*lines, config_dir=EXAMPLE / "conf").points
    assert [(point.n_gpus, point.config["workload"]["width"]) for point in points] == [(1, 32), (4, 32)]


def test_a_workload_may_have_nothing_to_check():
    (point,) = plan("workload=mlp", "+workload.check=false", config_dir=EXAMPLE / "conf").points
    assert point.tolerances == {}


def test_a_misspelt_axis_is_refused():
    with pytest.raises(BadInput, match=r"workload\.axes"):
        plan("workload=mlp", "workload.axes=[tensors]", config_dir=EXAMPLE / "conf")


def test_a_spec_of_ones_own_declares_how_its_rows_are_read(tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    lines = "workload=mlp", "+workload.kernel=a,b", "workload.width=8,16"
    declared = plan(*lines, "+workload._spec_=my_workloads.spec.MLPSpec", config_dir=EXAMPLE / "conf")
    monkeypatch.setattr("tests.results.made_up._plan", lambda: declared)
    sweep = MadeUp(tmp_path / "sweep")
    for point in sweep.points:
        sweep.finish(point.id, 1.0, columns={"rows_per_s": 1234.0})
    assert [len(group.rows) for group in task_groups(sweep.merge())] == [2, 2]  # kernels compete
    assert columns.table(sweep.merge())[0]["rows/s"] == "1,234"
    assert (EXAMPLE / "my_workloads/spec.py").read_text() in (ROOT / "docs/extending.md").read_text()
    with pytest.raises(BadInput, match=r"_spec_=my_workloads\.spec\.Nope cannot be imported"):
        plan("workload=mlp", "+workload._spec_=my_workloads.spec.Nope", config_dir=EXAMPLE / "conf")
