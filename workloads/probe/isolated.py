"""Checks in a child process. A bad kernel can crash its process, or leave every later CUDA call failing."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch

from workloads.probe.findings import Finding, attempt, finding
from workloads.spec import locate

Check = tuple[str, str, Callable[[], Finding | str | None]]  # its section, its name and itself

_CHILD = (
    "import sys; sys.path[:] = sys.argv[2:]; from workloads.probe.isolated import serve; serve(sys.argv[1])"
)


def run_isolated(lister: Callable[..., list[Check]], *args: Any) -> list[Finding]:
    """A finding for each of `lister(*args)`. If a check ends its process, the rest go on in a new one."""
    checks, findings = lister(*args), list[Finding]()
    while len(findings) < len(checks):
        order = json.dumps([f"{lister.__module__}.{lister.__name__}", args, len(findings)])
        child = subprocess.run([sys.executable, "-c", _CHILD, order, *sys.path], stdout=subprocess.PIPE)
        lines = child.stdout.splitlines()
        findings += map(json.loads, lines)
        if len(findings) < len(checks) and (child.returncode or not lines):
            code = child.returncode
            how = f"was killed: {signal.strsignal(-code)}" if code < 0 else f"exited with code {code}"
            findings.append(finding(*checks[len(findings)][:2], status="fail", detail=f"the process {how}"))
    return findings


def serve(order: str) -> None:
    lister, args, start = json.loads(order)
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints goes to the log
    for check in locate(lister)(*args)[start:]:
        print(json.dumps(attempt(*check)), file=results, flush=True)
        if torch.cuda.is_initialized() and attempt("", "", _synchronize)["status"] == "fail":
            break
    os._exit(0)


def _synchronize() -> None:
    torch.cuda.synchronize()
