"""This module implements `launcher=local`: it runs jobs on this machine, never two on one device."""

import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial

from launcher.backends import devices
from launcher.backends.base import Backend, Launch
from launcher.backends.devices import has_gpu_driver
from launcher.config.command import CommandKeys
from launcher.config.schema import LocalSchema
from launcher.monitor.locking import Busy
from launcher.monitor.progress import Monitor
from launcher.node import runner, workers
from launcher.planning.jobs import Job, group
from results.store.folder import SweepFolder
from results.store.logs import failure_note
from results.store.masked_log import MaskedLog
from results.store.records import Ending, JobKind, JobRecord, Point, Status
from workloads.registry import config_of
from workloads.runtime import gpus
from workloads.spec import BadInput

_STOP_S = 10

# A Start stores a job for these lists of points, and returns it with its command and environment.
Start = Callable[[list[list[str]]], tuple[JobRecord, list[str], Mapping[str, str]]]


class Local(Backend):
    name = "this machine"

    def preview(self, points: list[Point], isolate: bool) -> Launch:
        return Launch(group(points, isolate), lambda *_: None)

    def warnings(self, points: list[Point]) -> list[str]:
        try:
            check_machine(points)
        except BadInput as error:
            return [f"a real run would be refused here: {error}"]
        return []

    def prepare(
        self, points: list[Point], isolate: bool, detach: bool, resumed: SweepFolder | None
    ) -> Launch:
        check_machine(points)
        return Launch(group(points, isolate), run)


def check_machine(points: list[Point]) -> None:
    """Raise `BadInput` if this machine lacks a GPU or a program that the points need."""
    if any(config_of(point).device == "cuda" for point in points) and not has_gpu_driver():
        raise BadInput("device=cuda, but this machine has no GPU; use device=cpu, or launcher=slurm")
    for keys in (CommandKeys.of(config_of(point).launcher) for point in points):
        key, program = ("wrapper", keys.wrapper[0]) if keys.wrapper else ("python", keys.python)
        if program and not shutil.which(program):
            raise BadInput(f"launcher.{key} starts with {program!r}, which is not a program on this machine")


def run(monitor: Monitor, jobs: list[Job]) -> None:
    """Run the jobs with one runner for each environment, as torch reads some variables only on import.

    A runner keeps its devices until its last job ends.
    """
    for alike in by_runner(jobs):
        with devices.share(monitor, alike) as share:
            run_attached(monitor, share.jobs, partial(start_job, monitor.folder, share))


def runner_key(job: Job) -> str:
    """Return a key that is equal for jobs that one runner can run."""
    keys = LocalSchema.of(job.config.launcher)
    key = [job.env, keys.python, keys.wrapper, keys.side_by_side, devices.may_use_gpus(job)]
    return json.dumps(key, sort_keys=True)


def by_runner(jobs: list[Job]) -> list[list[Job]]:
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        groups.setdefault(runner_key(job), []).append(job)
    return list(groups.values())


def start_job(
    folder: SweepFolder, share: devices.Share, tasks: list[list[str]], open: bool = False
) -> tuple[JobRecord, list[str], Mapping[str, str]]:
    """Store a job for these tasks, and return it with its runner's command and environment."""
    record = folder.new_job(
        JobKind.LOCAL,
        tasks,
        gpus=share.gpus,
        cores=share.cores,
        distances=share.distances,
        side_by_side=share.side_by_side,
        open=open,
    )
    keys = CommandKeys.of(share.jobs[0].config.launcher)
    command = runner.command(folder, record, keys.python, folder.secrets.reveal(keys.wrapper))
    return record, command, os.environ | ({gpus.VISIBLE: ",".join(share.gpus)} if share.gpus else {})


def run_attached(monitor: Monitor, jobs: list[Job], start: Start) -> None:
    """Start runners until every point of the jobs has finished. Each runner ends with the launcher."""
    while tasks := unfinished_tasks(monitor, jobs):
        Runner(monitor.folder, *start(tasks)).follow(monitor, jobs)


def unfinished_tasks(monitor: Monitor, jobs: list[Job]) -> list[list[str]]:
    """Return the ids of each job's unfinished points, and leave out the jobs that have none."""
    tasks = []
    for job in jobs:
        if points := monitor.unfinished([job]):
            tasks.append([point.id for point in points])
    return tasks


class Runner:
    """A Runner is the process that runs a job for this launcher. It ends when its standard input closes."""

    def __init__(
        self, folder: SweepFolder, record: JobRecord, command: list[str], env: Mapping[str, str]
    ) -> None:
        self.folder, self.record = folder, record
        self._stopped = False
        self._log = MaskedLog(folder.job_log(record), folder.secrets)
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=self._log.fileno(),
                stderr=self._log.fileno(),
                env=env,
                start_new_session=True,  # its process group holds every rank
            )
        except BaseException:
            self._log.close()
            raise

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def follow(self, monitor: Monitor, jobs: list[Job]) -> None:
        """Keep the monitor current until the runner ends, or in an open job until these jobs have."""
        tasks = unfinished_tasks(monitor, jobs)
        monitor.watch(*tasks)
        try:
            while self.alive:
                monitor.poll()
                if self.record.open and monitor.done:
                    return
                time.sleep(0.1)
        except BaseException as error:
            self.stop()
            if isinstance(error, KeyboardInterrupt):
                for point in monitor.unfinished(jobs):
                    if monitor.status(point) == Status.RUNNING:
                        monitor.end(point, Ending(Status.CANCELLED, "interrupted"))
            raise
        self.stop()
        monitor.poll()
        self._account_for_exit(monitor, jobs, sum(map(len, tasks)))

    def stop(self) -> None:
        """End the runner, and kill what it leaves behind."""
        if self._stopped:
            return
        self._stopped = True
        assert self._process.stdin is not None
        with closing(self._log):
            self._process.stdin.close()  # the runner then ends all that it started, in its group or not
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_S)
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _account_for_exit(self, monitor: Monitor, jobs: list[Job], given: int) -> None:
        """End the points that the runner's exit is to blame on. It was `given` so many to run."""
        folder, code = self.folder, self._process.returncode
        if code == workers.DISK_FULL:
            raise OSError(f"the disk that holds {folder.path} is full; make room, then resume the sweep")
        if folder.jobs()[-1].name != self.record.name:  # only where the file system has no locks
            raise Busy(f"another launcher has taken over {folder.path}")
        left = monitor.unfinished(jobs)
        if not left:
            return
        # A runner that died in a point may do better with the next. One that started none will not.
        started = [point for point in left if monitor.status(point) == Status.RUNNING]
        reason = f"the job's runner ended with code {code}{failure_note(folder, folder.job_log(self.record))}"
        for point in started or ([] if len(left) < given else left):
            monitor.end(point, Ending(Status.FAILED, reason))
