"""Print the program or command that runs a row elsewhere. Exit with 2 if that engine cannot run it."""

import argparse
import sys

from launcher.export.page import ENGINES, export
from launcher.planning.stored import checked_plan, named_point
from results.display.screen import Screen
from results.store.folder import SweepFolder
from results.tables.merge import Merge


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a sweep folder")
    parser.add_argument("point", metavar="POINT", help="a row's name, as in the column `point`")
    parser.add_argument("--to", choices=ENGINES, default="python", help="the engine (default: %(default)s)")


def main(args: argparse.Namespace) -> int:
    folder = SweepFolder(args.folder)
    point = named_point(checked_plan(folder), args.point)
    page = export(Merge(folder), point, args.to)
    sys.stdout.buffer.write(page.text.encode(errors="surrogateescape"))  # UTF-8, whatever the locale
    sys.stdout.flush()
    if not sys.stdout.isatty():  # a user who sends the page to a file would miss its comments
        for warning in page.warnings:
            print(f"warning: {warning}", file=Screen(sys.stderr))
    return 0
