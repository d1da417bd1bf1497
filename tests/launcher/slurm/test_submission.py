"""Wherever a submission is stopped, the folder knows of every job that Slurm has."""

import shutil
import signal
import time
from contextlib import contextmanager

import psutil
import pytest

from launcher.cli import main
from results.store.folder import SweepFolder
from tests.launcher.harness import alive, background, faults, pids, statuses, wait_until
from tests.launcher.slurm.cluster import PATH
from tests.support import long

HELD = ("launcher=slurm", "launcher.detach=true", "+launcher.sbatch.hold=true")
PAUSE = 'echo $$ > "$notes/sbatch.pids"; sleep 600'
TIMED_OUT = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2"
STEPS = {
    "before the request": f'{PAUSE}; "$real" "$@"',
    "before the answer": f'said=$("$real" "$@"); {PAUSE}; echo "$said"',
    "before sbatch exits": f'"$real" "$@"; {PAUSE}',
}


@pytest.fixture
def slurm(cluster, reach):
    return reach(cluster)


@pytest.fixture
def sbatch(slurm, tmp_path, monkeypatch):
    """For the length of a block, the first `sbatch` on PATH is these shell lines around the real one."""

    @contextmanager
    def wrapped(lines):
        (tmp_path / "bin").mkdir()
        real, wrapper = shutil.which("sbatch", path=PATH), tmp_path / "bin" / "sbatch"
        wrapper.write_text(f"#!/bin/sh\nreal='{real}' notes='{tmp_path}'\n{lines}\n")
        wrapper.chmod(0o755)
        with monkeypatch.context() as patch:
            patch.setenv("PATH", f"{wrapper.parent}:{PATH}")
            yield

    return wrapped


def run(*args):
    return main(list(map(str, args)))


def in_queue(slurm):
    """The ids of the jobs that run points, which a closing job does not."""
    jobs = (line.split() for line in slurm.run("squeue", "-h", "-o", "%F %j").splitlines())
    return sorted({job for job, name in jobs if not name.endswith("-csv")})


def known(path):
    return sorted(job.slurm_id for job in SweepFolder(path).jobs() if job.slurm_id)


@pytest.mark.parametrize(
    ("step", "sent", "verb"),
    [
        long("before the request", signal.SIGKILL, "resume"),
        ("before the answer", signal.SIGKILL, "cancel"),
        long("before the answer", signal.SIGHUP, "resume"),
        long("before sbatch exits", signal.SIGKILL, "resume"),
        long("before sbatch exits", signal.SIGKILL, "status"),
    ],
)
def test_a_launcher_that_is_stopped_loses_no_job(slurm, sbatch, tmp_path, capsys, step, sent, verb):
    path = tmp_path / "sweep"
    with sbatch(STEPS[step]), background(*faults(tmp_path, "none", "none"), *HELD, "isolate=true") as process:
        (wrapper,) = wait_until(lambda: pids(tmp_path, "sbatch"), 120)
        process.send_signal(sent)
        assert process.wait(60) == (130 if sent == signal.SIGHUP else -sent)
    wait_until(lambda: not alive(wrapper), 30)
    taken = in_queue(slurm)
    assert len(taken) == (step != "before the request")

    assert run(verb, path, *["--detach"] * (verb == "resume")) == 0
    if verb == "cancel":
        assert known(path) == taken and not in_queue(slurm)
    else:
        assert len(known(path)) == 1 and known(path) == in_queue(slurm)
        assert f"(job ids: {known(path)[0]})" in capsys.readouterr().out


def test_jobs_that_were_taken_despite_a_timeout_are_told_apart(slurm, sbatch, tmp_path):
    points = {"n_gpus": 1}, {"n_gpus": 2}
    with sbatch(f'"$real" --parsable "$@" >> "$notes/ids"; {TIMED_OUT}; exit 1'):
        assert run(*faults(tmp_path, *points), *HELD, "launcher.max_jobs=1") == 0
    first, second = SweepFolder(tmp_path / "sweep").jobs()
    assert first.slurm_name == second.slurm_name
    assert [first.slurm_id, second.slurm_id] == (tmp_path / "ids").read_text().split()[:2]


@pytest.mark.parametrize("resumed", [long(False), True])
def test_a_job_that_arrives_late_is_still_found(slurm, sbatch, tmp_path, capsys, resumed):
    path = tmp_path / "sweep"
    with sbatch(f"{TIMED_OUT}; exit 1"):
        assert run(*faults(tmp_path, "none"), *HELD) == 2
    assert "Slurm may have taken the job all the same" in capsys.readouterr().err
    if resumed:
        assert run("resume", path, "--detach") == 0
    late = slurm.run("sbatch", "--parsable", path / "jobs/001-batch/sbatch.sh")
    assert run("resume", path, "--detach") == 0
    assert late in known(path) and len(known(path)) == 1 + resumed
    assert in_queue(slurm) == [SweepFolder(path).jobs()[-1].slurm_id]


def test_a_dry_runs_records_are_no_jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert run(*faults(tmp_path, "none"), *HELD, "dry_run=true") == 0
    assert run("cancel", tmp_path / "sweep") == 0


@pytest.mark.long
@pytest.mark.parametrize("way", ["Ctrl-C", "cancel"])
def test_a_full_queue_says_so_and_can_be_left(start_cluster, reach, tmp_path, way):
    path = tmp_path / "sweep"
    with start_cluster(more="MaxJobCount=2\n") as full:
        reach(full)
        others = [full.run("sbatch", "--parsable", "--hold", "--wrap=true")]  # the limit is exclusive
        with background(*faults(tmp_path, "none"), *HELD) as process:
            assert any(line.startswith("sbatch: ") and "retrying" in line for line in process.stdout)
            if way == "cancel":
                assert run("cancel", path) == 0
            else:
                process.send_signal(signal.SIGINT)
            assert process.wait(60) == (1 if way == "cancel" else 130)
        assert in_queue(full) == others and not SweepFolder(path).cancel_request.exists()
    assert statuses(path) == ["cancelled" if way == "cancel" else "pending"]


@pytest.mark.long
def test_a_suspended_job_whose_folder_then_moves(slurm, tmp_path):
    """On two nodes, with no launcher to help."""
    path, moved = tmp_path / "sweep", tmp_path / "moved"
    stuck = {"workload.fault": "gate", "workload.notes": str(tmp_path / "stuck")}
    (tmp_path / "stuck").mkdir()
    assert run(*faults(tmp_path, "gate", stuck), *HELD[:2], "launcher.gpus_per_node=1") == 0
    (job,), (rank, _) = known(path), wait_until(lambda: pids(tmp_path, "gate"))
    slurm.run("scontrol", "suspend", job)
    wait_until(lambda: psutil.Process(rank).status() == psutil.STATUS_STOPPED)
    time.sleep(4)
    slurm.run("scontrol", "resume", job)
    (tmp_path / "open").touch()
    wait_until(lambda: pids(tmp_path / "stuck", "gate"))
    (attempt,) = path.glob("attempts/*/rank0.json")
    assert "the ranks were frozen" in attempt.read_text()

    path.rename(moved)
    assert slurm.await_end(job) == ["FAILED"] and not path.exists()
    assert run("status", moved) == 1 and statuses(moved) == ["ok", "cancelled"]
    assert "was moved or deleted" in (moved / "results.csv").read_text()


def test_a_launcher_whose_folder_is_deleted_cancels_its_jobs(slurm, tmp_path):
    with background(*faults(tmp_path, "none"), HELD[0], HELD[2]) as process:
        assert any("is PENDING" in line for line in process.stdout)
        shutil.rmtree((tmp_path / "sweep").rename(tmp_path / "doomed"))
        assert "was moved or deleted" in process.stdout.read() and process.wait() == 1
    assert not in_queue(slurm) and not (tmp_path / "sweep").exists()


@pytest.mark.long
def test_a_job_leaves_alone_the_sweep_that_took_its_folders_place(slurm, tmp_path):
    path, args = tmp_path / "sweep", (*faults(tmp_path, "none"), *HELD)
    assert run(*args) == 0
    (job,) = known(path)
    shutil.rmtree(path)
    assert run(*args, "dry_run=true") == 0
    slurm.run("scontrol", "release", job)
    assert slurm.await_end(job) == ["FAILED"] and statuses(path) == ["pending"]
