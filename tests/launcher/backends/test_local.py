"""Packing, leases and strangers. NVML is a stand-in, except in the tests marked `gpu`."""

import io
import os
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pynvml
import pytest
from rich.console import Console

import results
from launcher.backends import devices, leases
from launcher.cli import main
from launcher.monitor.progress import Monitor
from launcher.monitor.terminal import ProgressLine
from launcher.planning import packing
from launcher.planning.jobs import group
from results.ranking import verdict
from results.ranking.tasks import task_groups
from results.store.records import RankRecord
from results.store.state import State
from tests.launcher.harness import background, faults, pids, statuses, wait_until
from tests.results.made_up import MadeUp
from workloads.runtime import gpus, interference

PACKED = "launcher.side_by_side=true"


@pytest.fixture(autouse=True)
def own_leases(tmp_path, monkeypatch):
    monkeypatch.setenv(leases.VARIABLE, str(tmp_path / "leases"))


@pytest.fixture
def machine(monkeypatch):
    """Eight GPUs, the even ones on one socket and the odd ones on the other."""
    state = SimpleNamespace(nvlink=lambda a, b: False, pids={}, mig=0, cuda_order=range(8))
    for name, answer in {
        "Init": lambda: None,
        "DeviceGetCount": lambda: 8,
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetUUID": lambda gpu: f"GPU-{gpu}abc",
        "DeviceGetMigMode": lambda gpu: [state.mig, 0],
        "DeviceGetPciInfo": lambda gpu: SimpleNamespace(domain=0, bus=gpu, device=0),
        "DeviceGetP2PStatus": lambda a, b, _: 0 if state.nvlink(a, b) else 5,
        "DeviceGetTopologyCommonAncestor": lambda a, b: 40 if a % 2 == b % 2 else 50,
        "DeviceGetComputeRunningProcesses": lambda g: [SimpleNamespace(pid=p) for p in state.pids.get(g, [])],
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.setattr(devices, "has_gpu_driver", lambda: True)
    monkeypatch.setattr(gpus, "cuda_order", lambda: [f"GPU-{gpu}abc" for gpu in state.cuda_order])
    monkeypatch.delenv(gpus.VISIBLE, raising=False)
    return state


@pytest.mark.parametrize(
    ("nvlink", "counts", "groups"),
    [
        (lambda a, b: True, (1, 2, 4), [[0], [1, 2], [3, 4, 5, 6]]),
        (lambda a, b: a % 4 == b % 4, (1, 1, 2, 2), [[0], [4], [2, 6], [1, 5]]),
        (lambda a, b: False, (1, 2, 4), [[0], [2, 4], [1, 3, 5, 7]]),
    ],
    ids=["NVSwitch", "NVLink pairs", "two sockets"],
)
def test_jobs_get_close_gpus_of_their_own(machine, nvlink, counts, groups):
    machine.nvlink = nvlink
    distances, placed = gpus.distances(gpus.installed()), []
    for count in counts:
        placed.append(packing.place(sorted(set(range(8)).difference(*placed)), count, distances))
    assert placed == groups
    assert (packing.place([0, 1], 2, distances) is None) == (not nvlink(0, 1))


def share(path, *overrides):
    made = MadeUp(path, *overrides)
    return devices.share(Monitor(made.folder), group(made.points, False))


def test_a_second_sweep_takes_free_idle_gpus_of_those_listed(machine, tmp_path, monkeypatch):
    monkeypatch.setenv(gpus.VISIBLE, "7,GPU-5,2,3,4,9,0")
    machine.pids = {3: [1]}
    with share(tmp_path / "a", "degree=2") as first, share(tmp_path / "b", "seed=0,1,2", PACKED) as second:
        assert sorted([first.gpus, second.gpus]) == [["GPU-2abc", "GPU-4abc"], ["GPU-7abc", "GPU-5abc"]]
        assert [len(job.points) for job in second.jobs] == [1, 2]
    machine.mig = 1
    with share(tmp_path / "c", "seed=0,1,2", PACKED) as third:
        assert not third.gpus and not third.side_by_side and len(third.jobs) == 1


def test_an_index_is_cudas_and_ranks_get_the_card_that_was_leased(machine, tmp_path, monkeypatch):
    machine.cuda_order = [*range(1, 8), 0]  # NVML lists a display card first, and CUDA last
    monkeypatch.setenv(gpus.VISIBLE, "0,1")
    with share(tmp_path / "a", "degree=2") as ours:
        assert ours.gpus == ["GPU-1abc", "GPU-2abc"]
        assert all((leases.directory() / name).read_text() for name in ours.gpus)


@pytest.mark.gpu
def test_cuda_and_nvml_name_the_same_cards():
    assert sorted(gpus.cuda_order()) == sorted(gpu.uuid for gpu in gpus.installed())


@pytest.mark.parametrize(
    ("before", "during", "stranger"),
    [
        ([], [11, 12], False),
        ([], [11, 99], True),
        ([], [71, 72], False),
        ([], [1, 1, 1], True),
        ([70], [70], True),
    ],
)
def test_strangers_are_told_from_two_ranks_on_one_gpu(machine, monkeypatch, before, during, stranger):
    monkeypatch.setattr(
        interference.processes, "descendants", lambda: [SimpleNamespace(pid=p) for p in (11, 12)]
    )
    monkeypatch.setattr(interference, "_opened_cuda", lambda pid: True)
    machine.pids, cards = {0: before}, gpus.installed()
    census = interference.GpuWatcher(cards, 2)
    machine.pids = {0: during}
    assert census.look(cards[:1]) == {cards[0]: stranger}


def test_a_disturbed_row_does_not_win_in_silence(tmp_path):
    made = MadeUp(tmp_path / "sweep", "degree=2")
    made.finish("single", 1.0, strangers=False)
    made.finish("ulysses2", 0.6, strangers=True)
    [work] = task_groups(made.merge())
    remarks = [contest.choices[0].remarks for contest in verdict.contests(work)]
    assert remarks == [[], ["Another process used its GPU."]]


def test_the_progress_line_gives_the_time_left():
    line, console = ProgressLine(5, clock=lambda: 0), Console(file=io.StringIO(), width=100)
    line.finish("a", State("ok", records=[RankRecord(0, "host", 0, ended=60)]))
    line.start("b")
    line.start("c")
    console.print(line)
    assert "1/5 points, 00:00 so far, about 02:00 left, running b, c" in console.file.getvalue()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_jobs_overlap_on_their_own_cores_and_another_sweep_waits(tmp_path):
    (temporary := tmp_path / ("too long for the path of a socket " * 3)).mkdir()
    args = *faults(tmp_path, "gate", "none", "kill", "gate"), "n_gpus=1", PACKED
    with background(*args, env=os.environ | {"TMPDIR": str(temporary)}) as first:
        wait_until(lambda: len(pids(tmp_path, "gate")) == 4 or first.poll() is not None)
        assert len({frozenset(os.sched_getaffinity(pid)) for pid in pids(tmp_path, "gate")}) == 2
        ranks = f"threads={os.cpu_count()}"
        with background(*faults(tmp_path, "none", out="second"), ranks, PACKED) as second:
            said = next(line for line in second.stdout if line.startswith("  held by"))
            assert f"{tmp_path / 'sweep'} (process {first.pid})" in said
            assert main(["cancel", str(tmp_path / "second")]) == 0 and second.wait(60) == 1
        (tmp_path / "open").touch()
        assert first.wait(120) == 1
    assert statuses(tmp_path / "sweep") == ["ok", "ok", "failed", "ok"]
    assert list(results.load(tmp_path / "sweep")["neighbours"][[0, 3]]) == [True, True]


def test_a_waiter_holds_nothing_and_a_lease_ends_with_its_holder(tmp_path):
    hold = "from launcher.backends.leases import Leases; (x := Leases('a', 'theirs')).take(1, list, id)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", f"{hold}; print(flush=True); input()"], **pipes) as holder:
        holder.stdout.readline()

        def waiting(holders):
            assert holders[0].endswith(f"theirs (process {holder.pid})")
            with closing(leases.Leases("b", tmp_path)) as third:
                assert third.take(1, list, pytest.fail) == [0]
            holder.kill()
            holder.wait()

        with closing(leases.Leases("ab", tmp_path)) as ours:
            assert ours.take(2, list, waiting) == [0, 1] and holder.returncode == -9
    assert {file.stat().st_mode & 0o777 for file in leases.directory().iterdir()} == {0o666}


@pytest.mark.gpu
def test_two_sweeps_take_turns_on_one_gpu(tmp_path):
    env, keys = os.environ | {gpus.VISIBLE: "0"}, ("n_gpus=1", "device=cuda")
    with background(*faults(tmp_path, "gate"), *keys, env=env) as first:
        wait_until(lambda: pids(tmp_path, "gate") or first.poll() is not None, 120)
        with background(*faults(tmp_path, "none", out="second"), *keys, PACKED, env=env) as second:
            said = next((line for line in second.stdout if line.startswith("  held by")), "")
            (tmp_path / "open").touch()
            assert f"(process {first.pid})" in said
            assert (first.wait(120), second.wait(120)) == (0, 0), second.stdout.read()


@pytest.mark.gpu
def test_a_stranger_on_the_gpu_marks_the_row(tmp_path):
    """This process may be on the GPU too, after other tests."""
    env, busy = os.environ | {gpus.VISIBLE: "0"}, bool(gpus.installed()[0].pids())
    sleep = {"workload.fault": "sleep", "workload.amount": 1.5}
    code = "import torch; torch.ones(1, device='cuda'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with background(*faults(tmp_path, sleep, "gate", sleep), "device=cuda", env=env) as sweep:
        wait_until(lambda: pids(tmp_path, "gate") or sweep.poll() is not None, 120)
        with subprocess.Popen([sys.executable, "-c", code], env=env, **pipes) as stranger:
            stranger.stdout.readline()
            print("NVML lists", gpus.installed()[0].pids(), "and the stranger is", stranger.pid)
            (tmp_path / "open").touch()
            assert sweep.wait(120) == 0, sweep.stdout.read()
            stranger.kill()
    assert list(results.load(tmp_path / "sweep")["strangers"][[0, 2]]) == [busy, True]
