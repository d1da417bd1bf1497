"""Write report.html, report.md and the charts into a sweep folder, and print the verdict."""

import argparse

from results import units
from results.display import terminal
from results.report.page import write_report
from results.store.files import FolderError
from results.store.folder import SweepFolder
from results.tables.merge import Merge


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a sweep folder, finished or not")


def main(args: argparse.Namespace) -> int:
    merge = Merge(SweepFolder(args.folder))
    try:
        merge.write()
        page, markdown, *charts = write_report(merge)
    except OSError as error:
        raise FolderError(f"{args.folder} cannot be written ({error.strerror}); report on a copy") from None
    console = terminal.make_console()
    terminal.print_verdict(console, merge)
    lines = [f"Charts: {charts[0].parent} ({units.counted(len(charts), 'file')})"] if charts else []
    console.print("\n".join(["", *lines, f"Markdown: {markdown}", f"Report: {page}"]), soft_wrap=True)
    return 0
