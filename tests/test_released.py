"""What was written against the first release, or by it, still works.

That release made everything in `fixtures/release-0.1` but `my_code.py`, which it ran. Never make them anew.
`fixtures/plans` has a dry run of each workload and launcher by the first release, and by the second.
"""

import json
from dataclasses import replace

import pytest
from safetensors.torch import load_file

import shardsweep
from launcher.cli import main
from launcher.config.schema import LAUNCHERS
from results.store.alignment import aligned
from results.store.folder import SweepFolder
from tests.support import ROOT, launcher, rel_error, released_project
from workloads.config import PointConfig
from workloads.registry import spec_of

RELEASE = ROOT / "tests/fixtures/release-0.1"


def test_a_planned_folder_resumes_with_the_users_workload_and_adapter(tmp_path):
    project = released_project(tmp_path)
    done = launcher("resume", project / "local")
    assert done.returncode == 0, done.stdout + done.stderr
    table = shardsweep.load(project / "local")
    assert list(table["status"]) == ["ok"] * 4 and table["checked"].all()
    assert list(table["total"][:2]) == [45, 45] and '"items": 10' in table["seen"][0]
    ours, theirs = (
        load_file(project / "local" / table["output"][3]),
        load_file(RELEASE / "expected_output.safetensors"),
    )
    assert rel_error(ours["output"], theirs["output"]) < 1e-4


def test_a_planned_forecast_resumes(tmp_path):
    folder = released_project(tmp_path) / "forecast"
    assert "Forecast verdict" in launcher("resume", folder).stdout
    assert shardsweep.load(folder)["forecast_latency_s"][0] > 0


PLANS = sorted(ROOT.glob("tests/fixtures/plans/*"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "train.py").touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("path", [*PLANS, ROOT / "tests/fixtures/format-1"], ids=lambda path: path.name)
def test_an_upgraded_plan_has_every_declared_key_with_its_kind(path):
    """A key that came later takes its declared default once the plan meets one of this release."""
    point = SweepFolder(path).plan.points[0]
    spec, site = spec_of(point.config), LAUNCHERS[point.launcher]
    today = spec.traits(site)
    [point], _ = aligned([point], [replace(point, traits=today)])
    sections = {name: field.section for name, field in PointConfig.FIELDS.items() if field.section}
    declared = set(PointConfig.FIELDS)
    stored = set(point.config)
    for name, section in (sections | {"workload": spec, "launcher": site}).items():
        if point.config[name] is not None:
            declared |= {f"{name}.{key}" for key in section.FIELDS}
            stored |= {f"{name}.{key}" for key in point.config[name]}
    assert declared - stored == {"parallel.preset"}  # no planned point has that
    assert {name: point.key(name) for name in today.keys} == today.keys
    assert replace(point.traits, keys=today.keys) == today


@pytest.mark.parametrize("path", PLANS, ids=lambda path: path.name)
def test_the_same_command_appends_nothing_to_a_released_plan(path, project, capsys):
    text = (path / "plan.json").read_text().replace("/home/user/project", str(project))
    command = json.loads(text)["command"]
    folder = project / command[-1].removeprefix("out=")
    folder.mkdir(parents=True)
    (folder / "plan.json").write_text(text)
    if path.name == "first-forecast":
        command.append("launcher.headroom_gib=2")  # its default then
    assert main([*command, "append=true"]) == 0, capsys.readouterr().err
    assert "Appending 0 points" in capsys.readouterr().out
