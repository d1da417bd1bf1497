"""Sweeps on a real Slurm."""

import re
import shutil
import signal

import pandas as pd
import pytest

from launcher.cli import main
from results import load
from results.store.folder import SweepFolder
from results.store.records import Ending, RankRecord
from tests.launcher.harness import background, container, faults, statuses, wait_until
from tests.results.made_up import MadeUp
from tests.support import Sweep, launcher, long, released_project

SLURM = ("launcher=slurm", "launcher.gpus_per_node=4")
AWKWARD = """it's a "sweep" of 100%j $HOME #1"""
# Each of these would break the job, or move it, if it got through.
LEFT_OVER = {
    "SLURM_JOB_ID": "999999",
    "SLURM_NTASKS": "5",
    "SLURM_MEM_PER_CPU": "1",
    "SLURM_MEM_PER_NODE": "1",
    "SLURM_ARRAY_TASK_ID": "7",
    "SBATCH_PARTITION": "nowhere",
    "CUDA_VISIBLE_DEVICES": "7",
}


@pytest.fixture(scope="module")
def sweep(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "conf" / "site").mkdir(parents=True)
    (folder / "conf" / "site" / "ours.yaml").write_text(
        "# @package launcher\npartition: other\ngpu_type: toy\nsetup: ['export SEEN=set-up']\n"
    )
    on_two_nodes = [{"n_gpus": 6, "workload.fault": fault} for fault in ("error", "kill", "none")]
    points = [{"device": "auto"} | point for point in [{"n_gpus": 2}, *on_two_nodes]]
    args = (*faults(folder, *points, out=AWKWARD), *SLURM, "site=ours")
    return Sweep(folder / AWKWARD, launcher(*args, env=cluster.env | LEFT_OVER))


def test_ranks_get_the_nodes_and_gpus_of_the_plan(sweep):
    rows = sweep.rows(status="ok")
    columns = ["ranks", "SLURM_JOB_NUM_NODES", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "SEEN"]
    expected = [[2, "1", "2", "127.0.0.1", "set-up"], [6, "2", "3", "127.0.0.1", "set-up"]]
    assert rows[columns].values.tolist() == expected, sweep.process.stdout
    assert [len(devices.split(",")) for devices in rows["CUDA_VISIBLE_DEVICES"]] == [2, 3]


def test_a_fault_on_the_second_node_costs_one_point_and_fails_the_job(sweep, cluster):
    reasons = list(sweep.rows(status="failed")["reason"])
    assert reasons == ["rank 5: ValueError: the real cause", "rank 5: killed by SIGKILL"]
    assert sweep.process.returncode == 1
    ids = re.findall(r"Submitted job (\d+)", sweep.process.stdout)
    assert [cluster.await_end(job) for job in ids] == [["COMPLETED"], ["FAILED"]]


def test_the_last_paragraph_says_that_points_ran_on_the_cpu(sweep):
    last = sweep.process.stdout.split("\n\n")[-1]
    assert last.startswith("warning: 2 of 4 points ran on the CPU: the job reserved GPUs, but torch")


def test_logs_and_scripts_stay_in_the_folder(sweep):
    assert (
        len(list(sweep.path.glob("jobs/*/task0.log"))) == len(list(sweep.path.glob("jobs/*/sbatch.sh"))) == 2
    )
    assert {path.name for path in sweep.path.parent.iterdir()} == {"conf", AWKWARD}
    assert not list(sweep.path.rglob("*.pkl"))


def test_a_job_cannot_see_the_processes_of_the_machine(slurm):
    seen = slurm.run("srun", "sh", "-c", "cat /proc/[0-9]*/comm").split()
    assert "slurmd" in seen and "slurmctld" not in seen and not any("py" in name for name in seen)


def test_a_refusal_is_sbatchs_own_message(slurm, tmp_path):
    done = launcher(*faults(tmp_path, "none"), *SLURM, "launcher.partition=nowhere", env=slurm.env)
    assert done.returncode == 2
    assert "invalid partition specified: nowhere" in done.stderr and len(done.stderr.splitlines()) == 1
    assert not (tmp_path / "sweep").exists()


@pytest.mark.long
def test_a_refused_retry_leaves_every_row_as_it_was(slurm, tmp_path):
    path, args = tmp_path / "sweep", faults(tmp_path, "none", "none", "none")
    assert launcher(*args, *SLURM, "launcher.partition=nowhere", "dry_run=true").returncode == 0
    folder = SweepFolder(path)
    for point, status in zip(folder.plan.points, ("timeout", "oom"), strict=False):
        folder.write_ending(point.id, Ending(status, "as before"))
    done = launcher("resume", path, "--retry-failed", env=slurm.env)
    assert done.returncode == 2 and "invalid partition" in done.stderr
    assert statuses(path) == list(pd.read_csv(folder.results_csv)["status"]) == ["timeout", "oom", "pending"]


def test_waiting_jobs_say_why_and_only_this_sweeps_are_cancelled(slurm, tmp_path):
    path, too_many_nodes = tmp_path / "sweep", {"n_gpus": 12, "workload.tag": [1, 2, 3, 4]}
    bystander = slurm.run("sbatch", "--parsable", "--hold", "--wrap=true")
    refused = {"launcher.partition": "nowhere"}
    with background(
        *faults(tmp_path, too_many_nodes, refused), *SLURM, "isolate=true", env=slurm.env
    ) as process:
        assert any("is PENDING (Partition" in line for line in process.stdout)
        process.send_signal(signal.SIGINT)
        said = process.stdout.read()
        assert process.wait() == 130
    ours = [job.slurm_id for job in SweepFolder(path).jobs() if job.slurm_id]
    assert f"Still queued or running in Slurm: 4 points (job ids: {', '.join(ours)})" in said
    assert f"shardsweep cancel {path}" in said and f"shardsweep resume {path}" in said
    assert [slurm.states(job) for job in ours] == [["PENDING"] * 3, ["PENDING"]]  # MaxArraySize is 3

    assert "is PENDING (Partition" in launcher("status", path, env=slurm.env).stdout
    reasons = pd.read_csv(path / "results.csv")["reason"]
    assert reasons[1].startswith(f"Slurm job {ours[0]}_1 is PENDING") and "invalid partition" in reasons[4]

    without_slurm = launcher("resume", path, env=slurm.env | {"PATH": str(tmp_path)})
    assert without_slurm.returncode == 2 and statuses(path) == ["pending"] * 4 + ["failed"]

    assert launcher("cancel", path, env=slurm.env).returncode == 0
    assert statuses(path) == ["cancelled"] * 4 + ["failed"]
    assert slurm.run("squeue", "-h", "-o", "%i") == bystander


@pytest.mark.long
def test_a_script_that_the_first_release_wrote_still_runs(slurm, tmp_path):
    folder = released_project(tmp_path) / "slurm"
    job = slurm.run("sbatch", "--parsable", folder / "jobs/001-batch/sbatch.sh")
    assert slurm.await_end(job) == ["COMPLETED"] and statuses(folder) == ["ok"]


@pytest.mark.long
def test_a_wrapper_goes_before_the_command_on_every_node(slurm, tmp_path):
    wrapper, inside = container(tmp_path)
    args = *faults(tmp_path, "none"), "launcher=slurm", "launcher.gpus_per_node=1", wrapper
    done = launcher(*args, cwd=tmp_path, env=slurm.env)
    row = Sweep(tmp_path / "sweep", done).row()
    assert row["status"] == "ok", done.stdout + done.stderr
    assert (row["SLURM_JOB_NUM_NODES"], row["file"]) == ("2", f"{inside}/tests/launcher/faulty.py")


@pytest.mark.long
def test_a_sweep_grows_and_is_retried_in_the_queue(slurm, tmp_path):
    path, one = tmp_path / "sweep", {"n_gpus": 1}
    held = (*SLURM, "+launcher.sbatch.hold=true", "launcher.detach=true")
    assert launcher(*faults(tmp_path, one), *held, env=slurm.env).returncode == 0
    grown = launcher(*faults(tmp_path, one, one), *held, "launcher.time=9", "append=true", env=slurm.env)
    assert "Appending 1 point to the sweep's 1; 1 to run" in grown.stdout, grown.stderr
    assert [job.tasks for job in SweepFolder(path).jobs()] == [[["00-single"]], [["01-single"]]]

    MadeUp.of(SweepFolder(path)).finish("00-single", 2.0)
    assert launcher("resume", path, "--retry", "00-single", "--detach", env=slurm.env).returncode == 0
    assert SweepFolder(path).jobs()[-1].tasks == [["00-single"]]
    assert "its retry is cancelled" in launcher("cancel", path, env=slurm.env).stdout
    assert load(path)["latency_s"][0] == 2


def test_a_copy_whose_original_has_gone_does_not_blame_its_points(cluster, reach, tmp_path, monkeypatch):
    reach(cluster)
    monkeypatch.setattr("launcher.slurm.closing.submit", lambda folder: None)  # it would end the point
    assert (
        main([*map(str, faults(tmp_path, "none")), *SLURM, "launcher.detach=true", "launcher.python=true"])
        == 0
    )
    folder = SweepFolder(tmp_path / "sweep")
    assert cluster.await_end(folder.jobs()[0].slurm_id) == ["COMPLETED"]
    folder.write_record(folder.plan.points[0].id, RankRecord(0, "n1", 0.0))
    copy = shutil.copytree(folder.path, tmp_path / "copy")
    shutil.rmtree(folder.path)
    assert main(["status", str(copy)]) == 1 and statuses(copy) == ["cancelled"]


@pytest.mark.parametrize("verb", [long(["status"]), ["cancel"], long(["resume", "--detach"])], ids=" ".join)
def test_a_copy_of_a_folder_leaves_the_originals_jobs_alone(cluster, reach, tmp_path, capsys, verb):
    original, copy = tmp_path / "sweep", tmp_path / "copy"
    keys = (*SLURM, "launcher.detach=true", "launcher.setup=['sleep 300']")
    reach(cluster)
    assert main([*map(str, faults(tmp_path, "none", "none")), *keys]) == 0
    folder = SweepFolder(original)
    job, first = folder.jobs()[0].slurm_id, folder.plan.points[0].id
    wait_until(lambda: cluster.states(job) == ["RUNNING"], 60)
    folder.write_record(first, RankRecord(0, "n1", 0.0))
    shutil.copytree(original, copy)

    main([verb[0], str(copy), *verb[1:]])
    whose = f"a copy of {original}, whose Slurm jobs write there and are left alone (job ids: {job})"
    assert whose in " ".join(capsys.readouterr().out.split())
    assert cluster.states(job) == ["RUNNING"] and statuses(original) == ["running", "pending"]
    expected = {"status": ["cancelled", "pending"], "cancel": ["cancelled"] * 2, "resume": ["pending"] * 2}
    assert statuses(copy) == expected[verb[0]]
    assert len(SweepFolder(copy).jobs()) == 1 + (verb[0] == "resume")

    assert main(["cancel", str(original.rename(tmp_path / "moved"))]) == 0  # a moved folder keeps its jobs
    assert cluster.await_end(job) == ["CANCELLED"]
