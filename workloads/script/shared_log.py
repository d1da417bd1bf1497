"""This module separates the output of the ranks that a program starts itself, which all print to one log."""

import re
import socket
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from workloads.script.columns import LATENCY
from workloads.script.errors import ScriptError
from workloads.script.figures import Figures, Series, reduced
from workloads.script.log import Log, Writer
from workloads.script.spec import ScriptSpec
from workloads.script.watcher import ProcessWatcher, SeenProcess

CAN_LABEL = hasattr(socket, "SO_PASSCRED")  # Linux only

_CREDENTIALS = struct.Struct("3i")
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)")
_LONGEST_LINE = 2**20


@contextmanager
def labelled_output(watcher: ProcessWatcher) -> Iterator[int]:
    """Yield a descriptor whose lines reach this rank's log, each after the id of the process that wrote it.

    It is a socket, since the kernel then names the sender of every write.
    """
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    errors: list[OSError] = []

    def copy() -> None:
        with ours:
            try:
                _copy_lines(ours, watcher)
            except OSError as error:  # the disk may be full
                errors.append(error)

    thread = threading.Thread(target=copy, daemon=True)
    thread.start()
    try:
        yield theirs.fileno()
    finally:
        with theirs, suppress(OSError):
            theirs.shutdown(socket.SHUT_WR)
        thread.join()
    if errors:
        raise errors[0]


def _copy_lines(source: socket.socket, watcher: ProcessWatcher) -> None:
    unfinished: dict[int, bytes] = {}
    while True:
        data, ancillary, _, _ = source.recvmsg(2**16, socket.CMSG_SPACE(_CREDENTIALS.size))
        if not data:
            break
        pid = _CREDENTIALS.unpack(ancillary[0][2])[0]
        watcher.wrote(pid)
        text = unfinished.pop(pid, b"") + data
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        _write(pid, _LINE.findall(text, 0, end))
        rest = text[end:]
        if len(rest) > _LONGEST_LINE:
            _write(pid, [rest + b"\n"])
        elif rest:
            unfinished[pid] = rest
    for pid, rest in unfinished.items():
        _write(pid, [rest + b"\n"])


def _write(pid: int, lines: list[bytes]) -> None:
    sys.stdout.buffer.write(b"".join(b"[pid %d] %s" % (pid, line) for line in lines))
    sys.stdout.buffer.flush()


def by_rank(log: Log, keys: ScriptSpec, watcher: ProcessWatcher) -> list[Figures]:
    """Return the figures of each rank in a log, the lowest rank's first."""
    printed = {} if keys.per_rank else log.series_by_writer(keys)
    printed = {writer: columns for writer, columns in printed.items() if columns}
    watcher.count_timers([writer.pid for writer, columns in printed.items() if LATENCY in columns])
    if watcher.expected == 1 and len(printed) != 1:  # all that its processes print is one rank's
        return [reduced(log.series(keys))]

    def order(writer: Writer) -> tuple[int, int]:
        rank = writer.rank
        if rank is None:
            rank = watcher.seen.get(writer.pid or 0, SeenProcess()).rank
        return rank or 0, writer.pid or 0

    figures = []
    for column in keys.patterns:
        ranks: dict[Writer, Series] = {}
        for writer, columns in printed.items():
            if column not in columns:
                continue
            series = columns[column]
            is_mixed = watcher.expected > 1 and writer.rank is None and watcher.relays(writer.pid)
            if column == LATENCY and series.count > 1 and is_mixed:
                raise ScriptError(
                    f"workload.patterns.{LATENCY} matched several lines, and the ranks' output passes "
                    "through another process, such as tee, which hides the rank of each line; let the ranks "
                    "print directly, label their lines with torchrun --tee=3, or use workload.metrics"
                )
            # A program may start its ranks several times, one set after another.
            earlier = next((other for other in ranks if watcher.follows(writer.pid, other.pid)), None)
            if earlier:
                ranks[earlier].extend(series)
                series = ranks.pop(earlier)
            ranks[writer] = series
        figures += [{column: ranks[writer].value()} for writer in sorted(ranks, key=order)]
    return figures
