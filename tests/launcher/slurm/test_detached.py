"""A detached sweep's CSV files are complete after its last job, on a real Slurm and with no verb run."""

import subprocess

import pandas as pd
import pytest

from launcher.cli import main
from results.store.folder import SweepFolder
from tests.launcher.harness import faults, pids, wait_until
from tests.support import ROOT

ONE = {"n_gpus": 1}
GATE = ONE | {"workload.fault": "gate"}
HOLD = "+launcher.sbatch.hold=true"
DEMANDS_GPUS = """\
function slurm_job_submit(job, partitions, user)
  if job.tres_per_node then return slurm.SUCCESS end
  slurm.log_user("every job needs a GPU here")
  return slurm.ERROR
end
function slurm_job_modify(job, record, partitions, user) return slurm.SUCCESS end
"""


@pytest.fixture
def slurm(cluster, reach):
    return reach(cluster)


def detach(tmp_path, points, *overrides, out="sweep"):
    args = [*map(str, faults(tmp_path, *points, out=out)), "launcher=slurm", "launcher.detach=true"]
    assert main([*args, *overrides]) == 0
    folder = SweepFolder(tmp_path / out)
    return folder, folder.jobs()[-1].slurm_id


def table_after_last_job(slurm, folder):
    wait_until(lambda: not slurm.run("squeue", "-h"), 180)
    table = pd.read_csv(folder.results_csv, dtype=str)
    assert list(pd.read_csv(folder.summary_csv)["status"]) == list(table["status"])
    assert not folder.reserve.file.exists()
    return table


def closing_job_ran(folder):
    return any(folder.path.glob("jobs/*/closing.log"))


def test_the_last_job_writes_the_files_and_cancels_the_closing_job(slurm, tmp_path, monkeypatch):
    def git(*words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    git("init")
    git("commit", "--allow-empty", "-m", "at submission")
    points = ONE, ONE | {"workload.fault": "error"}
    folder, job = detach(tmp_path, points, HOLD, "isolate=true", out="flux, 50%j")
    names = sorted(set(slurm.run("squeue", "-h", "-o", "%j").split()))
    assert names[0].startswith("flux_50_j-") and names == [names[0], f"{names[0]}-csv"]
    git("commit", "--allow-empty", "-m", "while it waits")
    slurm.run("scontrol", "release", job)

    table = table_after_last_job(slurm, folder)
    assert list(table["status"]) == ["ok", "failed"] and not closing_job_ran(folder)
    assert slurm.states(job).count("COMPLETED") == slurm.states(job).count("FAILED") == 1
    assert list(table["slurm_job_id"]) == [f"{job}_0", f"{job}_1"]
    assert set(table["commit"]) == {git("rev-parse", "HEAD")[:12]} and set(table["sweep"]) == {"flux, 50%j"}
    assert table["started_at"].notna().all() and table["torch_version"].notna().all()


@pytest.mark.parametrize(
    ("override", "status", "reason"),
    [
        ("launcher.setup=[false]", "failed", 'the set-up line "false" ended with code 1'),
        ("launcher.setup=['kill -KILL $$']", "failed", "ended as FAILED"),
        (HOLD, "cancelled", "ended as CANCELLED before this point started"),
    ],
    ids=["set-up fails", "killed", "cancelled while waiting"],
)
def test_the_closing_job_writes_them_if_the_last_job_cannot(slurm, tmp_path, override, status, reason):
    folder, job = detach(tmp_path, [ONE], override)
    if override == HOLD:
        slurm.run("scancel", job)
    table = table_after_last_job(slurm, folder)
    assert table["status"][0] == status and reason in table["reason"][0] and closing_job_ran(folder)


def test_an_append_has_one_closing_job_that_waits_for_every_job_and_cancel_ends_it(slurm, tmp_path):
    folder, first = detach(tmp_path, [ONE], HOLD)
    _, second = detach(tmp_path, [ONE, ONE], HOLD, "append=true", "launcher.job_name=more")
    [closing] = [line for line in slurm.run("squeue", "-h", "-o", "%j %E").splitlines() if "-csv" in line]
    assert closing.startswith("more-") and f"afterany:{first}" in closing and f"afterany:{second}" in closing
    assert main(["cancel", str(folder.path)]) == 0
    assert not slurm.run("squeue", "-h") and not closing_job_ran(folder)


@pytest.mark.long
def test_a_requeue_ends_no_point_and_cancelling_all_of_a_users_jobs_does(slurm, tmp_path):
    folder, job = detach(tmp_path, [GATE, ONE], "isolate=true", "launcher.max_jobs=1")
    wait_until(lambda: pids(tmp_path, "gate"))
    slurm.run("scontrol", "hold", f"{job}_1")
    slurm.run("scontrol", "requeue", f"{job}_0")
    wait_until(lambda: slurm.states(job) == ["PENDING"] * 2, 60)
    assert not list(folder.path.glob("points/*/ending.json"))

    (tmp_path / "gate.pids").unlink()
    slurm.run("scontrol", "update", f"job={job}_0", "StartTime=now")
    wait_until(lambda: pids(tmp_path, "gate"))
    slurm.run("scancel", "--me")
    table = table_after_last_job(slurm, folder)
    assert list(table["status"]) == ["cancelled"] * 2 and not closing_job_ran(folder)
    assert "while this point ran" in table["reason"][0]


@pytest.mark.long
def test_a_job_that_slurm_ends_at_its_time_limit(slurm, tmp_path):
    folder, job = detach(tmp_path, [GATE, ONE])
    wait_until(lambda: pids(tmp_path, "gate"))
    slurm.run("scontrol", "update", f"job={job}", "EndTime=now+1")  # sooner than the runner expects
    table = table_after_last_job(slurm, folder)
    assert list(table["status"]) == ["timeout", "cancelled"] and "ended as TIMEOUT" in table["reason"][0]


@pytest.mark.long
def test_a_node_fails_at_a_site_that_takes_no_job_without_a_gpu(start_cluster, reach, tmp_path):
    with start_cluster(job_submit=DEMANDS_GPUS) as site:
        reach(site)
        folder, job = detach(tmp_path, [GATE | {"device": "auto"}], "launcher.max_requeues=0")
        wait_until(lambda: pids(tmp_path, "gate"))
        node = site.run("squeue", "-h", "-o", "%N", "-j", job)
        site.run("scontrol", "update", f"node={node}", "state=down", "reason=test")
        table = table_after_last_job(site, folder)
    assert table["status"][0] == "failed" and "ended as NODE_FAIL" in table["reason"][0]
