"""The batch script's requeueing, on a real Slurm with a shell script for a runner, and the runner's clock."""

import subprocess
import time

import pytest

from launcher.cli import main
from launcher.slurm import client, requeue
from launcher.slurm.keys import SlurmSchema
from results.store.folder import SweepFolder
from tests.launcher.harness import faults, statuses, wait_until

ASKS = 'touch "$SHARDSWEEP_REQUEUE_FILE"'


def submit(folder, runner, *overrides, points=1):
    """Submits a job for each point, in which the shell lines `runner` stand in for Python. Returns the id."""
    folder.mkdir(exist_ok=True)
    (folder / "python").write_text(f"#!/bin/sh\ncd '{folder}'\n{runner}\n")
    (folder / "python").chmod(0o755)
    args = [*map(str, faults(folder, *["none"] * points, out="it's $HOME")), "isolate=true", *overrides]
    assert main([*args, "launcher=slurm", "launcher.detach=true", f"launcher.python={folder}/python"]) == 0
    return SweepFolder(folder / "it's $HOME").jobs()[0].slurm_id


def settled(cluster, job):
    """Each job's state and its count of restarts, once none is running or waiting for its first start."""

    def look():
        asked = ("--noheader", "--array", "--states=all", "--sort=i", "--Format=State:/,RestartCnt:")
        found = cluster.run("squeue", *asked, f"--jobs={job}").split()
        return not any(one.startswith(("RUNNING", "COMPLETING", "PENDING/0")) for one in found) and found

    return wait_until(look, 120)


def test_the_script_requeues_only_the_job_that_asks_and_no_cancelled_one(cluster, reach, tmp_path):
    reach(cluster)
    # Slurm gives the last job of an array the id of the whole.
    last_asks = (
        f'[ "$SLURM_ARRAY_TASK_ID" = 1 ] && {ASKS} && sleep 1; echo "$SLURM_JOB_END_TIME" >end; exit 3'
    )
    array = submit(tmp_path / "array", last_asks, "launcher.time=10", "launcher.setup=['set -eu']", points=2)
    # This script outlives scancel's SIGTERM, as one might by a moment.
    cancels = f'{ASKS}; scancel "$SLURM_JOB_ID"; exit 1'
    cancelled = submit(tmp_path / "cancelled", cancels, """launcher.setup=['trap "" TERM']""")

    assert settled(cluster, array) == ["FAILED/0", "PENDING/1"]
    assert int((tmp_path / "array" / "end").read_text()) == pytest.approx(time.time() + 600, abs=120)
    assert settled(cluster, cancelled) == ["CANCELLED/0"]


@pytest.mark.long
def test_a_job_that_is_warned_of_preemption_leaves_at_once(cluster, reach, tmp_path):
    reach(cluster)
    waits, grace = "touch started; exec sleep 300", "launcher.partition=grace"
    late = f"launcher.setup=['touch {tmp_path}/late/started; until [ -e {tmp_path}/go ]; do sleep .1; done']"
    jobs = {
        "plain": submit(tmp_path / "plain", waits, grace),
        "barred": submit(tmp_path / "barred", waits, grace, "+launcher.sbatch.no-requeue=true"),
        "spent": submit(
            tmp_path / "spent", waits, grace, "launcher.max_requeues=0", "+launcher.sbatch.requeue=true"
        ),
        "late": submit(tmp_path / "late", waits, grace, late),  # still in its set-up
    }
    wait_until(lambda: all((tmp_path / name / "started").exists() for name in jobs), 120)
    cluster.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    wait_until(lambda: "N/A" not in cluster.run("squeue", "-h", "-O", "PreemptTime", "-j", jobs["late"]), 120)
    (tmp_path / "go").touch()

    ends = {name: settled(cluster, job)[0] for name, job in jobs.items()}
    assert ends == {
        "plain": "PENDING/1",
        "barred": "CANCELLED/0",
        "spent": "CANCELLED/0",
        "late": "PENDING/1",
    }
    main(["status", str(barred := tmp_path / "barred" / "it's $HOME")])
    assert statuses(barred) == ["cancelled"]


def test_the_script_waits_while_slurm_is_still_signalling(tmp_path):
    """Slurm shows that state for as long as a node is slow to answer."""
    slurm = [
        "squeue() { [ -e asked ] && echo 'RUNNING|1' || { touch asked; echo 'SIGNALING|1'; }; }",
        'scontrol() { echo "$@"; }',
    ]
    script = requeue.preamble(tmp_path, SlurmSchema.of({"max_requeues": 1}), in_array=False)
    done = subprocess.run(
        ["bash", "-c", "\n".join(["SLURM_JOB_ID=7", *slurm, *script])], cwd=tmp_path, capture_output=True
    )
    assert done.stdout == b"requeue 7\n"


def test_a_runner_that_cannot_ask_its_script_for_a_requeue_says_so(monkeypatch):
    monkeypatch.delenv("SHARDSWEEP_REQUEUE_FILE", raising=False)
    with pytest.raises(client.SlurmError, match="did not reach the runner"):
        requeue.request()


@pytest.mark.parametrize(
    ("variable_s", "squeue", "stops"),
    [
        (10, None, True),
        (100, None, False),
        (None, None, False),
        (10, "1:00:00", False),  # the limit has been raised
        (100, "0:10", True),
        (None, "INVALID", True),
        (None, "UNLIMITED", False),
    ],
)
def test_the_clock_goes_by_squeue_or_else_by_the_variable(monkeypatch, variable_s, squeue, stops):
    def ask(*command):
        if squeue is None:
            raise client.SlurmError("squeue is not on this machine's PATH")
        return squeue

    monkeypatch.setattr(client, "ask", ask)
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + variable_s) if variable_s else "")
    assert requeue.Clock("1")() == stops
