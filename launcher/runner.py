"""The process that owns the ranks. It imports torch once, and forks every rank of its jobs from that."""

import json
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import threading
from pathlib import Path

from results.folder import SweepFolder
from results.records import Point
from workloads.registry import spec_for


def command(folder: SweepFolder) -> list[str]:
    """`-P` keeps users' modules from shadowing ours. PYTHONSAFEPATH would also break their scripts."""
    return [sys.executable, "-P", str(Path(__file__).with_name("__main__.py")), "_run", str(folder.path)]


def main(path: str) -> int:
    """Reads its jobs, as lists of point ids, from one line of standard input; ends when that closes."""
    folder = SweepFolder(path)
    by_id = {point.id: point for point in folder.plan.points}
    jobs = [[by_id[point] for point in job] for job in json.loads(sys.stdin.readline())]
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    sys.path.append(folder.plan.directory)  # last, for workloads of the user's own
    _start_forkserver([point for job in jobs for point in job])

    from launcher.agent import run_job

    outcomes = [run_job(folder, job) for job in jobs]
    return 0 if all(outcomes) else 1


def _start_forkserver(points: list[Point]) -> None:
    # Asking CUDA itself whether there is a GPU would leave forked ranks unable to use it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ.setdefault("OMP_NUM_THREADS", str(max(point.config["threads"] for point in points)))
    modules = {"workloads.rank", "torch.distributed.elastic.multiprocessing"}
    for point in points:
        modules.update(spec_for(point.config["workload"]["name"]).modules(point.config))
    multiprocessing.set_forkserver_preload(sorted(modules))

    # Older Pythons do not pass `sys.path` to the server, which matters when we run from a bare checkout.
    root = str(Path(__file__).resolve().parent.parent)
    if sys.path[0] == root:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    multiprocessing.forkserver.ensure_running()  # it imports while this process does


def _end_with_launcher() -> None:
    """The pipe closes however the launcher ends, SIGKILL included."""
    while os.read(0, 1):
        pass
    os.killpg(0, signal.SIGKILL)
