"""Correct a copy of a forecast with a real sweep of a few of its layouts."""

import argparse
from pathlib import Path

from results.display import terminal
from results.store.folder import SweepFolder
from results.tables.merge import Merge


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", help="a new or empty folder, for the corrected forecast")
    parser.add_argument("forecast", metavar="FORECAST", help="a finished forecast")
    parser.add_argument("measured", metavar="REAL", help="a real sweep of some of its points")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="KEY",
        help="let points match though they differ in KEY; may be repeated",
    )


def main(args: argparse.Namespace) -> int:
    from launcher.growing.learn import (
        learn,
        usable_trials,
    )  # it imports torch, which would delay `--help`

    forecast, measured = Merge(SweepFolder(args.forecast)), Merge(SweepFolder(args.measured))
    trials = usable_trials(forecast, measured, args.ignore)
    corrected = learn(Path(args.out).expanduser().resolve(), forecast, trials)
    terminal.print_results(terminal.make_console(), Merge(corrected))
    return 0
