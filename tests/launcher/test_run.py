"""`run(folder, points)`, as a caller without a terminal uses it."""

import pytest

from launcher.monitor import locking
from launcher.monitor.progress import Listener
from launcher.run import run
from results.store.folder import SweepFolder
from tests.support import plan

SMALL = "workload=attention", "workload.seq_len=32", "repeats=1", "device=cpu"


class Finished(Listener):
    def __init__(self):
        self.points = []

    def changed(self, merge, point):
        if merge.states[point].final:
            self.points.append(point)


def test_it_runs_only_the_given_points_and_prints_nothing(tmp_path, capfd):
    folder = SweepFolder.create(tmp_path / "sweep", plan(*SMALL, "seed=0,1"))
    first, second = folder.plan.points
    listener = Finished()
    (row,) = run(folder, [second], listener)
    assert (row["point"], row["status"]) == (second.id, "ok") and row["latency_s"] > 0
    assert listener.points == [second.id] and not folder.started(first.id)
    assert capfd.readouterr() == ("", "")
    assert not folder.reserve.file.exists() and not folder.locked


def test_it_leaves_a_folder_to_the_launcher_that_has_it(tmp_path):
    folder = SweepFolder.create(tmp_path / "sweep", plan(*SMALL))
    with locking.lock(SweepFolder(folder.path)), pytest.raises(locking.Busy):
        run(folder, folder.plan.points)
