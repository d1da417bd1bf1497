"""This module runs a local runner's tasks side by side, each in a worker process with separate devices.

A worker is forked with everything imported, and then acts as the runner of one task. Its ranks are its
descendants, so a fault in one worker ends nothing in another.
"""

import multiprocessing
import os
import sys
from collections import deque
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from launcher.node.multiprocessing_internals import fork_server
from launcher.planning import packing
from results.store.folder import SweepFolder
from results.store.records import JobRecord, Point
from workloads.runtime import processes
from workloads.runtime.interference import Presence

MODULES = ["launcher.node.relaunch", __name__]  # for the fork server to import
DISK_FULL = os.EX_IOERR  # a worker or a runner exits with this status if the disk is full

_POINT_FAILED = 3  # a worker exits with this status if a point failed, as 1 means an exception


def run(folder: SweepFolder, job: JobRecord, tasks: list[list[Point]]) -> int:
    """Start the tasks in order, each as soon as it has devices, and return the runner's exit status.

    If a worker dies, no more tasks start, and the launcher deals with the remaining points.
    """
    total, context = len(job.gpus or job.cores), multiprocessing.get_context("forkserver")
    waiting, neighbours = deque(tasks), Presence()
    workers: dict[BaseProcess, list[int]] = {}
    clean = True
    fault = 0  # the exit status of the first worker that died
    while workers or (waiting and not fault):
        while waiting and not fault:
            free = sorted(set(range(total)).difference(*workers.values()))
            count = packing.width(waiting[0][0], bool(job.gpus), total)
            devices = packing.place(free, count, job.distances)
            if not devices:
                break
            args = str(folder.path), job, waiting.popleft(), devices, neighbours
            worker: BaseProcess = context.Process(target=_worker, args=args)
            worker.start()
            workers[worker] = devices
        neighbours.note(len(workers) > 1)
        wait([worker.sentinel for worker in workers])
        neighbours.note(len(workers) > 1)
        for worker in [worker for worker in workers if worker.exitcode is not None]:
            del workers[worker]
            clean = clean and not worker.exitcode
            if worker.exitcode and worker.exitcode != _POINT_FAILED:
                fault = fault or (worker.exitcode if worker.exitcode > 0 else 128 - worker.exitcode)
    if fault:
        processes.kill_descendants()  # what the dead worker's ranks started
    return fault or int(not clean)


def _worker(path: str, job: JobRecord, points: list[Point], devices: list[int], neighbours: Presence) -> None:
    from launcher.node.relaunch import DiskFull, run_points
    from launcher.node.rendezvous import Nodes
    from workloads.runtime import machine

    processes.adopt_orphans()
    if job.gpus:
        machine.confine(",".join(job.gpus[index] for index in devices))
    server = fork_server()
    if job.cores:  # ranks inherit these, while their agent stays free to keep out of their way
        os.sched_setaffinity(server, [job.cores[index] for index in devices])
    try:
        clean, _ = run_points(SweepFolder(path), points, Nodes(), neighbours=neighbours)
    except DiskFull:
        sys.exit(DISK_FULL)
    sys.exit(0 if clean else _POINT_FAILED)
