"""Which transports NCCL chose between this rank and its peers. It has no call for that, only its log."""

import ctypes
import os
import re
from pathlib import Path

# As in "Channel 00/0 : 0[0] -> 1[1] [send] via NET/IB/0/GDRDMA", or "via P2P/CUMEM".
_CONNECTION = re.compile(rb"NCCL INFO Channel .* via (NET/[^/\n]+|\w+)")


def log_settings() -> dict[str, str]:
    """The variables that make NCCL log its connections, and nothing for each collective."""
    if os.environ.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE"):
        return {}
    return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT"}


def logged(log: Path) -> set[str]:
    """The transports in this rank's log, by NCCL's names: P2P, SHM, NET/IB, NET/Socket and so on."""
    ctypes.CDLL(None).fflush(None)  # NCCL writes through C's buffer
    text = log.read_bytes() if log.exists() else b""
    return {name.decode(errors="replace") for name in _CONNECTION.findall(text)}
