"""Write an HTML report with charts: of one sweep, or of each point's trend over several sweeps."""

import argparse
from pathlib import Path

from rich.console import Console

from results import units
from results.display import terminal
from results.ranking.trends import measured_in_order
from results.report.page import write_report
from results.report.trend_page import write_trends
from results.store.files import FolderError
from results.store.folder import SweepFolder
from results.tables.history import read_sweeps
from results.tables.merge import Merge


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", help="a sweep folder, finished or not")
    parser.add_argument(
        "--out",
        metavar="FOLDER",
        help="write the trends to this folder, even of one sweep (default for several sweeps: ./trends)",
    )


def main(args: argparse.Namespace) -> int:
    console = terminal.make_console()
    if len(args.folders) == 1 and args.out is None:
        page, markdown, *charts = _report_sweep(console, args.folders[0])
    else:
        page, markdown, *charts = _report_trends(console, args.folders, SweepFolder(args.out or "trends"))
    lines = [f"Charts: {charts[0].parent} ({units.counted(len(charts), 'file')})"] if charts else []
    console.print("\n".join(["", *lines, f"Markdown: {markdown}", f"Report: {page}"]), soft_wrap=True)
    return 0


def _report_sweep(console: Console, folder: str) -> list[Path]:
    merge = Merge(SweepFolder(folder))
    try:
        merge.write()
        files = write_report(merge)
    except OSError as error:
        raise FolderError(f"{folder} cannot be written ({error.strerror}); report on a copy") from None
    terminal.print_verdict(console, merge)
    return files


def _report_trends(console: Console, folders: list[str], out: SweepFolder) -> list[Path]:
    if out.plan_file.exists():
        raise FolderError(f"{out.path} is a sweep folder; give --out another folder for the trends")
    # A pattern such as sweeps/* may also match the folder of an earlier report.
    sweeps, problems = read_sweeps(folder for folder in folders if Path(folder).absolute() != out.path)
    sweeps, left_out = measured_in_order(sweeps)
    try:
        files, verdict = write_trends(sweeps, problems + left_out, out.path)
    except OSError as error:
        raise FolderError(
            f"{out.path} cannot be written ({error.strerror}); give --out another folder"
        ) from None
    terminal.print_lines(console, problems + left_out)
    terminal.print_lines(console, verdict)
    return files
