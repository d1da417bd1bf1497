"""`launcher=local`: runs jobs on this machine, one at a time, so that timed points never share a device."""

import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from launcher.backends.base import Backend, Launch
from launcher.config.command import CommandKeys
from launcher.monitor.logs import failure_note
from launcher.monitor.progress import Monitor
from launcher.node import runner
from launcher.planning.jobs import Job, group
from results.store.folder import SweepFolder
from results.store.records import Ending, JobKind, JobRecord, Point, Status
from workloads.registry import config_of
from workloads.spec import BadInput

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_STOP_S = 10

# Records a job for these lists of points, and gives the command that runs it and that command's environment.
Start = Callable[[list[list[str]]], tuple[JobRecord, list[str], Mapping[str, str]]]


class Local(Backend):
    name = "this machine"

    def preview(self, points: list[Point], isolate: bool) -> Launch:
        return Launch(group(points, isolate), lambda *_: None)

    def prepare(
        self, points: list[Point], isolate: bool, detach: bool, resumed: SweepFolder | None
    ) -> Launch:
        check_machine(points)
        return Launch(group(points, isolate), run)


def has_gpu_driver() -> bool:
    return any(map(os.path.exists, _GPU_DRIVERS))


def check_machine(points: list[Point]) -> None:
    if any(config_of(point).device == "cuda" for point in points) and not has_gpu_driver():
        raise BadInput("device=cuda, but this machine has no GPU; use device=cpu, or launcher=slurm")
    for keys in (CommandKeys.of(config_of(point).launcher) for point in points):
        key, program = ("wrapper", keys.wrapper[0]) if keys.wrapper else ("python", keys.python)
        if program and not shutil.which(program):
            raise BadInput(f"launcher.{key} starts with {program!r}, which is no program on this machine")


def run(monitor: Monitor, jobs: list[Job]) -> None:
    """Run the jobs, with a runner for each environment, as torch reads some variables only on import."""

    def start(keys: CommandKeys, tasks: list[list[str]]) -> tuple[JobRecord, list[str], Mapping[str, str]]:
        record = monitor.folder.new_job(JobKind.LOCAL, tasks)
        command = runner.command(
            monitor.folder, record, keys.python, monitor.folder.secrets.reveal(keys.wrapper)
        )
        return record, command, os.environ

    by_env: dict[str, list[Job]] = {}
    for job in jobs:
        keys = CommandKeys.of(job.config.launcher)
        by_env.setdefault(json.dumps([job.env, keys.python, keys.wrapper], sort_keys=True), []).append(job)
    for alike in by_env.values():
        run_attached(monitor, alike, partial(start, CommandKeys.of(alike[0].config.launcher)))


def run_attached(monitor: Monitor, jobs: list[Job], start: Start) -> None:
    """Starts runners, each of which ends with the launcher, until every point of the jobs has finished."""
    folder = monitor.folder
    while tasks := [ids for job in jobs if (ids := [point.id for point in monitor.unfinished([job])])]:
        record, command, env = start(tasks)
        log = folder.job_dir(record.name) / "runner.log"
        monitor.watch(point for task in tasks for point in task)
        try:
            code = _supervise(monitor, command, env, log)
        except KeyboardInterrupt:
            for point in monitor.unfinished(jobs):
                if monitor.status(point) == Status.RUNNING:
                    monitor.end(point, Ending(Status.CANCELLED, "interrupted"))
            raise
        if code == runner.DISK_FULL:
            raise OSError(f"the disk that holds {folder.path} is full; make room, then resume the sweep")
        if left := monitor.unfinished(jobs):
            # A runner that died in a point may do better with the next. One that started none will not.
            started = [point for point in left if monitor.status(point) == Status.RUNNING]
            reason = f"the job's runner ended with code {code}{failure_note(folder, log)}"
            progress = len(left) < sum(map(len, tasks))
            for point in started or ([] if progress else left):
                monitor.end(point, Ending(Status.FAILED, reason))


def _supervise(monitor: Monitor, command: list[str], env: Mapping[str, str], log: Path) -> int:
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=env,
            start_new_session=True,  # its process group holds every rank
        )
    assert process.stdin is not None
    try:
        while process.poll() is None:
            monitor.poll()
            time.sleep(0.1)
    finally:
        process.stdin.close()  # the runner then ends all that it started, in its group or not
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_S)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    monitor.poll()
    return process.returncode
