"""Only a job's current runner writes its rows. test_cut_off.py has the same on real nodes."""

import pytest

from launcher.node.relaunch import claim
from results.store.fence import RUNNER_VARIABLE, Replaced
from results.store.folder import SweepFolder
from results.store.records import Ending, JobKind, RankRecord, Status
from tests.launcher.harness import alive, background, faults, pids, statuses, wait_until
from tests.results.made_up import MadeUp

FIRST, SECOND = "00-single", "01-ulysses2"


@pytest.fixture
def folder(tmp_path):
    folder = MadeUp(tmp_path, "degree=1,2").folder
    folder.new_job(JobKind.BATCH, [[FIRST, SECOND]])
    return folder


@pytest.fixture
def start(folder, monkeypatch):
    """Starts a runner of the folder's first job, and returns the folder as one of its ranks opens it."""

    def start_runner(restarts, slurm_id="7"):
        with monkeypatch.context() as runner:
            for name, value in {"SLURM_JOB_ID": slurm_id, "SLURM_RESTART_COUNT": restarts}.items():
                runner.setenv(name, str(value))
            runner.setenv(RUNNER_VARIABLE, "")
            SweepFolder(folder.path).take_over(folder.jobs()[0])
            return SweepFolder(folder.path)

    return start_runner


def assert_cannot_write(rank, point):
    for write in (
        lambda: rank.write_record(point, RankRecord(0, "old", 0.0, Status.FAILED)),
        lambda: rank.write_ending(point, Ending(Status.FAILED, "too late")),
        lambda: rank.output(point),
    ):
        with pytest.raises(Replaced):
            write()


def test_a_requeue_replaces_the_runner_of_that_job_alone(folder, start):
    old, other_of_the_array = start(0), start(0, slurm_id="8")
    new, its_second_node = start(1), start(1)
    assert_cannot_write(old, FIRST)
    assert not folder.started(FIRST)
    with pytest.raises(Replaced):
        start(0)  # it was slow to start
    for rank in (new, its_second_node, other_of_the_array):
        rank.write_record(FIRST, RankRecord(0, "node", 0.0))


def test_a_runner_loses_the_points_that_were_ended_or_given_to_a_later_job(folder, start):
    rank = start(0)
    folder.write_ending(FIRST, Ending(Status.CANCELLED, "its job ended"))
    assert_cannot_write(rank, FIRST)
    folder.set_aside(FIRST)
    folder.new_job(JobKind.BATCH, [[FIRST]])
    assert_cannot_write(rank, FIRST)
    rank.write_record(SECOND, RankRecord(0, "node", 0.0))


def test_a_requeued_job_runs_again_only_the_failure_that_a_lost_node_caused(folder):
    folder.write_ending(FIRST, Ending(Status.FAILED, "rank 0: ValueError"))
    folder.write_ending(SECOND, Ending(Status.FAILED, "node n2 did not answer", lost_node=True))
    assert [point.id for point in claim(folder, folder.jobs()[0], folder.plan.points)] == [SECOND]


def test_ranks_stop_when_another_launcher_takes_their_points(tmp_path):
    """That can happen on a file system without locks."""
    with background(*faults(tmp_path, "gate", "none"), "n_gpus=1") as process:
        wait_until(lambda: pids(tmp_path, "gate") or process.poll() is not None)
        folder = SweepFolder(tmp_path / "sweep")
        folder.new_job(JobKind.LOCAL, folder.jobs()[0].tasks)
        output = process.communicate(timeout=120)[0]
    assert "another launcher has taken over" in output and not any(map(alive, pids(tmp_path, "gate")))
    assert statuses(folder.path) == ["running", "pending"]
