"""This module runs a sweep in a child process for `shardsweep.sweep`.

The launcher handles signals, sets up Hydra for its whole process and may import torch. In a child, none of
that affects the caller, which may be a notebook, a thread or a Hydra app.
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
    """Run a sweep in a child process, wait for it, and return the path of its folder."""
    for override in overrides:
        if not isinstance(override, str) or override.startswith("-") or "\0" in override:
            raise ShardsweepError(f"{override!r} is not KEY=VALUE; give each override as a separate string")
    argv = ["-m", *(f"--config-dir={directory}" for directory in config_dirs), *overrides]
    argv += [f"out={quoted(out)}"] if out else []
    with tempfile.TemporaryDirectory(prefix="shardsweep-") as scratch:
        outcome_file = Path(scratch, "outcome.json")
        last_line = _run([sys.executable, "-P", "-u", str(_MAIN), "_call", str(outcome_file), *argv], verbose)
        outcome = json.loads(outcome_file.read_bytes()) if outcome_file.exists() else {}
    if "folder" not in outcome:
        raise ShardsweepError(outcome.get("error") or f"the launcher ended early: {last_line}")
    return str(outcome["folder"])


def _run(command: list[str], verbose: bool) -> str:
    """Run the command, and return the last line that it printed."""
    last = deque([""], maxlen=1)
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,  # so that Ctrl-C reaches the child only once, when its input closes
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
    """Make this child act as on Ctrl-C when its standard input closes, as it does when the caller ends."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()
