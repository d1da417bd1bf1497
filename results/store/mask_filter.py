"""This program copies its input to its output and masks the secrets. It imports nothing from shardsweep.

The input starts with one line of JSON that holds a marker and the masks. Whenever the marker appears in the
rest of the input, the program flushes all that came before it and writes one byte to standard error.
"""

import json
import os
import signal
import sys


def _unfinished(data: bytes, secrets: list[bytes]) -> int:
    """Return how many bytes at the end of the data may be the start of a secret."""
    longest = max(map(len, secrets))
    for length in range(min(len(data), longest - 1), 0, -1):
        end = data[-length:]
        if any(secret.startswith(end) and secret != end for secret in secrets):
            return length
    return 0


def _safe_cut(data: bytes, secrets: list[bytes]) -> int:
    """Return a position up to which the data can be written, whatever follows it."""
    cut = len(data) - _unfinished(data, secrets)
    while True:  # the cut may fall inside a whole secret, whose end looks like the start of another
        starts = [data.find(text, max(0, cut - len(text) + 1), cut + len(text) - 1) for text in secrets]
        straddling = [start for start in starts if start >= 0]
        if not straddling:
            return cut
        cut = min(straddling)


def _write(data: bytes, masks: dict[bytes, bytes]) -> None:
    for secret, mask in masks.items():
        data = data.replace(secret, mask)
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def main() -> None:
    # The filter ends only when its input does, so that a stopped process's last output is kept.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    with open(0, "rb") as source:
        header = json.loads(source.readline())
        marker = header["marker"].encode()
        masks = {os.fsencode(secret): os.fsencode(mask) for secret, mask in header["masks"].items()}
        waiting = b""
        while chunk := source.read1(2**16):
            *finished, waiting = (waiting + chunk).split(marker)
            for data in finished:
                _write(data, masks)
                os.write(2, b".")
            cut = _safe_cut(waiting, [marker, *masks])
            _write(waiting[:cut], masks)
            waiting = waiting[cut:]
        _write(waiting, masks)


if __name__ == "__main__":
    main()
