"""A row is compared only with rows that ran the same code."""

import importlib
import sys

import pytest

from launcher.cli import main
from results.ranking import verdict
from results.ranking.tasks import task_groups
from results.store.records import RankRecord, Status
from tests.results.made_up import MadeUp
from tests.support import ONCE, run_grids
from workloads.runtime import fingerprint

GRID = "parallel=ulysses,ring,tensor", "degree=2"
OLD, NEW = {"shardsweep": "s", "mine.py": "old"}, {"shardsweep": "s", "mine.py": "new"}


def made_up(path, **codes):
    sweep = MadeUp(path, *GRID)
    for slug, seconds in {"single": 10, "ulysses2": 6, "ring2": 1, "tensor2": 7}.items():
        sweep.finish(slug, seconds, code=codes.get(slug, codes.get("all", OLD)))
    return sweep


def winners(sweep):
    contests = [one for group in task_groups(sweep.merge()) for one in verdict.contests(group)]
    return [choice.row["point"] for contest in contests if contest.ranks == 2 for choice in contest.choices]


def test_rows_of_other_code_are_judged_apart_and_say_so(tmp_path, capsys):
    sweep = made_up(tmp_path / "a", ring2=NEW)
    row = sweep.merge().rows["02-ring2"]
    assert row["status"] == "ok" and "speedup" not in row and "another version of mine.py" in row["reason"]
    assert winners(sweep) == ["01-ulysses2", "02-ring2"]
    main(["status", str(sweep.path)])
    out = capsys.readouterr().out
    assert "mine.py changed during the sweep" in out and "mine.py at new" in out


@pytest.mark.parametrize("code", [{}, OLD | {"only_here.py": "x"}])
def test_no_fingerprint_or_one_more_file_is_no_difference(tmp_path, code):
    sweep = made_up(tmp_path / "a", ring2=code)
    assert sweep.merge().rows["02-ring2"]["speedup"] == 10 and winners(sweep) == ["02-ring2"]


def test_a_row_whose_ranks_ran_different_code_cannot_win(tmp_path):
    sweep = made_up(tmp_path / "a")
    record = RankRecord(1, "node0", 0, Status.OK, device="Card", latencies_s=[1] * 5, code=NEW)
    sweep.folder.write_record("02-ring2", record)
    assert sweep.merge().rows["02-ring2"]["mixed_code"] and winners(sweep) == ["01-ulysses2"]


def test_compare_names_the_code_and_still_judges(tmp_path, capsys):
    a, b = made_up(tmp_path / "a"), made_up(tmp_path / "b", all=NEW)
    assert main(["compare", str(a.path), str(b.path)]) == 0
    out = capsys.readouterr().out
    assert "contents of mine.py: old → new" in out and "4 same" in out


def test_a_warm_rank_reports_what_it_imported_not_what_is_on_disk(tmp_path, monkeypatch):
    (package := tmp_path / "warm_package").mkdir()
    for name, text in {
        "__init__": "",
        "entry": "import json\nfrom . import a",
        "a": "",
        "unused": "",
    }.items():
        (package / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))

    def load(imports):
        for name in ("entry", "unused"):
            importlib.import_module(f"warm_package.{name}")
        return imports.code(["warm_package.entry"])

    before = load(warm := fingerprint.Imports())
    assert set(before) == {"shardsweep", *(f"warm_package/{name}.py" for name in ("__init__", "entry", "a"))}
    (package / "a.py").write_text("edited = True")
    assert load(warm) == before
    for name in [name for name in sys.modules if name.startswith("warm_package")]:
        del sys.modules[name]
    after = load(fingerprint.Imports())
    assert [name for name in before if after[name] != before[name]] == ["warm_package/a.py"]


def test_a_script_whose_module_is_edited_between_jobs_gets_no_speedup(tmp_path):
    (tmp_path / "helper.py").write_text("SECONDS = 10")
    (tmp_path / "train.py").write_text(
        "import helper\nprint('took', helper.SECONDS)\nopen(helper.__file__, 'w').write('SECONDS = 1')"
        " if helper.SECONDS == 10 else None"
    )
    grid = {
        "workload": "script",
        "workload.path": str(tmp_path / "train.py"),
        "parallel": "ulysses",
        "degree": 2,
    }
    row = run_grids(tmp_path, [grid], ONCE).row(n_gpus=2)
    assert row["status"] == "ok" and row["reason"].endswith("another version of helper.py")
