"""This module runs checks in a child process, since a bad kernel can crash, hang or break CUDA."""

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

Check = tuple[str, str, Callable[[], Finding | str | None]]  # the section, the name and the function
Child = subprocess.Popen[bytes]

_START_S = 300  # to import torch, perhaps from a network file system
_EXIT_S = 10
_CHILD = (
    "import sys; sys.path[:] = sys.argv[2:]; from workloads.probe.isolated import serve; serve(sys.argv[1])"
)


def run_isolated(lister: Callable[..., list[Check]], *args: Any, limit_s: float) -> list[Finding]:
    """Run each check that `lister(*args)` returns, and return a finding for each.

    If a check crashes or hangs, the remaining checks run in a new process.
    """
    checks = lister(*args)
    findings: list[Finding] = []

    def fail(count: int, detail: str) -> None:
        failed = checks[len(findings) :][:count]
        findings.extend(finding(section, name, status="fail", detail=detail) for section, name, _ in failed)

    while len(findings) < len(checks):
        start = len(findings)
        request = json.dumps([f"{lister.__module__}.{lister.__name__}", args, start])
        with _child(request) as child:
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
def _child(request: str) -> Iterator[Child]:
    command = [sys.executable, "-c", _CHILD, request, *sys.path]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0)  # select cannot see into a buffer
    assert child.stdout is not None
    with child.stdout:
        try:
            yield child
        finally:
            child.kill()
            _exit_code(child)


def _next_line(child: Child, seconds: float) -> bytes | None:
    """Return the child's next line. It is empty if the child has ended, and None after a timeout."""
    assert child.stdout is not None
    readable, _, _ = select.select([child.stdout], [], [], seconds)
    return child.stdout.readline() if readable else None


def _exit_code(child: Child) -> int | None:
    """Return the child's exit code, or None if it does not exit. A stuck driver can outlast SIGKILL."""
    with suppress(subprocess.TimeoutExpired):
        child.wait(_EXIT_S)
    return child.returncode


def serve(request: str) -> None:
    """Run the requested checks in this child process, and print each finding as a line of JSON."""
    lister, args, start = json.loads(request)
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints goes to the log
    checks = locate(lister)(*args)[start:]
    print("ready", file=results, flush=True)
    for check in checks:
        found = attempt(*check)
        # Synchronize before reporting, so that a kernel that hangs fails the check that launched it.
        broken = torch.cuda.is_initialized() and attempt("", "", _synchronize)["status"] == "fail"
        print(json.dumps(found), file=results, flush=True)
        if broken:
            break
    os._exit(0)


def _synchronize() -> None:
    torch.cuda.synchronize()
