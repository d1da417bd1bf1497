"""This module keeps a local runner alive between runs in one folder, with its ranks and their weights."""

import json
import os
from contextlib import ExitStack
from dataclasses import replace

from launcher.backends import devices, local
from launcher.backends.base import Launch
from launcher.monitor.progress import Monitor
from launcher.planning.jobs import Job, group
from results.store.records import Point


class Standby:
    """A Standby adds each run's points to the job of the run before, if the same runner can take them.

    It keeps that runner's GPUs leased until it is closed.
    """

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._runner: local.Runner | None = None
        self._key = ""
        self._last: Point | None = None  # the point that the living ranks ran last

    def adopt(self, launch: Launch) -> Launch:
        """Return the launch, changed to use the waiting runner. Any other launch ends that runner."""
        if not launch.jobs:
            return launch
        groups = local.by_runner(launch.jobs) if launch.start is local.run else []
        if len(groups) == 1 and not groups[0][0].config.launcher.get("side_by_side"):
            return replace(launch, start=self._start)
        self.close()
        return launch

    def close(self) -> None:
        """End the runner, and free its devices."""
        self._runner = self._last = None
        self._stack.close()

    def _start(self, monitor: Monitor, jobs: list[Job]) -> None:
        try:
            runner = self._extend(monitor, jobs) or self._begin(monitor, jobs)
            self._last = jobs[-1].points[-1]
            runner.follow(monitor, jobs)
        except BaseException:
            self.close()
            raise
        if not runner.alive:
            self.close()
            local.run(monitor, [job for job in jobs if monitor.unfinished([job])])

    def _begin(self, monitor: Monitor, jobs: list[Job]) -> local.Runner:
        self.close()
        share = self._stack.enter_context(devices.share(monitor, jobs))
        started = local.start_job(monitor.folder, share, local.unfinished_tasks(monitor, jobs), open=True)
        self._runner, self._key = local.Runner(monitor.folder, *started), _key(jobs)
        self._stack.callback(self._runner.stop)
        return self._runner

    def _extend(self, monitor: Monitor, jobs: list[Job]) -> local.Runner | None:
        """Add the jobs to the waiting runner's record, and return the runner. Return None if it cannot."""
        runner = self._runner
        if not (runner and self._last and runner.alive and self._key == _key(jobs)):
            return None
        record = runner.record
        if record.gpus and max(job.n_gpus for job in jobs) > len(record.gpus):
            return None
        tasks = local.unfinished_tasks(monitor, jobs)
        if len(group([self._last, jobs[0].points[0]], monitor.folder.plan.isolate)) == 1:
            record.tasks[-1].extend(tasks.pop(0))
        record.tasks.extend(tasks)
        monitor.folder.write_job(record)
        return runner


def _key(jobs: list[Job]) -> str:
    """Return all that is fixed when a runner starts. Its environment carries the sweep's secrets."""
    threads = max(job.config.threads for job in jobs)
    return json.dumps([local.runner_key(jobs[0]), threads, dict(os.environ)], sort_keys=True)
