"""Every row says where it came from. test_detached.py has the same on a real Slurm."""

import shutil
import subprocess

from launcher.cli import main
from results.store.folder import SweepFolder
from results.store.origin import Origins, git_commit
from results.store.state import read_state
from tests.results.made_up import MadeUp
from tests.support import ROOT


def origins(path):
    folder = SweepFolder(path)
    return [Origins(folder).of(point, read_state(folder, point)) for point in folder.plan.points]


def test_the_commit_is_marked_only_if_a_tracked_file_was_edited(tmp_path, monkeypatch):
    def git(*words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *words]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert git_commit(str(tmp_path)) == git_commit(str(tmp_path / "gone")) == ""
    git("init")
    (tmp_path / "train.py").write_text("1")
    git("add", ".")
    assert git_commit(str(tmp_path)) == ""
    git("commit", "-m", "first")
    head = git("rev-parse", "HEAD")[:12]
    (tmp_path / "results.csv").touch()
    assert git_commit(str(tmp_path)) == head
    (tmp_path / "train.py").write_text("22")
    assert git_commit(str(tmp_path)) == f"{head}-dirty"


def test_origins_survive_two_merges_and_an_old_folder_gives_what_it_stored(tmp_path):
    old = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "monday")
    new = MadeUp(tmp_path / "tuesday", "workload=attention")
    new.finish("single", 1.0, commit="0123456789ab", slurm_job_id="7_1")
    before = origins(old) + origins(new.path)
    assert [row["sweep"] for row in before] == ["monday"] * 4 + ["tuesday"]
    assert [row["commit"] for row in before] == [None] * 4 + ["0123456789ab"]
    assert all(before[n][name] for n in (0, 3, 4) for name in ("started_at", "torch_version", "slurm_job_id"))

    assert main(["merge", str(tmp_path / "week"), str(old), str(new.path)]) == 0
    assert main(["merge", str(tmp_path / "month"), str(tmp_path / "week")]) == 0
    assert origins(tmp_path / "month") == before
