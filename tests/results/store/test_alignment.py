"""A key that a release adds needs no migration, if its default changes nothing."""

import json

import pytest

import shardsweep
from launcher.cli import main
from results.ranking.matching import Matching
from results.store.folder import SweepFolder
from tests.results.made_up import MadeUp

# No migration knows these. They stand for a key of the task, a key of timing, and a key within a section.
LATER = ("seed", "profile", "launcher.max_ranks")


def forget(path):
    """Rewrite a plan as a release without the LATER keys would have written it."""
    plan = json.loads((path / "plan.json").read_text())
    traits = plan["traits"]["diffusion"]
    del traits["defaults"]
    for key in LATER:
        traits["keys"].pop(key, None)
        section, _, name = key.rpartition(".")
        for point in plan["points"]:
            del (point["config"][section] if section else point["config"])[name]
    (path / "plan.json").write_text(json.dumps(plan))


@pytest.fixture
def old(tmp_path):
    sweep = MadeUp(tmp_path / "old", "degree=1")
    sweep.finish("single", 1.0)
    forget(sweep.path)
    return sweep.path


def test_the_same_command_appends_nothing_and_another_value_appends_a_point(old, capsys):
    command = ["degree=1", f"out={old}", "append=true", "dry_run=true"]
    assert main(command) == 0 and "Appending 0 points" in capsys.readouterr().out
    assert main([*command, "seed=1"]) == 0 and "Appending 1 point" in capsys.readouterr().out


def test_an_old_point_matches_the_new_point_that_has_the_default(old, tmp_path):
    new = MadeUp(tmp_path / "new", "degree=1", "seed=1,0")
    partners = Matching(SweepFolder(old).plan.points, SweepFolder(new.path).plan.points).partners()
    assert partners == {"00-single": new.point("single", {"seed": 0}).id}


def test_merge_and_pick_see_one_task(old, tmp_path):
    new = MadeUp(tmp_path / "new", "degree=1,2")
    assert main(["merge", str(tmp_path / "both"), str(old), str(new.path)]) == 0
    plan = SweepFolder(tmp_path / "both").plan
    assert (len(plan.points), plan.swept) == (2, [])
    new.finish("single", 1.0)
    new.finish("ulysses2", 0.5)
    assert len(shardsweep.pick(old, new.path)) == 1
