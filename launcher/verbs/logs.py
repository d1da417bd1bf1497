"""Print a point's logs, starting with the rank that failed."""

import argparse
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from launcher.planning.stored import named_point
from results.display import terminal
from results.display.screen import Screen
from results.store.folder import SweepFolder
from results.store.logs import point_logs
from results.store.records import plain_text
from results.store.state import read_state
from workloads.spec import BadInput

_CHUNK_BYTES = 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a sweep folder")
    parser.add_argument("point", metavar="POINT", help="a point's name, such as 01-ulysses2")
    parser.add_argument("--rank", type=int, metavar="N", help="print only this rank's log")
    parser.add_argument("--tail", type=int, metavar="N", help="print only the last N lines of each log")


def main(args: argparse.Namespace) -> int:
    folder = SweepFolder(args.folder)
    point = named_point(folder.plan, args.point)
    if args.tail is not None and args.tail < 1:
        raise BadInput(f"--tail {args.tail} must be 1 or more")
    if args.rank is not None and not 0 <= args.rank < point.processes:
        raise BadInput(f"{point.id} has no rank {args.rank}; its highest is {point.processes - 1}")
    state = read_state(folder, point)
    logs = point_logs(folder, point, state)
    if args.rank is not None:
        logs = [log for log in logs if log == folder.log(point.id, args.rank)]

    console, screen = terminal.make_console(), Screen(sys.stdout)
    reason = f" ({state.reason})" if state.reason else ""
    if not logs:
        terminal.print_wrapped(console, f"{point.id} has no log. Its status is {state.status}{reason}.")
    for log in logs:
        is_empty = log.stat().st_size == 0
        console.print(f"==> {log} <==" + (" (empty)" if is_empty else ""), style="bold", soft_wrap=True)
        for text in _read(log, args.tail):
            screen.write(folder.secrets.mask_message(plain_text(text)))
        screen.write("" if is_empty else "\n")
    return 0


def _read(log: Path, tail: int | None) -> Iterator[str]:
    """Yield a log, or its last `tail` lines, in pieces that end with a line."""
    with log.open(encoding="utf-8", errors="replace") as file:
        if tail:
            yield "".join(deque(file, maxlen=tail))
        while lines := file.readlines(_CHUNK_BYTES):
            yield "".join(lines)
