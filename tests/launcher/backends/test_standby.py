"""A standby keeps real ranks from one run to the next, and recovers as any job does."""

import time
from contextlib import closing

import pytest

from launcher.backends.standby import Standby
from launcher.cli import main
from launcher.run import run
from results.store.folder import SweepFolder
from tests.launcher.harness import alive, faults, wait_until


@pytest.fixture
def rounds(tmp_path):
    """Plans these points, and returns a function that runs the next few of them on one standby."""

    def start(*points):
        assert main([*map(str, faults(tmp_path, *points)), "dry_run=true"]) == 0
        folder = SweepFolder(tmp_path / "sweep")
        by_tag = sorted(folder.plan.points, key=lambda point: point.config["workload"]["tag"])

        def run_next(count=1):
            chosen = [by_tag.pop(0) for _ in range(count)]
            return run(folder, chosen, standby=standby)

        return run_next

    with closing(Standby()) as standby:
        start.standby = standby
        yield start


def test_ranks_stay_between_runs_until_the_standby_is_closed(rounds):
    run_next = rounds("none", "none", "none", {"n_gpus": 1}, {"n_gpus": 1})
    rows = [*run_next(), *run_next(2), *run_next(), *run_next()]
    assert [row["status"] for row in rows] == ["ok"] * 5 and [row["ranks"] for row in rows] == [2, 2, 2, 1, 1]
    pids = [row["pid"] for row in rows]
    assert pids[0] == pids[1] == pids[2] != pids[3] == pids[4] and alive(pids[4])
    rounds.standby.close()
    wait_until(lambda: not alive(pids[4]), 20)


@pytest.mark.long
def test_a_fault_in_a_later_run_costs_only_its_point(rounds):
    hang = {"workload.fault": "hang", "timeout": 5}
    run_next = rounds("none", "kill", "none", hang, "none", "kill_runner", "none", {"+env.SEEN": "yes"})
    rows = [*run_next(), *run_next(), *run_next(2), *run_next(), *run_next(2), *run_next()]
    assert [row["status"] for row in rows] == ["ok", "failed", "ok", "timeout", "ok", "failed", "ok", "ok"]
    assert rows[-1]["SEEN"] == "yes"


@pytest.mark.long
def test_waiting_for_the_next_run_is_no_part_of_a_points_timeout(rounds):
    run_next = rounds({"timeout": 10}, "none")
    (first,) = run_next()
    time.sleep(12)
    (second,) = run_next()
    assert (first["status"], second["status"], second["pid"]) == ("ok", "ok", first["pid"])
