"""This module tries to import a user's classes and functions, to find a wrong name before a job is queued.

The imports run in a child process, because they load torch and may take a GPU or change the environment.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Literal

from launcher.config.schema import LAUNCHERS
from results.store.records import Plan, Point, one_line
from workloads.registry import config_of, spec_of
from workloads.spec import BadInput, allow_imports_from, locate

_MAIN = Path(__file__).resolve().parents[1] / "__main__.py"
_TIMEOUT_S = 120

# A module that is `absent` here may be in the job's environment. An `unsure` import may just need a GPU.
Fault = tuple[Literal["broken", "absent", "unsure"], str]


def checked(plan: Plan) -> tuple[Plan, list[str]]:
    """Try the user's imports. Return the plan, with points skipped if optional code is missing, and notes."""
    faults: dict[tuple[str, str, str | None], Fault | None] = {}
    notes: dict[str, None] = {}

    def check(point: Point) -> Point:
        if point.skipped:
            return point
        config = config_of(point)
        same_python = LAUNCHERS[config.launcher.name].shares_environment(config)
        for code in spec_of(config).user_code(config):
            attempt = code.path, code.check or "", config.env.get("PYTHONPATH")
            if attempt not in faults:
                faults[attempt] = _try_in_child(*attempt)
            fault = faults[attempt]
            if not fault:
                continue
            kind, cause = fault
            verb = "used" if code.check else "imported"
            if kind == "unsure" or (kind == "absent" and not same_python):
                warning = f"{code.key}={code.path} cannot be {verb} here, and may fail in the job"
                notes[f"{warning}: {cause}"] = None
            elif code.optional:
                return replace(point, skipped=f"{code.path} cannot be imported: {cause}")
            else:
                raise BadInput(f"{code.key}={code.path} cannot be {verb}: {cause}")
        return point

    return replace(plan, points=list(map(check, plan.points))), list(notes)


def require_packages(plan: Plan) -> list[str]:
    """Refuse points that need a missing package, or return notes if their ranks have another Python."""
    notes: dict[str, None] = {}
    for config in (config_of(point) for point in plan.points if not point.skipped):
        why = spec_of(config).missing_package(config)
        if why:
            if LAUNCHERS[config.launcher.name].shares_environment(config):
                raise BadInput(why)
            notes[f"{why}, unless the job's Python has it"] = None
    return list(notes)


def _try_in_child(path: str, check: str, python_path: str | None) -> Fault | None:
    env = os.environ | ({} if python_path is None else {"PYTHONPATH": python_path})
    with tempfile.NamedTemporaryFile("r") as answer:
        command = [sys.executable, "-P", str(_MAIN), "_import", answer.name, path, check]
        try:
            subprocess.run(command, env=env, input=b"", capture_output=True, timeout=_TIMEOUT_S, check=False)
        except subprocess.TimeoutExpired:
            return "unsure", f"the import takes over {_TIMEOUT_S} s"
        fault: Fault | None = json.loads(answer.read() or '["unsure", "the import ends its process"]')
    return fault


def main(answer_file: str, path: str, check: str = "") -> int:
    """Import `path` in the child process, and write the fault, or null, to `answer_file`."""
    allow_imports_from(Path.cwd())
    Path(answer_file).write_text(json.dumps(try_import(path, check)))
    return 0


def try_import(path: str, check: str = "") -> Fault | None:
    """Import a class or function in this process, and return what went wrong, or None.

    `check` names a function of ours that raises `BadInput` if the imported object cannot be used.
    """
    if not all(path.rpartition(".")):
        return "broken", "write it as package.module.name"
    try:
        found = locate(path)
        if not callable(found):
            return "broken", "it is neither a class nor a function"
        if check:
            locate(check)(found)
        return None
    except BadInput as error:
        return "broken", str(error)
    except Exception as error:  # whatever the user's module raises
        cause = one_line(f"{type(error).__name__}: {error}", 200)
        if isinstance(error, ModuleNotFoundError):
            return "absent", cause
        no_such_name = "cannot import name" in cause or (
            isinstance(error, AttributeError) and error.name == path.rpartition(".")[2]
        )
        return "broken" if no_such_name or isinstance(error, SyntaxError | NameError) else "unsure", cause
