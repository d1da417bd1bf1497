"""This module sends a rank's output to its point's log."""

import ctypes
import os
import sys
from pathlib import Path

from results.store.masked_log import MaskedLog
from results.store.secrets import Secrets

_current: MaskedLog | None = None


def redirect(path: Path, secrets: Secrets) -> None:
    """Append this process's output to a file. The descriptors are redirected, so NCCL's output goes too."""
    global _current
    flush()
    earlier = _current
    _current = MaskedLog(path, secrets)
    os.dup2(_current.fileno(), 1)
    os.dup2(_current.fileno(), 2)
    if earlier:
        earlier.close()


def flush() -> None:
    """Wait until the log holds all that this process and its children have printed."""
    sys.stdout.flush()
    ctypes.CDLL(None).fflush(None)  # NCCL writes through C's buffer
    if _current:
        _current.flush()
