"""Ends this sweep's jobs and its launcher. Finished points are kept, and `resume` runs the others."""

import argparse

from launcher.backends.slurm import queue
from launcher.execution import advise
from launcher.monitor import locking
from launcher.slurm import client
from results.display import terminal
from results.store.folder import SweepFolder
from results.store.records import Ending
from results.store.state import read_state
from results.tables.merge import Merge
from results.units import counted
from workloads.spec import BadInput

_WAIT_S = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a sweep folder")


def main(args: argparse.Namespace) -> int:
    folder, console = SweepFolder(args.folder), terminal.make_console()
    points = folder.plan.points
    # The launcher may be on another machine, so it is asked through the folder, not by a signal.
    folder.cancel_request.touch()
    try:
        # At once, in case that launcher is suspended; and again, in case it was still submitting.
        ids = queue.cancel(queue.submitted(folder), _WAIT_S)
        with locking.lock(folder, _WAIT_S):
            tasks = queue.submitted(folder)
            ids += queue.cancel(tasks, _WAIT_S)
            queue.settle(folder, [task for task in tasks if task.id not in ids])
            left = [point for point in points if not read_state(folder, point).final]
            for point in left:
                folder.write_ending(point.id, Ending("cancelled", "by shardsweep cancel"))
            folder.reserve.unlink(missing_ok=True)
            merge = Merge(folder)
            merge.write()
    except client.SlurmError as error:
        folder.cancel_request.unlink(missing_ok=True)
        raise BadInput(f"the sweep's jobs cannot be cancelled: {error}") from None
    except locking.Busy as busy:
        raise BadInput(f"{busy} and does not respond; it will stop when it does") from None

    jobs = f" (job ids: {', '.join(dict.fromkeys(ids))})" if ids else ""
    console.print(
        f"Cancelled {counted(len(left), 'point')}{jobs}." if left else "Nothing to cancel.", soft_wrap=True
    )
    advise(console, merge, [])
    return 0
