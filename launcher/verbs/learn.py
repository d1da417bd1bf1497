"""Corrects a forecast by a real sweep of a few of its layouts. Both are left as they are."""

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
        "--ignore", action="append", default=[], metavar="KEY", help="as for compare; may be repeated"
    )


def main(args: argparse.Namespace) -> int:
    from launcher.growing.learn import (
        learn,
        usable_trials,
    )  # which imports torch, and `--help` should not wait

    forecast, measured = Merge(SweepFolder(args.forecast)), Merge(SweepFolder(args.measured))
    learned = learn(
        Path(args.out).expanduser().resolve(), forecast, usable_trials(forecast, measured, args.ignore)
    )
    terminal.print_results(terminal.make_console(), Merge(learned))
    return 0
