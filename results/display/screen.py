"""This module keeps a sweep running when the reader of its output leaves, as `head` does."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO


class Screen:
    """A Screen is a text stream that discards its output once its pipe is closed or its terminal hangs up."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with self._ignoring_hangup():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._ignoring_hangup():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _ignoring_hangup(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            null = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null, self._stream.fileno())  # Python flushes the stream once more as it exits
            os.close(null)
