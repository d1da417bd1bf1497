"""Nodes that lose their network, and still see the sweep folder."""

import os
import sys

import pytest

import results
from results.store.folder import SweepFolder
from tests.launcher.harness import alive, faults, pids, statuses, wait_until
from tests.launcher.slurm import hosts as private_hosts

pytestmark = pytest.mark.long


@pytest.fixture
def hosts():
    if reason := private_hosts.why_not():
        (pytest.fail if os.environ.get("REQUIRE_SLURM") else pytest.skip)(reason)
    with private_hosts.start() as running:
        running.env["PYTHONPATH"] = os.pathsep.join(sys.path)
        yield running


def submit(hosts, folder, *overrides):
    """Returns the job's id once its second point, of three, waits for the file `open`."""
    args = (*faults(folder, "none", "gate", "none"), "launcher=slurm", "launcher.detach=true", *overrides)
    hosts.run(sys.executable, "-m", "launcher", *args)
    wait_until(lambda: pids(folder, "gate"))
    return SweepFolder(folder / "sweep").jobs()[0].slurm_id


def give_up_on(hosts, node, job):
    """As Slurm does once SlurmdTimeout has passed, but the requeued job need not wait."""
    hosts.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=silent")
    wait_until(lambda: hosts.states(job) == ["PENDING"], 120)
    hosts.run("scontrol", "update", f"JobId={job}", "StartTime=now+3")


def test_a_runner_that_slurm_has_replaced_writes_nothing(hosts, tmp_path):
    path, job = tmp_path / "sweep", submit(hosts, tmp_path, "n_gpus=1")
    old_rank = pids(tmp_path, "gate")[0]
    hosts.plug("n1", "down")
    give_up_on(hosts, "n1", job)
    wait_until(lambda: len(pids(tmp_path, "gate")) == 4)  # n2 has reached the same point
    wait_until(lambda: not alive(old_rank), 60)
    (tmp_path / "open").touch()

    assert hosts.await_end(job) == ["COMPLETED"] and statuses(path) == ["ok"] * 3
    folder = SweepFolder(path)
    assert [folder.record(point.id, 0).host for point in folder.plan.points] == ["n1", "n2", "n2"]


def test_every_row_names_the_node_that_was_cut_off(hosts, tmp_path):
    path = tmp_path / "sweep"
    job = submit(hosts, tmp_path, "launcher.gpus_per_node=1", "launcher.connect_timeout=20", "timeout=20")
    hosts.plug("n2", "down")
    wait_until(lambda: statuses(path)[1] == "failed")
    hosts.plug("n2", "up")
    hosts.await_end(job)
    hosts.run(sys.executable, "-m", "launcher", "status", path, check=False)
    table = results.load(path)
    assert list(table["status"]) == ["ok", "failed", "cancelled"]
    assert all("node n2 did not answer" in reason for reason in table["reason"][1:])
