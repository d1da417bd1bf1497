"""`status`, `cancel` and `resume`, and launchers that end before their sweep does."""

import os
import shutil
import signal
from contextlib import contextmanager

import pandas as pd
import pytest

import results
from launcher.cli import main
from results.store.folder import FolderGone
from results.store.records import Ending, JobKind, RankRecord
from tests.launcher.harness import alive, background, faults, pids, statuses, wait_until
from tests.results.made_up import MadeUp
from tests.support import launcher, long


@contextmanager
def held_at_gate(folder):
    """A launcher whose first point is done, and whose second waits, with a child, for the file `open`."""
    with background(*faults(folder, "none", "gate", "none")) as process:
        wait_until(lambda: pids(folder, "gate") or process.poll() is not None)
        assert process.poll() is None, process.stdout.read()
        yield process


def written(folder):
    return list(pd.read_csv(folder / "sweep" / "results.csv")["status"])


@pytest.mark.parametrize(
    "sent", [signal.SIGINT, long(signal.SIGTERM), long(signal.SIGKILL)], ids=lambda sent: sent.name
)
def test_no_rank_outlives_the_launcher_and_finished_rows_do(tmp_path, sent):
    with held_at_gate(tmp_path) as process:
        process.send_signal(sent)
        said, _ = process.communicate(timeout=120)
    wait_until(lambda: not any(map(alive, pids(tmp_path, "gate"))), 60)
    if sent == signal.SIGKILL:
        assert main(["status", str(tmp_path / "sweep")]) == 1
    else:
        assert process.returncode == 130
        assert f"shardsweep resume {tmp_path / 'sweep'}" in said and "Traceback" not in said
    assert written(tmp_path) == ["ok", "cancelled", "pending"]


def test_one_launcher_drives_until_cancelled_and_resume_runs_the_rest(tmp_path, capsys):
    path = tmp_path / "sweep"
    with held_at_gate(tmp_path) as process:
        assert main(["status", str(path)]) == 0
        assert written(tmp_path) == ["ok", "running", "pending"]
        assert main(["resume", str(path)]) == 2
        assert f"another launcher (process {process.pid} on " in capsys.readouterr().err

        assert main(["cancel", str(path)]) == 0
        assert not any(map(alive, pids(tmp_path, "gate")))
        assert process.wait(120) == 1
    assert written(tmp_path) == ["ok", "cancelled", "cancelled"]

    first = results.load(path).iloc[0]
    (tmp_path / "open").touch()
    (tmp_path / "conf" / "experiment" / "test.yaml").unlink()
    moved = path.rename(tmp_path / "moved")
    resumed = launcher("resume", moved)
    assert resumed.returncode == 0, resumed.stdout + resumed.stderr
    table = results.load(moved)
    assert list(table["status"]) == ["ok"] * 3
    assert table.iloc[0].drop(["sweep", "folder"]).equals(first.drop(["sweep", "folder"]))
    assert len(pd.read_csv(moved / "ranks.csv")) == 3 * 2
    assert not any(map(alive, pids(tmp_path, "gate")))


@pytest.mark.long
def test_a_folder_that_moves_stops_the_sweep_and_is_not_made_again(tmp_path):
    with held_at_gate(tmp_path) as process:
        moved = (tmp_path / "sweep").rename(tmp_path / "moved")
        said, _ = process.communicate(timeout=120)
    assert process.returncode == 1 and "Traceback" not in said
    assert said.splitlines()[-1].startswith(f"error: {tmp_path / 'sweep'} was moved or deleted")
    assert not (tmp_path / "sweep").exists() and not any(map(alive, pids(tmp_path, "gate")))
    assert main(["status", str(moved)]) == 1 and statuses(moved) == ["ok", "cancelled", "pending"]


def test_no_write_brings_a_deleted_folder_back(tmp_path):
    merge = MadeUp(tmp_path / "sweep", "degree=1").merge()
    folder, point = merge.folder, merge.folder.plan.points[0].id
    shutil.rmtree(folder.path)
    for write in (
        lambda: folder.write_record(point, RankRecord(0, "node", 0.0)),
        lambda: folder.write_ending(point, Ending("failed", "")),
        lambda: folder.new_job(JobKind.LOCAL, [[point]]),
    ):
        with pytest.raises(FolderGone):
            write()
    with pytest.raises(OSError):
        merge.write()
    folder.reserve.hold(len(folder.plan.points))
    assert not folder.path.exists()


def test_a_sweep_outlives_its_reader(tmp_path):
    with background(*faults(tmp_path, "none", "none"), "n_gpus=1") as process:
        assert process.stdout.readline().startswith("Plan: ")
        process.stdout.close()
        assert process.wait(120) == 0
    assert written(tmp_path) == ["ok", "ok"]


def test_output_fits_a_stream_that_takes_only_ascii(tmp_path):
    args = (*faults(tmp_path, "none"), "launcher=slurm", "dry_run=true")
    done = launcher(*args, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and "1 node \\xd7 2 ranks" in done.stdout, done.stderr


@pytest.mark.long
def test_failed_points_run_again_only_when_asked(tmp_path, capsys):
    path = tmp_path / "sweep"
    assert main([*map(str, faults(tmp_path, "none", "error_at_gate")), "dry_run=true"]) == 0
    assert launcher("resume", path).returncode == 1
    first = results.load(path).iloc[0]
    (tmp_path / "open").touch()

    assert main(["resume", str(path)]) == 1
    assert statuses(path) == ["ok", "failed"] and "--retry-failed" in capsys.readouterr().out
    assert launcher("resume", path, "--retry-failed").returncode == 0
    assert statuses(path) == ["ok", "ok"] and results.load(path).iloc[0].equals(first)
    (old_log,) = path.glob("attempts/*/rank1.log")
    assert "the real cause" in old_log.read_text()

    assert main(["cancel", str(path)]) == 0
    assert "Nothing to cancel" in capsys.readouterr().out and statuses(path) == ["ok", "ok"]


@pytest.mark.parametrize("verb", ["status", "cancel", "resume"])
def test_a_folder_that_is_no_sweep_is_refused_and_left_alone(tmp_path, capsys, verb):
    assert main([verb, str(tmp_path)]) == 2
    assert "is not a sweep folder" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
