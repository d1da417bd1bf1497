"""Combine several sweep folders into a new one, and leave them unchanged."""

import argparse
import shlex
from pathlib import Path

from launcher.backends.base import backend_of
from launcher.growing.merge import merge
from launcher.outcome import advise, print_notes
from launcher.planning.stored import checked_plan
from results.display import terminal
from results.store.alignment import align_folders
from results.store.folder import SweepFolder
from results.tables.merge import Merge
from results.units import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument(
        "folders", metavar="DIR", nargs="+", help="the sweeps; the first one's points keep their names"
    )
    parser.add_argument(
        "--keep-both", action="store_true", help="give two rows to a point that one machine measured twice"
    )


def main(args: argparse.Namespace) -> int:
    folders, console = [SweepFolder(path) for path in args.folders], terminal.make_console()
    queued = [folder for folder in folders if backend_of(checked_plan(folder).points).queued(folder)]
    align_folders(folders)
    out = Path(args.out).expanduser().resolve()
    merged = Merge(merge(out, [Merge(folder) for folder in folders], args.keep_both))
    summary = f"Merged {counted(len(folders), 'sweep')} into one of {counted(len(merged.points), 'point')}.\n"
    console.print(summary, style="bold")
    terminal.print_results(console, merged)
    for folder in queued:
        note = (
            f"{shlex.quote(str(folder.path))} has jobs that may still be queued. They write there, so their "
            "points are pending here. Merge again once they end, or cancel them and resume here."
        )
        print_notes(console, [note])
    advise(console, merged, [])
    return 0
