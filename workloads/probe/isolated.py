"""Checks in a child process. A bad kernel can crash, hang, or leave every later CUDA call failing."""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from workloads.probe.findings import Finding, attempt, finding
from workloads.spec import locate

Check = tuple[str, str, Callable[[], Finding | str | None]]  # its section, its name and itself
Child = subprocess.Popen[bytes]

_START_S = 300  # to import torch, perhaps from a network file system
_EXIT_S = 10
_CHILD = (
    "import sys; sys.path[:] = sys.argv[2:]; from workloads.probe.isolated import serve; serve(sys.argv[1])"
)


def run_isolated(lister: Callable[..., list[Check]], *args: Any, limit_s: float) -> list[Finding]:
    """A finding for each of `lister(*args)`. If a check crashes or hangs, the rest go on in a new process."""
    checks, findings = lister(*args), list[Finding]()

    def fail(count: int, detail: str) -> None:
        failed = checks[len(findings) :][:count]
        findings.extend(finding(section, name, status="fail", detail=detail) for section, name, _ in failed)

    while (start := len(findings)) < len(checks):
        order = json.dumps([f"{lister.__module__}.{lister.__name__}", args, start])
        with _child(order) as child:
            if not _next_line(child, _START_S):
                fail(len(checks), "the process for the checks did not start; see the rank's log")
                break
            while line := _next_line(child, limit_s):
                findings.append(json.loads(line))
            code = None if line is None else _exit_code(child)
            if code is None:
                fail(1, f"no result within workload.check_timeout={limit_s:g} s")
            elif code < 0:
                fail(1, f"the process was killed: {signal.strsignal(-code)}")
            elif code or len(findings) == start:
                fail(1, f"the process exited with code {code}")
    return findings


@contextmanager
def _child(order: str) -> Iterator[Child]:
    command = [sys.executable, "-c", _CHILD, order, *sys.path]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0)  # select cannot see into a buffer
    assert child.stdout is not None
    with child.stdout:
        try:
            yield child
        finally:
            child.kill()
            _exit_code(child)


def _next_line(child: Child, seconds: float) -> bytes | None:
    """Read a line from the child. Empty once the child has ended, and None if it says nothing in time."""
    assert child.stdout is not None
    return child.stdout.readline() if select.select([child.stdout], [], [], seconds)[0] else None


def _exit_code(child: Child) -> int | None:
    """A process that is stuck in a driver may outlast even SIGKILL."""
    with suppress(subprocess.TimeoutExpired):
        child.wait(_EXIT_S)
    return child.returncode


def serve(order: str) -> None:
    lister, args, start = json.loads(order)
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints goes to the log
    checks = locate(lister)(*args)[start:]
    print("ready", file=results, flush=True)
    for check in checks:
        found = attempt(*check)
        # First, so that a kernel that never ends counts against the check that launched it.
        broken = torch.cuda.is_initialized() and attempt("", "", _synchronize)["status"] == "fail"
        print(json.dumps(found), file=results, flush=True)
        if broken:
            break
    os._exit(0)


def _synchronize() -> None:
    torch.cuda.synchronize()
