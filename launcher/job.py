"""This module is the entry point of a job on a compute node. `launcher.node.runner.command` starts it."""

import gc
import sys

from launcher.node import runner, workers
from results.errors import ShardsweepError
from results.store.fence import Replaced
from results.store.folder import FolderGone, SweepFolder
from results.store.records import JobKind


def main(path: str, name: str) -> int:
    """Run the points of the job `name` in the sweep at `path`. Return 0 only if all ran and none failed."""
    try:
        return _run(SweepFolder(path), name)
    except (FolderGone, Replaced) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


def close(path: str, name: str = "") -> int:
    """Complete the sweep's CSV files after the batch job `name`, or after all jobs if there is no name."""
    from launcher.slurm import closing  # a runner should not wait for its imports

    folder = SweepFolder(path)
    try:
        if name:
            closing.after_task(folder, name)
        else:
            closing.after_all(folder)
    except (ShardsweepError, OSError) as error:
        if not name:  # a job's log must keep ending with the cause of its failure, which rows quote
            print(f"The CSV files were not completed: {error}", file=sys.stderr)
        return 1
    return 0


def _run(folder: SweepFolder, name: str) -> int:
    job, tasks = runner.prepare(folder, name)
    if job.side_by_side:
        return workers.run(folder, job, tasks)

    # These modules import torch, which must wait until the fork server has started.
    gc.disable()  # collecting during the import would add a quarter to its time
    from torch.distributed.elastic.multiprocessing import SignalException

    from launcher.node.relaunch import DiskFull, run_local_tasks, run_open_job

    gc.freeze()
    gc.enable()
    try:
        if job.open:
            return run_open_job(folder, job)
        if job.kind == JobKind.LOCAL:
            return run_local_tasks(folder, tasks)

        from launcher.slurm import node

        return node.run(folder, job, tasks[0])
    except DiskFull:
        return workers.DISK_FULL
    except SignalException as stop:  # no point is at fault: the signal's sender records why the job ended
        return 128 + stop.sigval
