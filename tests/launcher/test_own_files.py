"""A verb touches only its own folder, leaves none half made, and runs the project that the user means."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from launcher import run
from launcher.cli import main
from launcher.monitor import locking
from results.store.folder import SweepFolder
from results.store.records import RankRecord
from tests.launcher.harness import statuses
from tests.results.made_up import MadeUp
from tests.support import ROOT
from workloads.spec import BadInput


def test_merging_into_the_working_directory_fills_it(tmp_path, monkeypatch):
    MadeUp(tmp_path / "a", "degree=1").finish("single", 1.0)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert main(["merge", ".", "../a"]) == 0
    assert statuses(".") == ["ok"] and not list(Path().glob(".here*"))


@pytest.mark.parametrize("free_pages", [0, 2], ids=["for the plan", "for the table"])
def test_a_disk_with_no_room_leaves_out_free_for_the_next_try(tmp_path, free_pages):
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount -t tmpfs -o size=1m none "$0"'
    if sys.platform != "linux" or subprocess.run([*unshare, mount, tmp_path]).returncode:
        pytest.skip("cannot mount a small disk")
    fill = f'head -c {2**20 - free_pages * 2**12} /dev/zero >"$0/filler"'
    sweep = [sys.executable, "-m", "launcher", "device=cpu", f"out={tmp_path}/sweep"]
    command = [*unshare, f'{mount}; {fill}; "$@" >&2; ls "$0"', tmp_path, *sweep]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert "No space left on device" in done.stderr and done.stdout == "filler\n"


def test_a_discarded_sweep_leaves_the_directory_that_the_user_made(tmp_path):
    MadeUp(tmp_path, "degree=1").folder.discard()
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def without_locks(tmp_path, monkeypatch):
    """A folder with a running point."""

    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    folder = MadeUp(tmp_path, "degree=1").folder
    folder.write_record("00-single", RankRecord(0, "node", 0.0))
    return folder


def test_status_ends_nothing_without_a_real_lock(without_locks, capsys):
    without_locks.cancel_request.touch()
    assert main(["status", str(without_locks.path)]) == 0
    assert statuses(without_locks.path) == ["running"] and without_locks.cancel_request.exists()
    assert "this file system has no locks" in capsys.readouterr().out


def test_without_locks_a_launcher_is_known_by_its_process(without_locks):
    with locking.lock(without_locks):
        holder = without_locks.lock_file.read_text()
        with pytest.raises(locking.Busy, match=holder), locking.lock(without_locks, timeout_s=0):
            pass
    with subprocess.Popen(["true"]) as ended:
        without_locks.lock_file.write_text(holder.replace(str(os.getpid()), str(ended.pid), 1))
    with locking.lock(without_locks, timeout_s=0):
        pass


def test_a_record_with_a_stale_handle_is_read_again(tmp_path, monkeypatch):
    MadeUp(tmp_path, "degree=1").finish("single", 1.0)
    errors, real_open = [OSError(errno.ESTALE, "Stale file handle")], open

    def open_on_nfs(path, *args, **options):
        if str(path).endswith("rank0.json") and errors:
            raise errors.pop()
        return real_open(path, *args, **options)

    monkeypatch.setattr("builtins.open", open_on_nfs)
    assert statuses(tmp_path) == ["ok"] and not errors


@pytest.mark.parametrize(
    ("program", "out"),
    [
        ("workload.path=train.py", "sweeps/a"),
        ("workload.module=train", "sweeps/a"),
        ("workload.command=[sh,-c,'python train.py']", "../elsewhere"),
    ],
)
def test_a_copied_project_does_not_run_the_originals_script(tmp_path, monkeypatch, capsys, program, out):
    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir()
    (old / "train.py").touch()
    monkeypatch.chdir(old)
    assert main(["workload=script", program, "device=cpu", "dry_run=true", f"out={out}"]) == 0
    shutil.copytree(old, new)
    monkeypatch.chdir(new)
    assert main(["resume", out, "--retry", "00-single"]) == 2
    assert f"uses train.py in {old}, and {new} has a train.py of its own" in capsys.readouterr().err

    def prepare(path, directory):
        monkeypatch.chdir(directory)
        folder = SweepFolder(path)
        run.prepare(folder.plan.points, False, False, folder)

    prepare(new / out, old)  # as the message advises
    prepare(old / out, tmp_path)
    if out.startswith("sweeps"):
        with pytest.raises(BadInput, match="of its own"):
            prepare(new / out, tmp_path)
