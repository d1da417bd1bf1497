"""This module writes log files in which secrets are masked, even if the writing process crashes."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from contextlib import closing, suppress
from pathlib import Path
from typing import IO

from results.store.secrets import Secrets

_FILTER = Path(__file__).with_name("mask_filter.py")


class MaskedLog:
    """A MaskedLog appends to a file through a descriptor that can be handed to other processes.

    If there are secrets, a separate process masks them. A thread would lose what a crashing rank prints.
    """

    def __init__(self, path: Path, secrets: Secrets) -> None:
        self._marker = f"\0{uuid.uuid4().hex}"
        self._filter: subprocess.Popen[bytes] | None = None
        self._input: IO[bytes] = path.open("ab", buffering=0)
        if masks := secrets.masks():
            command = [sys.executable, "-I", "-S", str(_FILTER)]
            with self._input as file:
                self._filter = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=file, stderr=subprocess.PIPE
                )
            assert self._filter.stdin
            self._input = self._filter.stdin
            self._input.write(json.dumps({"marker": self._marker, "masks": masks}).encode() + b"\n")
            self._input.flush()

    def fileno(self) -> int:
        return self._input.fileno()

    def flush(self) -> None:
        """Wait until all that has been written to the descriptor is in the file."""
        if self._filter and self._filter.stderr:
            os.write(self.fileno(), self._marker.encode())
            if self._filter.stderr.read(1) != b".":
                raise OSError("the log cannot be written")

    def close(self) -> None:
        """Close this descriptor. Processes that still have a copy of it can go on writing."""
        with suppress(OSError):
            self.flush()
        self._input.close()
        if self._filter and self._filter.stderr:
            self._filter.stderr.close()


def copy_masked(source: Path, target: Path, secrets: Secrets) -> None:
    """Copy a log, and mask every secret that this process knows."""
    with (
        source.open("rb") as text,
        closing(MaskedLog(target, secrets)) as log,
        open(log.fileno(), "wb", closefd=False) as masked,
    ):
        shutil.copyfileobj(text, masked)
