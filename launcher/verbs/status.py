"""Show the state of each point, and bring the CSV files up to date."""

import argparse
import json
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console

from launcher.backends.base import Queued, backend_of
from launcher.monitor import locking
from launcher.outcome import advise, exit_status, print_notes
from launcher.planning.stored import checked_plan
from results.display import terminal
from results.display.screen import Screen
from results.errors import SchedulerError
from results.store import copies
from results.store.folder import CachedFolder, SweepFolder
from results.store.logs import failure_log
from results.store.origin import Origins
from results.store.records import Plan, Status, plain_text
from results.store.state import UNFINISHED
from results.tables.merge import Merge
from results.units import counted

_COMMAND_WIDTH = 98  # leaves room for the backslash that continues a line
_LATER_COMMANDS_SHOWN = 3


@dataclass
class _Survey:
    """A _Survey holds what `status` found out about the sweep's launcher and its queued jobs."""

    queued: Sequence[Queued]
    notes: list[str] = field(default_factory=list)
    has_launcher: bool = False
    has_locks: bool = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a sweep folder")
    parser.add_argument("--all", action="store_true", help="show every point of a large sweep, not a summary")
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")


def main(args: argparse.Namespace) -> int:
    folder = CachedFolder(args.folder)
    survey = _survey(folder)
    merge = _update_tables(folder, survey)
    if args.json:
        print(json.dumps(_as_json(merge, survey), indent=2), file=Screen(sys.stdout))
    else:
        console = terminal.make_console()
        _print_commands(console, folder.plan)
        terminal.print_results(console, merge, args.all)
        print_notes(console, survey.notes)
        if not survey.has_launcher:
            advise(console, merge, survey.queued)
    return exit_status(merge, waiting=True)


def _survey(folder: SweepFolder) -> _Survey:
    """Ask the scheduler about the jobs. If the lock is free, also end the points whose job has gone."""
    backend = backend_of(checked_plan(folder).points)
    survey = _Survey(backend.queued(folder), copies.notes(folder))
    may_end_points = False
    with ExitStack() as stack:
        try:
            stack.enter_context(locking.lock(folder, timeout_s=0, strict=True))
            locking.settle_attached(folder)
            may_end_points = True
        except locking.Busy as busy:
            survey.notes.append(str(busy))
            survey.has_launcher = True
        except locking.NoLocks:
            survey.has_locks = False
        except OSError:  # the folder may be read-only
            pass
        try:
            survey.queued = backend.look_up(folder, settle=may_end_points)
        except SchedulerError as error:
            note = f"{backend.name} cannot be asked, so unfinished rows may be out of date: {error}"
            survey.notes.append(note)
    return survey


def _update_tables(folder: SweepFolder, survey: _Survey) -> Merge:
    """Write the CSV files, with its job's state as the reason of each queued point, and return the rows."""
    merge = Merge(folder)
    if not survey.has_locks and any(state.status == Status.RUNNING for state in merge.states.values()):
        note = "this file system has no locks, so a point that was cut short is `running` until `resume`"
        survey.notes.append(note)
    for job in survey.queued:
        for point in job.points:
            if job.state and not merge.states[point.id].final:
                merge.rows[point.id]["reason"] = str(job)
    try:
        merge.write()
    except OSError as error:
        survey.notes.append(f"results.csv cannot be written: {error.strerror}")
    return merge


def _print_commands(console: Console, plan: Plan) -> None:
    """Print the command that made the sweep, and the last few that added points to it."""
    if not plan.command:
        return
    console.print("This command made the sweep:", style="bold")
    console.print(_shell_lines(plan.command), soft_wrap=True)
    later = plan.later_commands
    if later:
        which = f" (the last {_LATER_COMMANDS_SHOWN} are shown)" if len(later) > _LATER_COMMANDS_SHOWN else ""
        console.print(f"{counted(len(later), 'more command')} added points to it{which}:", style="bold")
    for command in later[-_LATER_COMMANDS_SHOWN:]:
        console.print(_shell_lines(command), soft_wrap=True)
    console.print()


def _shell_lines(arguments: Sequence[str]) -> str:
    """Return a command that can be pasted into a shell, broken between words to fit the screen."""
    lines = ["  shardsweep"]
    for argument in arguments:
        word = shlex.quote(plain_text(argument))
        if len(lines[-1]) + 1 + len(word) > _COMMAND_WIDTH:
            lines.append("   ")
        lines[-1] += f" {word}"
    return " \\\n".join(lines)


def _as_json(merge: Merge, survey: _Survey) -> dict[str, Any]:
    folder, origins = merge.folder, Origins(merge.files)
    job_states: dict[str, str | None] = {}
    for job in survey.queued:
        job_states |= {point.id: job.state or None for point in job.points}
    points = []
    for point in merge.points.values():
        row, state = merge.rows[point.id], merge.states[point.id]
        log = failure_log(merge.files, point, state)
        points.append(
            {
                "point": point.id,
                "status": row["status"],
                "reason": row["reason"],
                "log": str(log) if log else None,
                "slurm_job_id": origins.of(point, state)["slurm_job_id"],
                "slurm_state": job_states.get(point.id),
            }
        )
    counts = Counter(row["status"] for row in merge.rows.values())
    states = [*merge.states.values(), *merge.retries.values()]
    return {
        "folder": str(folder.path),
        "command": folder.plan.command,
        "later_commands": folder.plan.later_commands,
        "directory": folder.plan.directory,
        "created": folder.plan.created,
        "finished": not any(state.status in UNFINISHED for state in states),
        "active": survey.has_launcher or bool(survey.queued),
        "counts": {status: counts[status] for status in Status},
        "results_csv": str(folder.results_csv),
        "summary_csv": str(folder.summary_csv),
        "notes": survey.notes,
        "points": points,
    }
