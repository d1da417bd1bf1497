"""Whatever goes wrong in a rank costs one point, and the row names the rank and the cause."""

import json
import os
import signal
import subprocess
import sys

import pandas as pd
import pytest
import torch

from launcher.node import diagnosis, runner
from launcher.node.diagnosis import Report
from results.store.folder import SweepFolder
from results.store.records import JobKind
from tests.launcher import faulty
from tests.launcher.harness import alive, faults, pids
from tests.support import ROOT, Sweep, launcher, long, long_except, plan
from workloads.runtime import processes


def late(fault):
    """After a sound point, so that the short timeout does not have to cover the start of new ranks."""
    return "none", {"workload.fault": fault, "timeout": 6}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, long_run):
    folder = tmp_path_factory.mktemp("faults")
    points = [
        *("error", "kill", "deaf", "orphan"),
        {"workload.fault": "allocate", "workload.amount": 2**60},
        *late("hang"),
        *("kill_runner", "none"),
    ]
    if long_run:
        points += ["segfault", "exit", "nccl_error", *late("freeze"), *late("chain"), *late("slow"), "none"]
        points.append({"workload.fault": "suspend_once", "workload.amount": 5, "timeout": 4})
    (temporary := folder / ("too long for the path of a socket " * 3)).mkdir()
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "2,3,5,7", "TMPDIR": str(temporary)}
    return Sweep(folder / "sweep", launcher(*faults(folder, *points), "n_gpus=3", "workload.rank=1", env=env))


def row_of(sweep, fault):
    return sweep.row({"workload.fault": fault})


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("error", "failed", "rank 1: ValueError: the real cause"),
        ("deaf", "failed", "rank 1: ValueError: the real cause"),
        ("kill", "failed", "rank 1: killed by SIGKILL"),
        long("segfault", "failed", "rank 1: killed by SIGSEGV"),
        long("exit", "failed", "rank 1: exited with code 0"),
        ("allocate", "oom", "rank 1: RuntimeError"),
        long("nccl_error", "oom", "rank 1: DistBackendError"),
        ("hang", "timeout", "rank 1: no result within timeout=6 s; it is at faulty.py:"),
        long("chain", "timeout", "rank 1: no result within timeout=6 s; it is at faulty.py:"),
        long("freeze", "timeout", "rank 1: no result within timeout=6 s; it does not respond"),
        long("slow", "timeout", "no result within timeout=6 s, though the ranks were still at work"),
        ("kill_runner", "failed", "the job's runner ended with code -9"),
    ],
)
def test_row_names_the_rank_and_the_cause(sweep, fault, status, reason):
    row = row_of(sweep, fault)
    assert (row["status"], row["reason"][: len(reason)]) == (status, reason)


def test_sound_points_run_and_the_exit_status_tells(sweep, long_run):
    assert list(sweep.rows({"workload.fault": "none"})["status"]) == ["ok"] * (6 if long_run else 2)
    assert sweep.process.returncode == 1
    assert "Traceback" not in sweep.process.stderr


@pytest.mark.parametrize("fault", long_except(["hang", "freeze"], "hang"))
def test_a_timeout_leaves_every_ranks_stack(sweep, fault):
    logs = [sweep.path / "points" / row_of(sweep, fault)["point"] / f"rank{rank}.log" for rank in range(3)]
    assert f"in {fault}" in logs[1].read_text()
    assert "in all_reduce" in logs[0].read_text() and "in all_reduce" in logs[2].read_text()


@pytest.mark.parametrize(("fault", "count"), [("deaf", 3), ("orphan", 2)])
def test_no_rank_or_child_of_one_is_left(sweep, fault, count):
    noted = pids(sweep.path.parent, fault)
    assert len(noted) == count and not any(map(alive, noted))


@pytest.mark.long
def test_a_suspended_point_is_run_again_and_does_not_time_out(sweep):
    row = row_of(sweep, "suspend_once")
    assert row["status"] == "ok" and "frozen" not in str(row["reason"])
    first = json.loads((sweep.path / "attempts" / f"{row['point']}.1" / "rank0.json").read_text())
    assert "the ranks were frozen for about" in first["reason"]


@pytest.mark.long
def test_a_point_that_is_stopped_at_every_try_is_flagged(hybrids):
    assert hybrids["status"][4] == "ok" and "so the latency may be too long" in hybrids["reason"][4]


def test_ranks_get_the_visible_devices_untouched(sweep):
    assert set(sweep.rows(status="ok")["CUDA_VISIBLE_DEVICES"]) == {"2,3,5,7"}


@pytest.fixture(scope="module")
def hybrids(tmp_path_factory, long_run):
    folder = tmp_path_factory.mktemp("hybrids")
    hybrid = {"degree": 2, "parallel.ring": 2}
    points = [hybrid, {"parallel": "ring"}, {"workload.fault": "impatient", "workload.rank": 0}]
    if long_run:
        points.append(hybrid | {"workload.fault": "hang", "timeout": 6})
        points.append({"workload.fault": "stop", "workload.amount": 1.5})
    return Sweep(folder / "sweep", launcher(*faults(folder, *points), "n_gpus=4")).table


def test_process_groups_go_with_their_layout(hybrids):
    assert hybrids["pid"][:3].nunique() == 1
    assert list(hybrids["groups"][:3]) == [4, 3, 3]  # with the default group and the one for control
    assert set(hybrids["transport"][:3]) == {"gloo"}


@pytest.mark.long
def test_a_hybrid_that_hangs_names_the_late_rank(hybrids):
    assert hybrids["status"][3] == "timeout"
    assert hybrids["reason"][3].startswith("rank 3: no result within timeout=6 s; it is at faulty.py")


def test_a_full_disk_says_so_and_keeps_finished_rows(tmp_path):
    small = tmp_path / "small"
    small.mkdir()
    # The mount is private to these commands, and goes with them.
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount -t tmpfs -o size=1m none "$0"'
    if sys.platform != "linux" or subprocess.run([*on_small_disk, mount, small]).returncode:
        pytest.skip("cannot mount a small disk")
    large = {"workload.fault": "large", "workload.amount": 2**20}
    args = faults(tmp_path, "none", large, "none", "flood", "none", out="small/sweep")
    then_copy = f'{mount}; "$@"; status=$?; cp -r "$0/sweep" "$0/.."; exit $status'
    command = [*on_small_disk, then_copy, small, sys.executable, "-m", "launcher", *args]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)

    table = pd.read_csv(tmp_path / "sweep" / "results.csv")
    assert list(table["status"]) == ["ok", "failed", "ok", "failed", "pending"]
    assert all("No space left on device" in reason for reason in table["reason"][[1, 3]])
    assert process.returncode == 1
    assert "is full; make room, then resume" in process.stderr and "Traceback" not in process.stderr


@pytest.mark.gpu
def test_gpu_faults_cost_one_point_each(tmp_path):
    def holding(size):
        return {"workload.fault": "allocate", "workload.amount": size, "n_gpus": 1}

    points = (
        holding(2**32),
        {"workload.fault": "fill_gpu", "n_gpus": 1},
        holding(2**26),
        *late("hang"),
        "error",
    )
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    env = os.environ | {"CUDA_VISIBLE_DEVICES": uuid}
    process = launcher(*faults(tmp_path, *points), "device=cuda", env=env)
    table = Sweep(tmp_path / "sweep", process).table
    print(process.stdout)

    assert list(table["status"]) == ["ok", "oom", "ok", "ok", "timeout", "failed"]
    assert table["reason"][1].startswith("rank 0: OutOfMemoryError: CUDA out of memory")
    assert table["peak_memory_bytes"][0] >= 2**32
    assert 2**26 <= table["peak_memory_bytes"][2] < 2**26 + 2**20
    assert table["CUDA_VISIBLE_DEVICES"][2] == uuid
    assert table["reason"][4].startswith("rank 1: no result")
    assert table["reason"][5] == "rank 1: ValueError: the real cause"


LOST = {"status": "failed", "reason": "rank 0: Connection closed by peer", "ended": 1.0, "exit_code": 1}


@pytest.mark.parametrize(
    ("second", "status", "reason"),
    [
        ({"exit_code": -signal.SIGKILL}, "failed", "killed by SIGKILL"),
        ({"exit_code": -signal.SIGKILL, "oom_kill": True}, "oom", "out-of-memory killer"),
        ({"exit_code": -signal.SIGSEGV, "oom_kill": True}, "failed", "killed by SIGSEGV"),
        ({"exit_code": -signal.SIGKILL, "late": True}, "failed", "killed by SIGKILL"),
        ({"status": "oom", "reason": "rank 1: no memory", "ended": 2.0}, "oom", "no memory"),
    ],
)
def test_a_rank_that_lost_its_peer_is_not_blamed(second, status, reason):
    ending = diagnosis.crash([Report(0, **LOST), Report(1, **second)])
    assert ending.status == status and ending.reason.startswith("rank 1: ") and reason in ending.reason


def test_a_rank_that_nccl_aborted_is_not_blamed():
    reports = [Report(0, exit_code=-signal.SIGABRT), Report(1, status="failed", reason="rank 1: cause")]
    assert diagnosis.crash(reports).reason == "rank 1: cause"


@pytest.mark.parametrize(
    ("waiting", "counts", "start"),
    [
        ((False, False), (9, 4), "rank 1: "),  # rank 0 ran ahead, and is held up in some call or other
        ((True, True), (9, 4), "rank 1: "),  # rank 1 waits for a kernel of its own
        ((True, False), (4, 4), "rank 1: "),
        ((False, False), (4, 4), "ranks 0, 1: "),
        ((True, True), (4, 4), "no result within 5 s; every rank is waiting"),
    ],
)
def test_a_hang_is_blamed_only_on_evidence(waiting, counts, start):
    reports = [Report(r, where="x.py:1", waiting=waiting[r], collectives={"g": counts[r]}) for r in (0, 1)]
    assert diagnosis.hang(reports, "5 s").reason.startswith(start)


@pytest.mark.parametrize(
    ("groups", "counter"),
    [
        ("0::/job_7/step_0/task_0\n", "job_7/step_0/memory.events"),
        ("5:cpu:/\n4:memory:/job_7\n0::/\n", "memory/job_7/memory.oom_control"),
    ],
)
def test_oom_kills_are_read_from_either_cgroup_version(tmp_path, groups, counter):
    assert processes.oom_kills(tmp_path) == 0
    for name, text in (
        ("proc/self/cgroup", groups),
        (f"sys/fs/cgroup/{counter}", "oom_kill_disable 1\noom_kill 3\n"),
    ):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert processes.oom_kills(tmp_path) == 3


@pytest.mark.long
def test_a_runner_that_was_started_by_hand_spares_its_shell(tmp_path):
    folder = SweepFolder.create(tmp_path, plan("device=cpu"))
    job = folder.new_job(JobKind.LOCAL, [[folder.plan.points[0].id]])
    shell = ["sh", "-c", '"$@" </dev/null; echo survived $?', "-", *runner.command(folder, job)]
    done = subprocess.run(shell, capture_output=True, text=True, start_new_session=True, timeout=120)
    assert done.stdout == "survived 137\n"


def test_a_fault_signals_no_session_but_a_runners():
    with pytest.raises(RuntimeError, match="is no runner"):
        faulty.runner()
