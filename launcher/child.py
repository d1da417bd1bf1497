"""Runs a sweep in a child process, for `shardsweep.sweep`.

The launcher handles signals, sets up Hydra for its whole process and may import torch. In a child, none of
that reaches the caller, which may be a notebook, a thread or a Hydra app.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from results.errors import ShardsweepError
from results.keys import quoted

_MAIN = Path(__file__).with_name("__main__.py")


def run_sweep(overrides: Sequence[str], out: str | None, config_dirs: Sequence[str], verbose: bool) -> str:
    """Return the sweep's folder, once the child has ended."""
    if bad := [line for line in overrides if not isinstance(line, str) or line[:1] == "-" or "\0" in line]:
        raise ShardsweepError(f"{bad[0]!r} is not KEY=VALUE; give each override as a string of its own")
    argv = ["-m", *(f"--config-dir={one}" for one in config_dirs), *overrides]
    argv += [f"out={quoted(out)}"] if out else []
    with tempfile.TemporaryDirectory(prefix="shardsweep-") as scratch:
        outcome_file = Path(scratch, "outcome.json")
        last_line = _run([sys.executable, "-P", "-u", str(_MAIN), "_call", str(outcome_file), *argv], verbose)
        outcome = json.loads(outcome_file.read_bytes()) if outcome_file.exists() else {}
    if "folder" not in outcome:
        raise ShardsweepError(outcome.get("error") or f"the launcher ended early: {last_line}")
    return str(outcome["folder"])


def _run(command: list[str], verbose: bool) -> str:
    """Return the last line that it printed."""
    last = deque([""], maxlen=1)
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,  # Ctrl-C reaches it once, through its input
    ) as child:
        assert child.stdin and child.stdout
        try:
            for line in child.stdout:
                last.append(line)
                if verbose:
                    print(line, end="", flush=True)
        finally:
            child.stdin.close()
            child.stdout.read()  # it is ending its ranks and writing the table
    return last[0].strip()


def interrupt_when_caller_leaves() -> None:
    """In the child: act as on Ctrl-C once standard input closes, which it does however the caller ends."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()
