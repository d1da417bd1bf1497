"""The cases that take minutes: time limits, requeues, lost nodes, accounting, allocations."""

import os
import shlex
import signal
import subprocess
import sys
from itertools import pairwise

import pandas as pd
import pytest

import results
from launcher.monitor import locking
from results.store.folder import SweepFolder
from tests.launcher.harness import alive, background, faults, pids, statuses, wait_until
from tests.support import ROOT, Sweep, launcher, run_sweep

pytestmark = pytest.mark.long
SLURM = ("launcher=slurm", "launcher.gpus_per_node=4")


def detach(cluster, folder, *points, more=()):
    """Returns the first job's id."""
    done = launcher(*faults(folder, *points), *SLURM, "launcher.detach=true", *more, env=cluster.env)
    assert done.returncode == 0, done.stdout + done.stderr
    return SweepFolder(folder / "sweep").jobs()[0].slurm_id


def hurry(cluster, job):
    """Slurm keeps a requeued job waiting for two minutes. In the second that it ended, it would not start."""
    wait_until(lambda: cluster.states(job) not in (["RUNNING"], ["COMPLETING"]), 400)
    assert cluster.states(job) == ["PENDING"]
    cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now+3")


def test_a_real_sweep_on_one_node_and_two(slurm, tmp_path):
    small = ("workload.steps=2", "warmup_runs=0", "repeats=1", "launcher.partition=gpu")
    sweep = run_sweep(tmp_path, "-m", *SLURM, "parallel=ulysses", "degree=1,2,4,8", *small, env=slurm.env)
    assert sweep.process.returncode == 0, sweep.process.stdout + sweep.process.stderr
    assert list(sweep.table["n_gpus"]) == [1, 2, 4, 8]
    assert sweep.table["reason"].str.startswith("ran on the CPU: the job reserved GPUs").all()
    assert sweep.table["checked"].all() and sweep.table["rel_error"].max() < 1e-4


def test_time_limits(slurm, tmp_path):
    """Four sweeps side by side, to wait for them once. The site has JobRequeue=0."""
    fits, overruns, gives_up, barred = (
        tmp_path / name for name in ("fits", "overruns", "gives_up", "barred")
    )
    container = tmp_path / "container"  # an interpreter that finds none of Slurm's commands
    container.write_text(f'#!/bin/sh\nPATH=/nowhere exec {shlex.quote(sys.executable)} "$@"\n')
    container.chmod(0o755)
    limit = ("launcher.time=2", "launcher.point_s=1", "n_gpus=1")
    fitting = detach(slurm, fits, {"workload.fault": "sleep", "workload.amount": 45}, more=limit)
    requeued = detach(slurm, overruns, "none", "gate", "none", more=(*limit, f"launcher.python={container}"))
    spent = detach(slurm, gives_up, "hang", "none", more=(*limit, "launcher.max_requeues=0"))
    refused = detach(slurm, barred, "hang", "none", more=(*limit, "+launcher.sbatch.no-requeue=true"))
    assert slurm.await_end(fitting) == ["COMPLETED"] and statuses(fits / "sweep") == ["ok"]

    hurry(slurm, requeued)
    (overruns / "open").touch()
    assert slurm.await_end(requeued) == ["COMPLETED"]
    table = results.load(overruns / "sweep")
    assert list(table["status"]) == ["ok"] * 3 and table["pid"][0] != table["pid"][1] == table["pid"][2]

    assert slurm.await_end(spent) == ["FAILED"]
    table = results.load(gives_up / "sweep")
    assert list(table["status"]) == ["timeout", "cancelled"]
    assert "the job's time limit" in table["reason"][0] and "max_requeues=0" in table["reason"][1]

    assert slurm.await_end(refused) == ["FAILED"]
    launcher("status", barred / "sweep", env=slurm.env)
    table = results.load(barred / "sweep")
    assert list(table["status"]) == ["timeout", "cancelled"]
    assert "at its time limit, and cannot be requeued: Requested operation is" in table["reason"][1]


def test_a_warning_of_preemption_costs_no_point(slurm, tmp_path):
    """On two nodes, and with a GPU request that gets no GPU."""
    more = ("launcher.partition=grace", "launcher.gpus_per_node=1", "launcher.gpu_request=none")
    points = ({"workload.fault": fault, "device": "auto"} for fault in ("none", "gate", "none"))
    args = (*faults(tmp_path, *points), "launcher=slurm", *more)
    with background(*args, env=slurm.env) as process:
        wait_until(lambda: pids(tmp_path, "gate"))
        job = SweepFolder(tmp_path / "sweep").jobs()[0].slurm_id
        slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
        hurry(slurm, job)
        (tmp_path / "open").touch()
        said = process.communicate(timeout=300)[0]
    assert process.returncode == 0, said
    table = results.load(tmp_path / "sweep")
    assert list(table["status"]) == ["ok"] * 3 and table["pid"][0] != table["pid"][1] == table["pid"][2]
    cause = "ran on the CPU: launcher.gpu_request=none"
    assert table["reason"].str.startswith(cause).all()
    assert f"warning: 3 of 3 points {cause}" in " ".join(said.split())


def test_preemption_keeps_finished_points_and_requeues_have_an_end(slurm, tmp_path):
    path, stuck = tmp_path / "sweep", {"workload.fault": "gate", "workload.notes": str(tmp_path / "stuck")}
    (tmp_path / "stuck").mkdir()
    job = detach(slurm, tmp_path, "none", "gate", stuck, more=["launcher.max_requeues=1"])
    wait_until(lambda: pids(tmp_path, "gate"))
    first = results.load(path).iloc[0]
    slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    hurry(slurm, job)
    (tmp_path / "open").touch()
    wait_until(lambda: pids(tmp_path / "stuck", "gate"))
    slurm.run("scontrol", "requeue", job)
    hurry(slurm, job)

    assert launcher("resume", path, env=slurm.env).returncode == 1  # it follows, and submits nothing
    assert len(SweepFolder(path).jobs()) == 1 and slurm.await_end(job) == ["FAILED"]
    table = results.load(path)
    assert list(table["status"]) == ["ok", "ok", "cancelled"] and table.iloc[0].equals(first)
    assert len(pd.read_csv(path / "ranks.csv")) == 2 * 2


def test_a_killed_job_ends_the_following_and_can_be_resumed(slurm, tmp_path):
    path = tmp_path / "sweep"
    with background(*faults(tmp_path, "none", "gate", "none"), *SLURM, env=slurm.env) as process:
        wait_until(lambda: pids(tmp_path, "gate"))
        job = SweepFolder(path).jobs()[0].slurm_id
        slurm.run("scancel", job)
        assert process.wait(300) == 1
    assert list(results.load(path)["reason"][1:]) == [
        f"Slurm job {job} ended as CANCELLED while this point ran",
        f"Slurm job {job} ended as CANCELLED before this point started",
    ]
    assert not any(map(alive, pids(tmp_path, "gate")))
    (tmp_path / "open").touch()
    assert launcher("resume", path, env=slurm.env).returncode == 0
    assert SweepFolder(path).jobs()[1].tasks == [list(results.load(path)["point"][1:])]


def test_a_hang_and_a_missing_peer_on_two_nodes(slurm, tmp_path):
    two = {"launcher.gpus_per_node": 1}
    hang = two | {"workload.fault": "hang", "timeout": 8}
    alone = two | {"launcher.srun_args": [["--nodes=1", "--ntasks=1"]], "launcher.connect_timeout": 3}
    broken = {"launcher.setup": [["no-such-command"]]}
    process = launcher(*faults(tmp_path, two, hang, two, alone, broken), "launcher=slurm", env=slurm.env)
    table = Sweep(tmp_path / "sweep", process).table
    assert list(table["status"]) == ["ok", "timeout", "ok", "failed", "failed"], process.stdout
    assert table["reason"][1].startswith("rank 1: no result within timeout=8 s; it is at faulty.py")
    assert table["reason"][3] == "node n2 did not answer within launcher.connect_timeout=3 s"
    assert 'before this point started: error: the set-up line "no-such-command" ended' in table["reason"][4]


def test_the_cap_holds_across_arrays_and_partitions(slurm, tmp_path):
    grid = {"n_gpus": 1, "workload.tag": [1, 2], "launcher.partition": ["gpu", "other"]}
    process = launcher(*faults(tmp_path, grid), *SLURM, "isolate=true", "launcher.max_jobs=1", env=slurm.env)
    table = Sweep(tmp_path / "sweep", process).table
    assert list(table["status"]) == ["ok"] * 4
    ids = ",".join(job.slurm_id for job in SweepFolder(tmp_path / "sweep").jobs())
    slurm.await_end(ids)
    listed = slurm.run("squeue", "-h", "--array", "--states=all", "-o", "%S %e %A %P", "-j", ids)
    jobs = sorted(line.split() for line in listed.splitlines())
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(jobs))
    asked = dict(zip(table["SLURM_JOB_ID"], table["launcher.partition"], strict=True))
    assert {job: partition for _, _, job, partition in jobs} == asked


def test_inside_salloc_jobs_are_steps_that_end_with_the_launcher(slurm, tmp_path):
    points = {"n_gpus": 2}, {"n_gpus": 4, "workload.fault": "error"}, {"n_gpus": 4, "workload.fault": "gate"}
    command = [
        sys.executable,
        "-m",
        "launcher",
        *map(str, faults(tmp_path, *points)),
        "launcher=slurm",
        "device=auto",
    ]
    shell = '"$@" & echo $! > "$0/launcher.pids"; wait; exec cat'
    salloc = ["salloc", "--nodes=2", "--gres=gpu:2", "sh", "-c", shell, tmp_path, *command]
    with subprocess.Popen(salloc, cwd=ROOT, env=slurm.env, stdin=subprocess.PIPE):
        try:
            wait_until(lambda: pids(tmp_path, "gate") or not all(map(alive, pids(tmp_path, "launcher"))))
            (allocation,) = slurm.run("squeue", "-h", "-o", "%i").split()
            os.kill(*pids(tmp_path, "launcher"), signal.SIGKILL)
            wait_until(lambda: not any(map(alive, pids(tmp_path, "gate"))), 60)
            assert slurm.states(allocation) == ["RUNNING"]
        finally:
            slurm.clear()
    table = results.load(tmp_path / "sweep")
    assert table["SLURM_JOB_ID"][0] == allocation and table["CUDA_VISIBLE_DEVICES"][0] == "0,1"
    assert table["reason"][1] == "rank 3: ValueError: the real cause"
    assert [job.nodes for job in SweepFolder(tmp_path / "sweep").jobs()] == [1, 2]


@pytest.mark.parametrize("own", [False, True], ids=["submits", "runs-in-it"])
def test_inside_a_batch_job(slurm, tmp_path, own):
    ways = ["gres"] if own else ["gpus_per_node", "gpus_per_task"]
    args = faults(tmp_path, {"device": "auto", "launcher.gpu_request": ways, "+env.SEEN": "a b"})
    command = [sys.executable, "-m", "launcher", *map(str, args), "launcher=slurm"]
    command += ["launcher.in_allocation=true"] if own else []
    asks = ["--gres=gpu:2", "--mem=100"] if own else ["--ntasks=3", "--mem-per-cpu=10"]
    outer = slurm.run(
        "sbatch",
        "--parsable",
        f"--chdir={ROOT}",
        f"--output={tmp_path}/outer.log",
        *asks,
        f"--wrap={shlex.join(command)}",
    )
    assert slurm.await_end(outer) == ["COMPLETED"], (tmp_path / "outer.log").read_text()
    table = results.load(tmp_path / "sweep")
    assert list(table["SLURM_JOB_ID"] == outer) == [own] * len(ways)
    assert all(len(devices.split(",")) == 2 for devices in table["CUDA_VISIBLE_DEVICES"])
    assert set(table["SEEN"]) == {"a b"}


@pytest.mark.parametrize(("accounting", "end"), [(False, "left the queue"), (True, "ended as CANCELLED")])
def test_a_job_that_slurm_has_forgotten(start_cluster, tmp_path, accounting, end):
    with start_cluster(accounting, min_job_age=2) as cluster:
        job = detach(cluster, tmp_path, "error", "none", "gate")
        wait_until(lambda: pids(tmp_path, "gate"))  # past a failed point, with no launcher
        with locking.lock(SweepFolder(tmp_path / "sweep")):  # or the job would record how it ended
            cluster.run("scancel", "--me")
            wait_until(lambda: not cluster.states(job))
        env = cluster.env
        if accounting:  # ask from a login node of another cluster, which shares the database
            elsewhere = (cluster.home / "slurm.conf").read_text().replace("=private", "=elsewhere")
            (cluster.home / "elsewhere.conf").write_text(elsewhere)
            env = env | {"SLURM_CONF": str(cluster.home / "elsewhere.conf"), "SLURM_CLUSTERS": "private"}
        assert launcher("status", tmp_path / "sweep", env=env).returncode == 1
    table = pd.read_csv(tmp_path / "sweep" / "results.csv")
    assert list(table["status"]) == ["failed", "ok", "cancelled"]
    assert table["reason"][2].startswith(f"Slurm job {job} {end} while this point ran")
