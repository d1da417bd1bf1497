"""Stop a sweep's jobs and its launcher. Finished points are kept, and `resume` runs the rest."""

import argparse

from launcher.backends.base import backend_of
from launcher.monitor import locking
from launcher.outcome import advise, print_notes
from launcher.planning.stored import checked_plan
from results.display import terminal
from results.errors import SchedulerError
from results.store import copies
from results.store.folder import SweepFolder
from results.store.records import Ending, Status
from results.store.state import read_state
from results.tables.merge import Merge
from results.units import counted
from workloads.spec import BadInput

_WAIT_S = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a sweep folder")


def main(args: argparse.Namespace) -> int:
    folder, console = SweepFolder(args.folder), terminal.make_console()
    points = checked_plan(folder).points
    backend = backend_of(points)
    print_notes(console, copies.notes(folder))
    # The launcher may be on another machine, so it is asked through the folder, not by a signal.
    folder.cancel_request.touch()
    try:
        # Cancel at once, in case the launcher is suspended, and again, in case it was still submitting.
        ids = backend.cancel(folder, settle=False)
        with locking.lock(folder, _WAIT_S):
            ids += backend.cancel(folder, settle=True, spare=ids)
            left = [point for point in points if not read_state(folder, point).final]
            for point in left:
                folder.write_ending(
                    point.id, Ending(Status.CANCELLED, "it was stopped by `shardsweep cancel`")
                )
            folder.reserve.release()
            merge = Merge(folder)
            merge.write()
    except SchedulerError as error:
        folder.cancel_request.unlink(missing_ok=True)
        raise BadInput(f"the sweep's jobs cannot be cancelled: {error}") from None
    except locking.Busy as busy:
        raise BadInput(f"{busy} and does not respond; it will stop when it does") from None

    jobs = f" (job ids: {', '.join(dict.fromkeys(ids))})" if ids else ""
    if left:
        terminal.print_wrapped(console, f"Cancelled {counted(len(left), 'point')}{jobs}.")
    else:
        terminal.print_wrapped(console, "Nothing to cancel: no point is pending or running.")
    advise(console, merge, [])
    return 0
